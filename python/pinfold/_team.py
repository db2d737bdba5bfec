"""Teams and their segments."""

import atexit
import contextlib
import functools
import logging
import operator
import os
import sys
import time
from collections import deque
from collections.abc import Iterable
from errno import ERANGE
from typing import SupportsIndex

from . import _native
from ._batch import Batch, native_remote
from ._closing import Closing
from ._domain import Domain
from ._errors import Error, InvalidInputError
from ._peer import Notice, Peer, RemoteSegment
from ._progress import Progress
from ._transfer import Transfer
from ._types import Bytes, Integers, Memory
from ._waiters import slices

# How long the interpreter's exit waits for transfers, of all teams together.
_EXIT_SECONDS = 2.0

# Peers may be writing to a team that the program no longer refers to.
_open_teams: set["Team"] = set()


class Segment(Closing):
    """An object that peers may read and write, until this or its team is closed.

    Leaving a `with` block by an exception does not wait: if transfers of this process use the
    segment, it ends with the last of them.
    """

    def __init__(self, progress: Progress, index: int, nbytes: int) -> None:
        self._progress = progress
        self._index = index
        self._nbytes = nbytes

    @property
    def index(self) -> int:
        """Its number for `Peer.segment`. A team's count from 0, and are never used again."""
        return self._index

    @property
    def nbytes(self) -> int:
        """Its length in bytes."""
        return self._nbytes

    def close(self) -> None:
        """Waits for this process's transfers that use it, and ends it. Peers then get StaleError.

        Raises StaleError if the object has left its bytes.
        """
        self._progress.close_segment(self._index)

    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        # After Ctrl-C or a time-out, waiting would be for the very transfer that was given up on.
        if kind is None:
            self.close()
        else:
            self._progress.close_segment_when_idle(self._index)

    def __repr__(self) -> str:
        return f"<pinfold.Segment {self._index}>"


def _word(value: SupportsIndex) -> int:
    if not -(1 << 63) <= (value := operator.index(value)) < 1 << 64:
        raise InvalidInputError(ERANGE, f"{value} does not fit in a counter", "it has 64 bits")
    return value % (1 << 64)


