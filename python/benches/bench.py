"""usage: bench.py BATCH_PROGRAM. Times a hit, a batch beside the same from C, and Ctrl-C."""

import contextlib
import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import timeit
from collections.abc import Iterator
from multiprocessing.connection import Connection
from statistics import median, median_high
from typing import Any

import numpy as np
import pinfold

# As in batch.c.
BLOCKS, POOL_BLOCKS, LOCAL_STEP, REMOTE_STEP = 1000, 2003, 701, 1201
ROUNDS, BATCHES = 21, 5


def report(what: str, figure: str, target: str = "", is_met: bool = True) -> None:
    verdict = f"  (target {target}: {'met' if is_met else 'MISSED'})" if target else ""
    print(f"{what:<48}{figure}{verdict}", flush=True)


def time_hits() -> None:
    objects: dict[str, Any] = {"NumPy array": np.ones(1 << 17), "bytearray": bytearray(1 << 20)}
    with contextlib.suppress(ImportError):
        import torch

        objects["PyTorch tensor"] = torch.ones(1 << 18)
    with pinfold.Domain() as domain:
        domain.add_devices()
        for name, memory in objects.items():
            domain.register(memory)
            misses, names = domain.stats()["misses"], {"domain": domain, "memory": memory}
            code = "with domain.acquire(memory): pass"
            runs = timeit.repeat(code, timer=time.thread_time, globals=names, number=50_000)
            assert domain.stats()["misses"] == misses
            each = median(runs) / 50_000
            report(
                f"acquire and release, {name}",
                f"{each * 1e9:.0f} ns of CPU time",
                "1 µs",
                each < 1e-6,
            )


def new_pool(block_size: int, byte: bytes) -> mmap.mmap:
    pool = mmap.mmap(-1, POOL_BLOCKS * block_size, mmap.MAP_PRIVATE)
    pool[:] = byte * len(pool)
    return pool


def serve(block_size: int, pipe: Connection) -> None:
    """When asked, counts the bytes that have some value."""
    pool = np.frombuffer(new_pool(block_size, b"\0"), np.uint8)
    with pinfold.Team() as team:
        team.expose(pool)
        pipe.send(team.export())
        while value := pipe.recv():
            pipe.send(int(np.count_nonzero(pool == value)))


@contextlib.contextmanager
def target(block_size: int) -> Iterator[tuple[int, Connection]]:
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=serve, args=(block_size, theirs), daemon=True)
    process.start()
    assert process.pid
    yield process.pid, ours
    ours.send(None)
    process.join()


def time_batches(program: str, block_size: int) -> None:
    pool = new_pool(block_size, b"P")
    ours, theirs = (np.arange(BLOCKS) * step % POOL_BLOCKS for step in (LOCAL_STEP, REMOTE_STEP))
    with target(block_size) as (_, pipe), pinfold.Team() as team:
        exported = pipe.recv()
        team.expose(pool)
        remote = team.add_peer(exported).segment()
        command = [program, exported.hex(), str(block_size)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as c:

            def from_c() -> float:
                assert c.stdin and c.stdout
                os.write(c.stdin.fileno(), b"%d\n" % BATCHES)
                return float(c.stdout.readline())

            def from_python() -> float:
                def batch() -> None:
                    team.put(pool, remote, ours, theirs, block_size=block_size).wait()

                return median_high(timeit.repeat(batch, number=1, repeat=BATCHES))

            for side, byte in (from_c, "C"), (from_python, "P"):
                side()
                pipe.send(ord(byte))
                assert pipe.recv() == BLOCKS * block_size
            rounds = [(from_python(), from_c()) for _ in range(ROUNDS)]
    python, in_c = (median(times) * 1e3 for times in zip(*rounds, strict=True))
    ratios = sorted(python / in_c for python, in_c in rounds)
    ratio, quartiles = (
        median(ratios),
        f"{ratios[ROUNDS // 4]:.2f} to {ratios[-1 - ROUNDS // 4]:.2f}",
    )
    figure = f"{python:.2f} ms, from C {in_c:.2f} ms: {ratio:.2f}x, quartiles {quartiles}"
    report(f"put of {BLOCKS} blocks of {block_size >> 10} KiB", figure, "1.1x", ratio <= 1.1)


def time_ctrl_c() -> None:
    sent, delays = [], []

    def interrupt() -> None:
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    with target(1) as (pid, pipe), pinfold.Team() as team:
        remote = team.add_peer(pipe.recv()).segment()
        os.kill(pid, signal.SIGSTOP)
        os.waitid(os.P_PID, pid, os.WSTOPPED)
        transfer = team.put(b"x", remote)
        for turn in range(20):
            try:
                threading.Timer(0.03 + turn / 1000, interrupt).start()
                transfer.wait() if turn % 2 else team.receive()
            except KeyboardInterrupt:
                delays.append(time.monotonic() - sent[-1])
        os.kill(pid, signal.SIGCONT)
    worst = max(delays)
    report(f"Ctrl-C, the slowest of {len(delays)}", f"{worst * 1e3:.0f} ms", "100 ms", worst < 0.1)


if __name__ == "__main__":
    report("fabric", os.environ.get("PINFOLD_FABRIC") or "verbs")
    report("load average, at the start", f"{os.getloadavg()[0]:.1f} on {os.cpu_count()} CPUs")
    time_hits()
    for size in 1 << 10, 64 << 10:
        time_batches(sys.argv[1], size)
    time_ctrl_c()
