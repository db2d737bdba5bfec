"""Times puts on loopback TCP, through pinfold and its peers. `tools/test transfers` runs it.

Each contender is two processes. They take turns, and are stopped in between, since some spin.
"""

import argparse
import json
import os
import random
import select
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from side import MEMORY, Blocks

KIB, MIB = 1 << 10, 1 << 20
# Seconds: for a turn, for a trial of one tuning, and for any answer.
TURN, TRIAL, PATIENCE = 0.15, 0.05, 30
FIRST_PORT = 7400


@dataclass
class Workload:
    name: str
    blocks: Blocks
    # How often it is repeated between two looks at the clock.
    times: int
    # The pieces and windows that bare libfabric tries.
    tunings: list[list[int]]
    # Whether NIXL and Mooncake run it. Python's own cost would show in a short put.
    for_engines: bool = False

    def show(self, seconds: float) -> str:
        size = sum(length for _, _, length in self.blocks)
        return f"{seconds * 1e6:.1f} µs" if size < KIB else f"{size / seconds / 1e9:.2f} GB/s"


def scattered(count: int, length: int) -> Blocks:
    dice, places = random.Random(1), range(0, MEMORY, length)
    return [(a, b, length) for a, b in zip(dice.sample(places, count), dice.sample(places, count))]


LARGE = Workload(
    "put of 64 MiB",
    [(0, 32 * MIB, 64 * MIB)],
    1,
    [[64 * MIB, 1], [4 * MIB, 4], [MIB, 16], [MIB, 64], [256 * KIB, 64]],
)
BATCH = Workload(
    "1,000 blocks of 64 KiB",
    scattered(1000, 64 * KIB),
    1,
    [[64 * KIB, window] for window in (16, 64, 1000)],
    for_engines=True,
)
SMALL = Workload("put of 8 bytes", [(8, 16, 8)], 100, [[8, 1]])
WORKLOADS = [LARGE, BATCH, SMALL]


class Failed(Exception):
    pass


