"""One process of one contender. run.py calls the methods of `Side`, in lines of JSON."""

import base64
import ctypes
import importlib
import json
import mmap
import os
import random
import sys
import time
import zlib
from typing import Any, Protocol

MEMORY = 128 << 20
# The source's bytes repeat at a prime, so that a misplaced block shows.
PERIOD = 1_000_003

# Offsets at the source and at the target, and the length.
Blocks = list[tuple[int, int, int]]


class Contender(Protocol):
    def card(self) -> Any:
        """What the other side needs to know of this one."""

    def meet(self, card: Any) -> None: ...

    def put(self, blocks: Blocks, times: int, tuning: list[int]) -> float:
        """Puts the blocks `times` over, waiting each time, and gives the seconds taken."""


class Native:
    """A library with the functions of contender.h."""

    def __init__(self, is_target: bool, base: int, path: str, variant: str, port: int) -> None:
        self.library = ctypes.CDLL(path)
        memory = ctypes.c_void_p(base), ctypes.c_size_t(MEMORY)
        self.library.contender_open(is_target, variant.encode(), port, *memory)

    def card(self) -> None:
        return None

    def meet(self, card: None) -> None:
        self.library.contender_meet()

    def put(self, blocks: Blocks, times: int, tuning: list[int]) -> float:
        array = (ctypes.c_uint64 * (3 * len(blocks)))(*(n for block in blocks for n in block))
        numbers = [ctypes.c_size_t(number) for number in (len(blocks), times, *tuning)]
        start = time.perf_counter()
        self.library.contender_put(array, *numbers)
        return time.perf_counter() - start


class Nixl:
    """NIXL's fastest way: one request, made beforehand and posted again and again."""

    def __init__(self, is_target: bool, base: int) -> None:
        nixl = importlib.import_module("nixl_cu12")
        # The initiator drives itself while it waits, and a second thread would only take a core.
        config = nixl.nixl_agent_config(enable_prog_thread=is_target, backends=["UCX"])
        self.agent = nixl.nixl_agent("target" if is_target else "initiator", config)
        self.agent.register_memory([(base, MEMORY, 0, "")], "DRAM")
        self.base = base

    def card(self) -> tuple[int, str]:
        return self.base, base64.b64encode(self.agent.get_agent_metadata()).decode()

    def meet(self, card: tuple[int, str]) -> None:
        self.far = card[0]
        self.peer = self.agent.add_remote_agent(base64.b64decode(card[1]))

    def put(self, blocks: Blocks, times: int, tuning: list[int]) -> float:
        agent = self.agent
        near = agent.get_xfer_descs([(self.base + at, n, 0) for at, _, n in blocks], "DRAM")
        far = agent.get_xfer_descs([(self.far + at, n, 0) for _, at, n in blocks], "DRAM")
        request = agent.initialize_xfer("WRITE", near, far, self.peer)
        start = time.perf_counter()
        for _ in range(times):
            state = agent.transfer(request)
            while state == "PROC":
                state = agent.check_xfer_state(request)
            if state != "DONE":
                raise RuntimeError(f"a transfer ended in the state {state}")
        seconds = time.perf_counter() - start
        request.release()
        return seconds


class Mooncake:
    def __init__(self, is_target: bool, base: int) -> None:
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        self.check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        self.check(self.engine.register_memory(base, MEMORY))
        self.base = base

    @staticmethod
    def check(status: int) -> None:
        if status != 0:
            raise RuntimeError(f"a call gave {status}")

    def card(self) -> tuple[int, str]:
        return self.base, f"127.0.0.1:{self.engine.get_rpc_port()}"

    def meet(self, card: tuple[int, str]) -> None:
        self.far, self.peer = card

    def put(self, blocks: Blocks, times: int, tuning: list[int]) -> float:
        near = [self.base + at for at, _, _ in blocks]
        far = [self.far + at for _, at, _ in blocks]
        lengths = [n for _, _, n in blocks]
        start = time.perf_counter()
        for _ in range(times):
            self.check(self.engine.batch_transfer_sync_write(self.peer, near, far, lengths))
        return time.perf_counter() - start


class Side:
    contender: Contender

    def open(self, is_target: bool, kind: str, *arguments: Any) -> Any:
        # Each side has half of the cores, as if on a machine of its own.
        cores = sorted(os.sched_getaffinity(0))
        half = len(cores) // 2
        os.sched_setaffinity(0, (cores[:half] if is_target else cores[half:]) or cores)
        self.memory = mmap.mmap(-1, MEMORY, flags=mmap.MAP_PRIVATE)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.is_target = is_target
        period = bytes(PERIOD) if is_target else random.Random(1).randbytes(PERIOD)
        for at in range(0, MEMORY, PERIOD):
            self.memory[at : at + PERIOD] = period[: MEMORY - at]
        kinds: dict[str, Any] = {"native": Native, "nixl": Nixl, "mooncake": Mooncake}
        self.contender = kinds[kind](is_target, self.base, *arguments)
        return self.contender.card()

    def meet(self, card: Any) -> None:
        self.contender.meet(card)

    def put(self, blocks: list[list[int]], times: int, tuning: list[int], least: float) -> float:
        """Puts `times` over until `least` seconds have gone, and gives the seconds for one."""
        triples, seconds, done = [(a, b, n) for a, b, n in blocks], 0.0, 0
        while not done or seconds < least:
            seconds += self.contender.put(triples, times, tuning)
            done += times
        return seconds / done

    def checksum(self, blocks: Blocks) -> int:
        """Of this side's blocks. The target then zeroes them, for the next turn."""
        view, crc = memoryview(self.memory), 0
        for source, target, length in blocks:
            at = target if self.is_target else source
            crc = zlib.crc32(view[at : at + length], crc)
            if self.is_target:
                ctypes.memset(self.base + at, 0, length)
        return crc


def main() -> None:
    # The contenders print to the standard output.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    side = Side()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(side, method)(*arguments)), file=answers, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
