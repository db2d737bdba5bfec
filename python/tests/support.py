"""Other processes, and bytes to send them."""

import contextlib
import hashlib
import os
import random
import signal
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

TESTS = Path(__file__).parent
# When something is taken to have hung.
HANG_SECONDS = int(os.environ.get("HANG_SECONDS", 120))


def noise(nbytes: int, seed: int = 0) -> NDArray[np.uint8]:
    return np.frombuffer(random.Random(seed).randbytes(nbytes), np.uint8).copy()


def replace_data(array: Any) -> None:
    """What unpickling does, and what would free the old data."""
    array.__setstate__(np.ones(3).__reduce__()[2])


def run(code: str, *arguments: str, **variables: str) -> str:
    """Runs a program that must exit with 0 and write nothing to standard error."""
    command = [sys.executable, "-P", "-X", "faulthandler", "-c", textwrap.dedent(code), *arguments]
    environment = os.environ | variables
    ended = subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=HANG_SECONDS
    )
    assert (ended.returncode, ended.stderr) == (0, ""), f"{ended.returncode}: {ended.stderr}"
    return ended.stdout


class Target:
    """A process that exposes one segment."""

    def __init__(self, nbytes: int, *name: str) -> None:
        command = [sys.executable, str(TESTS / "target.py"), str(nbytes), *name]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.exported = bytes.fromhex(self._line())

    def _line(self) -> str:
        assert self.process.stdout
        return self.process.stdout.readline().decode().strip()

    def holds(self, data: NDArray[np.uint8]) -> bool:
        assert self.process.stdin
        os.write(self.process.stdin.fileno(), b"\n")
        return self._line() == hashlib.sha256(data.tobytes()).hexdigest()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """A first transfer with it cannot end meanwhile."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