class Process:
    def __init__(self, settings: dict[str, str]) -> None:
        self.log = tempfile.TemporaryFile("w+", errors="replace")
        self.child = subprocess.Popen(
            [sys.executable, "-B", Path(__file__).with_name("side.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | settings,
            text=True,
        )

    def ask(self, *call: Any) -> None:
        try:
            print(json.dumps(call), file=self.child.stdin, flush=True)
        except BrokenPipeError:
            pass  # `answer` says why.

    def answer(self) -> Any:
        assert self.child.stdout
        answered = select.select([self.child.stdout], [], [], PATIENCE)[0]
        if answered and (line := self.child.stdout.readline()):
            return json.loads(line)
        self.log.seek(0)
        last_words = " ".join(self.log.read().splitlines()[-3:])
        raise Failed(f"{'it ended' if answered else 'it hangs'}: {last_words}")

    def call(self, *call: Any) -> Any:
        self.ask(*call)
        return self.answer()

    def end(self) -> None:
        self.child.kill()
        self.child.wait()


class Pair:
    def __init__(self, name: str, library: str, settings: dict[str, str], *recipe: Any) -> None:
        self.name, self.library, self.settings, self.recipe = name, library, settings, recipe
        self.is_bare = name.startswith("bare")
        self.failure = ""
        self.sides: list[Process] = []
        self.checksums: dict[str, int] = {}
        self.tuning = {workload.name: workload.tunings[0] for workload in WORKLOADS}
        self.seconds: dict[str, list[float]] = {}

    def __str__(self) -> str:
        return f"{self.name}, {self.library}" if self.library else self.name

    def signal(self, number: int) -> None:
        for side in self.sides:
            side.child.send_signal(number)

    def end(self) -> None:
        for side in self.sides:
            side.end()

    def fail(self, error: Failed) -> None:
        self.failure, self.seconds = str(error), {}
        self.end()

    def workloads(self) -> list[Workload]:
        return [w for w in WORKLOADS if not self.failure and (self.library or w.for_engines)]

    def start(self) -> None:
        """Connects, warms up, and finds bare libfabric's best tuning. None of this is counted."""
        self.sides = [Process(self.settings), Process(self.settings)]
        target, initiator = self.sides
        cards = [side.call("open", side is target, *self.recipe) for side in self.sides]
        for side, card in zip(self.sides, reversed(cards)):
            side.ask("meet", card)
        for side in self.sides:
            side.answer()
        for workload in self.workloads():
            self.checksums[workload.name] = initiator.call("checksum", workload.blocks)
            self.time(workload, workload.tunings[0], TRIAL)
            if self.is_bare:
                trials = [(self.time(workload, t, TRIAL), t) for t in workload.tunings * 2]
                self.tuning[workload.name] = min(trials)[1]
            self.verify(workload)
        self.signal(signal.SIGSTOP)

    def time(self, workload: Workload, tuning: list[int], least: float) -> float:
        return float(self.sides[1].call("put", workload.blocks, workload.times, tuning, least))

    def verify(self, workload: Workload) -> None:
        if self.sides[0].call("checksum", workload.blocks) != self.checksums[workload.name]:
            raise Failed(f"the target has wrong bytes after the {workload.name}")

    def take_turn(self, workload: Workload) -> None:
        self.signal(signal.SIGCONT)
        seconds = self.time(workload, self.tuning[workload.name], TURN)
        self.verify(workload)
        self.signal(signal.SIGSTOP)
        self.seconds.setdefault(workload.name, []).append(seconds)


def contenders(built: Path, libraries: list[list[str]]) -> list[Pair]:
    pairs: list[Pair] = []
    for library, folder in libraries:
        for name, file, variant in [
            ("pinfold", "pinfold.so", ""),
            ("bare FI_EP_MSG", "bare.so", "msg"),
            ("bare FI_EP_RDM", "bare.so", "rdm"),
        ]:
            settings = {"LD_LIBRARY_PATH": folder, "PINFOLD_FABRIC": "tcp"}
            recipe = "native", str(built / file), variant, FIRST_PORT + len(pairs)
            pairs.append(Pair(name, library, settings, *recipe))
    mooncake = {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}
    return pairs + [
        Pair("NIXL", "", {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}, "nixl"),
        Pair("Mooncake", "", mooncake, "mooncake"),
    ]


def print_table(pairs: list[Pair]) -> None:
    print("| median (worst to best) |", " | ".join(w.name for w in WORKLOADS), "|")
    print("|---" * (len(WORKLOADS) + 1) + "|")
    for pair in pairs:
        cells = [str(pair)]
        for workload in WORKLOADS:
            turns, cell = pair.seconds.get(workload.name), ""
            if turns:
                worst, best = (workload.show(pick(turns)).split()[0] for pick in (max, min))
                cell = f"{workload.show(statistics.median(turns))} ({worst} to {best})"
            if turns and pair.is_bare and len(workload.tunings) > 1:
                piece, window = pair.tuning[workload.name]
                cell += f", {window} × {piece // KIB} KiB out"
            cells.append(cell)
        print("|", " | ".join(cells), "|")
    print()
    for pair in pairs:
        if pair.failure:
            print(f"{pair} failed: {pair.failure}")


def compare(ours: Pair, peers: list[Pair], workload: Workload, goal: float | None) -> bool:
    """Prints pinfold's speed over that of the best peer: the median of each round's ratio."""
    name, peers = workload.name, [peer for peer in peers if not peer.failure]
    if ours.failure or not peers:
        print(f"{ours}, {name}: nothing to compare")
        return False
    best = min(peers, key=lambda peer: statistics.median(peer.seconds[name]))
    ratio = statistics.median(a / b for a, b in zip(best.seconds[name], ours.seconds[name]))
    is_met = goal is None or ratio >= goal
    verdict = "" if goal is None else f"; the target of {goal}x is {'met' if is_met else 'MISSED'}"
    print(f"{ours}, {name}: {ratio:.2f}x the speed of {best.name}{verdict}")
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", type=Path, help="the folder of pinfold.so and bare.so")
    parser.add_argument("--libfabric", nargs=2, action="append", required=True)
    parser.add_argument("--rounds", type=int, required=True)
    options = parser.parse_args()
    pairs = contenders(options.built, options.libfabric)
    with ExitStack() as cleanup:
        for pair in pairs:
            cleanup.callback(pair.end)
            try:
                pair.start()
            except Failed as error:
                pair.fail(error)
        for number in range(options.rounds):
            for workload in WORKLOADS:
                for pair in pairs[:: -1 if number % 2 else 1]:
                    try:
                        if workload in pair.workloads():
                            pair.take_turn(workload)
                    except Failed as error:
                        pair.fail(error)
    print_table(pairs)
    engines, met = [pair for pair in pairs if not pair.library], []
    for ours in (pair for pair in pairs if pair.name == "pinfold"):
        bare = [pair for pair in pairs if pair.is_bare and pair.library == ours.library]
        met.append(compare(ours, bare, LARGE, 0.95))
        met.append(compare(ours, engines, BATCH, 1.0))
        compare(ours, bare, BATCH, None)
        compare(ours, bare, SMALL, None)
    return 0 if all(met) and not any(pair.failure for pair in pairs) else 1


if __name__ == "__main__":
    sys.exit(main())
