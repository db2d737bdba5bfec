"""What is in flight in a team."""

import contextlib
import logging
import time
from collections.abc import Sequence

from . import _native
from ._errors import Error, StaleError, inherited
from ._types import Operation
from ._waiters import SLICE_SECONDS, Sleepers, Waiters, slices, wake

_OWN_RANK = 0

_logger = logging.getLogger("pinfold")


class Flight:
    """A transfer as its team keeps it, whether or not the program does."""

    native: _native.Transfer
    is_outcome_known = False

    def __init__(self) -> None:
        self.sleepers: Sleepers = set()

    def __del__(self) -> None:
        if not self.is_outcome_known and hasattr(self, "native"):
            try:
                self.native.check()
            except Error as error:
                _logger.error("a transfer failed unobserved: %s", error)


class Progress:
    """Keeps transfers until they end, and wakes those who wait."""

    def __init__(self, native: _native.Team) -> None:
        self._native = native
        self._flights: dict[int, Flight] = {}
        # Ids stay here until they are dealt with, so that a KeyboardInterrupt loses none.
        self._ended: set[int] = set()
        self._segments_to_close: set[int] = set()
        self._is_closed = False
        self._is_inherited = False
        self.receivers: Sleepers = set()
        self.waiters = Waiters(native.poll_fd, self._on_event)

    @property
    def native(self) -> _native.Team:
        self._check_process()
        return self._native

    def _check_process(self) -> None:
        if self._is_inherited:
            raise inherited("team")

    def start(self, operations: Sequence[Operation]) -> Flight:
        self.reap()
        self.native.start(operations, flight := Flight(), self._flights)
        # Another thread may have reaped its id already.
        self.wait(flight, 0)
        return flight

    def wait(self, flight: Flight, seconds: float) -> bool:
        """Says whether it has ended."""
        self._check_process()
        if not flight.native.wait(seconds):
            return False
        self._close_idle_segments()
        wake(flight.sleepers)
        self._flights.pop(flight.native.id, None)
        return True

    def _finish(self, flight: Flight) -> None:
        """For one that has ended. Another thread may be in the middle of waiting for it."""
        while not self.wait(flight, SLICE_SECONDS):
            pass

    def reap(self) -> None:
        """Lets go of the transfers that have ended, and of their objects."""
        if not self._flights:
            return
        self.native.ended_into(self._ended)
        for number in list(self._ended):
            if flight := self._flights.get(number):
                self._finish(flight)
            self._ended.discard(number)

    def _on_event(self) -> None:
        wake(self.receivers)
        self.reap()

    def drain(self, timeout: float | None) -> None:
        """Waits for what is in flight now."""
        flights = list(self._flights.values())
        for seconds in slices(timeout):
            while flights and self.wait(flights[-1], seconds):
                flights.pop()
                seconds = 0
            if not flights:
                return

    def remove_peer(self, rank: int) -> None:
        if self._is_closed or self._is_inherited or rank == _OWN_RANK:
            return
        with contextlib.suppress(StaleError):  # It has been removed or replaced already.
            self.native.remove_peer(rank)
        self.reap()

    def close_segment(self, index: int) -> None:
        while not (self._is_inherited or self._native.close_segment(index)):
            time.sleep(0.001)
            for flight in list(self._flights.values()):
                self.wait(flight, 0)

    def close_segment_when_idle(self, index: int) -> None:
        if not self._is_inherited:
            self._segments_to_close.add(index)
            self.reap()
            self._close_idle_segments()

    def _close_idle_segments(self) -> None:
        for index in list(self._segments_to_close):
            try:
                if not self._native.close_segment(index):
                    continue
            except Error as error:
                _logger.error("closing segment %d: %s", index, error)
            self._segments_to_close.discard(index)

    def disown(self) -> None:
        """In a forked child: the transfers are the parent's, and its threads may hold their locks."""
        self._is_inherited = True
        for flight in self._flights.values():
            flight.is_outcome_known = True

    def close(self) -> None:
        """Ends the transfers at once, and then the segments."""
        self._is_closed = True
        with contextlib.ExitStack() as stack:
            for index in self._native.segments():
                stack.callback(self.close_segment, index)
            stack.callback(self.drain, None)
            stack.callback(wake, self.receivers)
            self._native.close()