class Team(Closing):
    """This process's segments, peers and transfers. It lasts until it is closed.

    With no `domain` it opens its own. A domain that has no NIC gets all of its fabric's.
    Peers take a later team of the same `name` for this one's successor. `nics`, `port` and
    `gid_index` choose what it connects through.
    """

    def __init__(
        self,
        domain: Domain | None = None,
        *,
        name: str | None = None,
        nics: Iterable[int] = (),
        port: int | None = None,
        gid_index: int | None = None,
    ) -> None:
        self._owns_domain = domain is None
        self._domain = Domain() if domain is None else domain
        if not self._domain.nics:
            self._domain.add_devices()
        self._progress = Progress(_native.Team(self._domain, name, list(nics), port, gid_index))
        self._arrived: deque[tuple[int, bytes]] = deque()
        _open_teams.add(self)
        _drain_when_worker_ends()

    @property
    def domain(self) -> Domain:
        """Where to register the local side of transfers."""
        return self._domain

    def expose(self, memory: Memory) -> Segment:
        """Makes an object a segment, which peers learn of from the next `export`."""
        return Segment(self._progress, *self._progress.native.expose(memory))

    def export(self) -> bytes:
        """Its address and its segments, for `add_peer`. Whoever has these bytes can reach them."""
        self._progress.native.check_segments()
        return self._progress.native.export()

    def add_peer(self, exported: Bytes) -> Peer:
        """Adds the team that exported these bytes, or updates it. That team makes no call."""
        return Peer(self._progress, self._progress.native.add_peer(bytes(memoryview(exported))))

    def batch(self) -> Batch:
        """An empty batch, for a transfer with several objects or peers."""
        return Batch(self._progress)

    def put(
        self,
        local: Memory,
        remote: RemoteSegment,
        local_blocks: Integers | None = None,
        remote_blocks: Integers | None = None,
        *,
        block_size: SupportsIndex | None = None,
        lengths: Integers | None = None,
        offset: SupportsIndex = 0,
        notice: Bytes | None = None,
    ) -> Transfer[None]:
        """Starts one `Batch.put`. The segment's owner gets `notice` once the bytes are there."""
        batch = self.batch()
        sides = local, remote, local_blocks, remote_blocks
        batch.put(*sides, block_size=block_size, lengths=lengths, offset=offset)
        return (batch if notice is None else batch.notify(remote.peer, notice)).start()

    def get(
        self,
        local: Memory,
        remote: RemoteSegment,
        local_blocks: Integers | None = None,
        remote_blocks: Integers | None = None,
        *,
        block_size: SupportsIndex | None = None,
        lengths: Integers | None = None,
        offset: SupportsIndex = 0,
        notice: Bytes | None = None,
    ) -> Transfer[None]:
        """Starts one `Batch.get`. The segment's owner gets `notice` once the bytes are read."""
        batch = self.batch()
        sides = local, remote, local_blocks, remote_blocks
        batch.get(*sides, block_size=block_size, lengths=lengths, offset=offset)
        return (batch if notice is None else batch.notify(remote.peer, notice)).start()

    def notify(self, peer: Peer, data: Bytes) -> Transfer[None]:
        """Starts a notice alone."""
        return self.batch().notify(peer, data).start()

    def fetch_add(
        self, remote: RemoteSegment, offset: SupportsIndex, value: SupportsIndex = 1
    ) -> Transfer[int]:
        """Atomically adds to the 64-bit counter at `offset`. The result is what it was."""
        return self._atomic(remote, offset, None, _word(value))

    def compare_swap(
        self,
        remote: RemoteSegment,
        offset: SupportsIndex,
        expected: SupportsIndex,
        desired: SupportsIndex,
    ) -> Transfer[int]:
        """Atomically sets the counter at `offset` if it is `expected`. The result is what it was."""
        return self._atomic(remote, offset, _word(expected), _word(desired))

    def _atomic(
        self, remote: RemoteSegment, offset: SupportsIndex, expected: int | None, operand: int
    ) -> Transfer[int]:
        old = bytearray(8)
        operation = "atomic", (old, native_remote(remote), offset, expected, operand)
        flight = self._progress.start([operation])
        return Transfer(self._progress, flight, lambda: int.from_bytes(old, sys.byteorder))

    def receive(self, timeout: float | None = None) -> Notice | None:
        """Waits for the next notice. None means that `timeout` seconds have passed.

        While an exposed object has left its bytes it raises StaleError, and keeps the notice.
        """
        for seconds in slices(timeout):
            self._progress.reap()
            if notice := self._receive(seconds):
                return notice
        return None

    async def receive_async(self) -> Notice:
        """As `receive`, under asyncio. Cancelling it loses no notice."""
        progress = self._progress
        while (notice := self._receive(0)) is None:
            await progress.waiters.until(self._has_notice, progress.receivers)
        return notice

    def _has_notice(self, seconds: float = 0) -> bool:
        native = self._progress.native
        if not self._arrived:
            # Straight into the queue, so that a KeyboardInterrupt cannot come in between.
            native.receive_into(self._arrived, seconds)
        return bool(self._arrived)

    def _receive(self, seconds: float) -> Notice | None:
        if not self._has_notice(seconds):
            return None
        self._progress.native.check_segments()
        try:
            rank, data = self._arrived.popleft()
        except IndexError:  # Another thread was faster.
            return None
        return Notice(Peer(self._progress, rank), data)

    def stats(self) -> dict[str, int]:
        """The counters, such as zero_copy_bytes and failed_transfers."""
        return dict(self._progress.native.stats())

    def close(self, timeout: float | None = None) -> None:
        """Waits for its transfers, ends those left after `timeout` seconds, and closes its segments.

        Leaving a `with` block by an exception does not wait.
        """
        if self not in _open_teams:
            return
        with contextlib.ExitStack() as stack:
            stack.callback(_open_teams.discard, self)
            if self._owns_domain:
                stack.callback(self._domain.close)
            stack.callback(self._progress.close)
            self._progress.drain(timeout)

    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        self.close(None if kind is None else 0)


def _drain_teams() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for team in list(_open_teams):
        team._progress.drain(deadline - time.monotonic())


@functools.cache
def _drain_when_worker_ends() -> None:
    """A forked worker of multiprocessing leaves by os._exit, past atexit."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _drain_teams, exitpriority=0)


@atexit.register
def _close_teams() -> None:
    try:
        # All before any is closed, since they may be each other's peers.
        _drain_teams()
    finally:
        for team in list(_open_teams):
            try:
                team.close(0)
            except Error as error:
                logging.getLogger("pinfold").error("closing a team at exit: %s", error)
        _native.deliver_logs()


def _disown_teams() -> None:
    for team in _open_teams:
        team._progress.disown()
    _open_teams.clear()
    _drain_when_worker_ends.cache_clear()


os.register_at_fork(after_in_child=_disown_teams)
