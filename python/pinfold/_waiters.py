"""Waiting for a team's events: in slices for threads, and on its descriptor for asyncio."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

Sleepers: TypeAlias = "set[Future[None]]"

# The longest that a signal's handler waits for a call to return.
SLICE_SECONDS = 0.02


def slices(timeout: float | None) -> Iterator[float]:
    """The lengths of short waits that add up to `timeout`. There is at least one."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while (left := deadline - time.monotonic()) > SLICE_SECONDS:
        yield SLICE_SECONDS
    yield max(0.0, left)


def _resolve(future: "Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def wake(sleepers: Sleepers) -> None:
    """Wakes coroutines, from any thread."""
    for future in list(sleepers):
        try:
            future.get_loop().call_soon_threadsafe(_resolve, future)
        except RuntimeError:  # Its loop is closed. Letting go ends the coroutine, and its watch.
            sleepers.discard(future)


class Waiters:
    """The coroutines that wait on one team, in any number of event loops.

    A loop watches the team's eventfd while it has waiters. The one that clears the eventfd calls
    `on_event`, which wakes the waiters of every loop.
    """

    def __init__(self, eventfd: Callable[[], int], on_event: Callable[[], None]) -> None:
        self._eventfd = eventfd
        self._on_event = on_event
        # For each loop, its copy of the eventfd and how many wait. A copy outlasts a close.
        self._readers: dict[AbstractEventLoop, tuple[int, int]] = {}

    async def until(self, is_ready: Callable[[], bool], sleepers: Sleepers) -> None:
        """Asks `is_ready` now, and each time that `sleepers` are woken."""
        import asyncio  # Here, since it is slow to import.

        if is_ready():
            return
        loop = asyncio.get_running_loop()
        with self._watching(loop):
            while True:
                future = loop.create_future()
                sleepers.add(future)
                try:
                    # Asked after joining the sleepers, so that no event falls in between.
                    if is_ready():
                        return
                    await future
                finally:
                    sleepers.discard(future)

    @contextlib.contextmanager
    def _watching(self, loop: "AbstractEventLoop") -> Iterator[None]:
        reader, count = self._readers.get(loop, (-1, 0))
        if count == 0:
            reader = os.dup(self._eventfd())
            loop.add_reader(reader, self._on_readable, reader)
        self._readers[loop] = reader, count + 1
        pid = os.getpid()
        try:
            yield
        finally:
            reader, count = self._readers.pop(loop)
            if count > 1:
                self._readers[loop] = reader, count - 1
            elif os.getpid() == pid:  # A forked child shares the loop's epoll with its parent.
                loop.remove_reader(reader)
                os.close(reader)

    def _on_readable(self, reader: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(reader, 8)
        self._on_event()
