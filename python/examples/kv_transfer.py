"""Moves a paged KV cache from a prefill process to a decode process, and checks it.

    PINFOLD_FABRIC=tcp python kv_transfer.py    # anywhere
    python kv_transfer.py                       # on RDMA devices

The decode side names its free blocks in a notice. The prefill side writes a request's blocks of
every layer straight into them, as one batch, whose notice says that they have arrived.
"""

import json
import multiprocessing
import sys

import numpy as np
import pinfold
from numpy.typing import NDArray

LAYERS, BLOCKS, REQUESTS, BLOCKS_PER_REQUEST = 4, 64, 3, 12
BLOCK_SHAPE = (2, 16, 8, 64)  # K and V, tokens, heads, dimensions
PATIENCE = 120  # seconds


def new_cache() -> list[NDArray[np.float16]]:
    return [np.zeros((BLOCKS, *BLOCK_SHAPE), np.float16) for _ in range(LAYERS)]


def keys_and_values(request: int, layer: int) -> NDArray[np.float16]:
    """Stands in for a model."""
    numbers = np.random.default_rng([request, layer])
    return numbers.random((BLOCKS_PER_REQUEST, *BLOCK_SHAPE), np.float32).astype(np.float16)


def receive(team: pinfold.Team) -> bytes:
    if (notice := team.receive(PATIENCE)) is None:
        sys.exit("the other process has not answered")
    return notice.data


def prefill(exported: bytes) -> None:
    cache, numbers = new_cache(), np.random.default_rng()
    with pinfold.Team() as team:
        for layer in cache:
            team.domain.register(layer)
        decoder = team.add_peer(exported)
        team.notify(decoder, team.export()).wait()
        for _ in range(REQUESTS):
            request, theirs = json.loads(receive(team))
            ours = numbers.permutation(BLOCKS)[: len(theirs)]
            batch = team.batch()
            for index, layer in enumerate(cache):
                layer[ours] = keys_and_values(request, index)
                batch.put(layer, decoder.segment(index), ours, theirs, block_size=layer[0].nbytes)
            batch.notify(decoder, str(request).encode()).start().wait()


def decode() -> None:
    cache = new_cache()
    with pinfold.Team() as team:
        for layer in cache:
            team.expose(layer)
        # The exported bytes may travel any way: ours as an argument, and theirs in a notice.
        spawn = multiprocessing.get_context("spawn")
        process = spawn.Process(target=prefill, args=(team.export(),), daemon=True)
        process.start()
        prefiller = team.add_peer(receive(team))

        shuffled = np.random.default_rng().permutation(BLOCKS)
        tables = shuffled[: REQUESTS * BLOCKS_PER_REQUEST].reshape(REQUESTS, -1)
        for request, table in enumerate(tables):
            team.notify(prefiller, json.dumps([request, table.tolist()]).encode())
        for _ in range(REQUESTS):
            request = int(receive(team))
            for index, layer in enumerate(cache):
                if not np.array_equal(layer[tables[request]], keys_and_values(request, index)):
                    sys.exit(f"layer {index} of request {request} is wrong")
        process.join()

    if process.exitcode != 0 or any(layer[shuffled[tables.size :]].any() for layer in cache):
        sys.exit("the prefill process failed, or wrote to a block that was not its to write")
    print(f"{tables.size * LAYERS} blocks of {cache[0][0].nbytes} bytes: every block is right")


if __name__ == "__main__":
    try:
        decode()
    except pinfold.Error as error:
        sys.exit(str(error))
