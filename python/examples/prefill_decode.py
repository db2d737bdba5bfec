"""One process runs a language model's prefill, and a second decodes from its KV cache.

    PINFOLD_FABRIC=tcp python prefill_decode.py [PROMPT]

It needs PyTorch and transformers, and downloads distilbert/distilgpt2. The decoding process gets
the cache through pinfold. It exits with 0 if its tokens equal those of a single process.
"""

import json
import multiprocessing
import sys
from multiprocessing.connection import Connection
from typing import Any

import pinfold
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

MODEL = "distilbert/distilgpt2"
PROMPT = "The lighthouse keeper had not seen a ship in forty years, until one night"
NEW_TOKENS = 32


def load_model() -> Any:
    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(MODEL).eval()


def prefill(prompt: list[int], pipe: Connection) -> None:
    output = load_model()(torch.tensor([prompt]), use_cache=True)
    layers = output.past_key_values.layers
    tensors = [it.contiguous() for layer in layers for it in (layer.keys, layer.values)]
    first_token = int(output.logits[0, -1].argmax())
    with pinfold.Team() as team:
        for tensor in tensors:
            team.expose(tensor)
        pipe.send_bytes(team.export())
        pipe.send_bytes(json.dumps([first_token, [it.shape for it in tensors]]).encode())
        team.receive()  # The cache has been read, and may go.


def fetch_cache(pipe: Connection) -> tuple[int, list[Any]]:
    exported = pipe.recv_bytes()
    first_token, shapes = json.loads(pipe.recv_bytes())
    tensors = [torch.empty(shape) for shape in shapes]
    with pinfold.Team() as team:
        peer, batch = team.add_peer(exported), team.batch()
        for index, tensor in enumerate(tensors):
            batch.get(tensor, peer.segment(index))
        batch.notify(peer, b"read").start().wait()
    return first_token, tensors


def decode(model: Any, first_token: int, tensors: list[Any]) -> list[int]:
    cache, tokens = DynamicCache(), [first_token]
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    while len(tokens) < NEW_TOKENS:
        logits = model(torch.tensor([tokens[-1:]]), past_key_values=cache).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def main() -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), load_model()
    prompt = tokenizer.encode(sys.argv[1] if sys.argv[1:] else PROMPT)

    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=prefill, args=(prompt, theirs), daemon=True)
    process.start()
    theirs.close()
    first_token, tensors = fetch_cache(ours)
    process.join()
    tokens = decode(model, first_token, tensors)
    print(f"got {len(tensors)} tensors, {sum(it.nbytes for it in tensors):,} bytes")
    print(repr(tokenizer.decode(prompt + tokens)))

    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    alone = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    if tokens != alone[0, len(prompt) :].tolist():
        sys.exit(f"a single process gives {tokenizer.decode(alone[0])!r}")
    if tokens == decode(model, first_token, [torch.zeros_like(it) for it in tensors]):
        sys.exit("a cache of zeros gives the same tokens, so this prompt proves nothing")
    print(f"the {len(tokens)} tokens equal those of a single process")


if __name__ == "__main__":
    main()
