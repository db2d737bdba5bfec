"""Transfers."""

from collections.abc import Callable, Generator
from errno import ETIMEDOUT
from typing import Any, Generic, Self, TypeVar

from ._errors import WaitTimeoutError
from ._progress import Flight, Progress
from ._waiters import slices

_Result = TypeVar("_Result", covariant=True)


class Transfer(Generic[_Result]):
    """Work that has started: wait for it, or await it. It goes on if this object is dropped.

    Leaving a `with` block waits for it, unless by an exception.
    """

    def __init__(self, progress: Progress, flight: Flight, result: Callable[[], _Result]) -> None:
        self._progress = progress
        self._flight = flight
        self._result = result

    def done(self) -> bool:
        """Whether it has ended, well or badly. If so, `wait` returns or raises at once."""
        return self._progress.wait(self._flight, 0)

    def wait(self, timeout: float | None = None) -> _Result:
        """Waits until puts are visible at their targets, and gets are here.

        After an error, any part of the bytes may have moved. After a WaitTimeoutError or a
        KeyboardInterrupt the transfer goes on, and may be waited for again.
        """
        for seconds in slices(timeout):
            if self._progress.wait(self._flight, seconds):
                self._flight.is_outcome_known = True
                self._flight.native.check()
                return self._result()
        cause = f"the transfer has not ended in {timeout} s"
        raise WaitTimeoutError(ETIMEDOUT, cause, "wait again, or close the peer to end it")

    def __await__(self) -> Generator[Any, None, _Result]:
        yield from self._progress.waiters.until(self.done, self._flight.sleepers).__await__()
        return self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        if kind is None:
            self.wait()
