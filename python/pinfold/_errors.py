"""The exceptions. The extension makes them by name."""

from errno import EBADF, EPERM
from typing import Any


class Error(OSError):
    """What failed (`cause`), its `errno`, and what to do about it (`remedy`), if that is known."""

    def __init__(self, errno: int, cause: str, remedy: str | None = None) -> None:
        super().__init__(errno, cause if remedy is None else f"{cause}; {remedy}")
        self.cause = cause
        self.remedy = remedy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.errno, self.cause, self.remedy), self.__dict__


class InvalidInputError(Error, ValueError):
    """An argument or a setting is wrong, a step was left out, or the object is closed."""


class BadMemoryError(Error):
    """The memory cannot serve: it is strided, read-only or unmapped, say."""


class StaleError(Error):
    """The memory, the segment or the peer is no longer the one that it was."""


class LimitError(Error):
    """A limit such as RLIMIT_MEMLOCK was reached."""


class UnavailableError(Error):
    """A driver, device, library or kernel feature is absent."""


class BusyError(Error):
    """Too much is in flight, or the object is in use."""


class ForkedError(Error):
    """The object was inherited through fork."""


class PeerError(Error, ConnectionError):
    """A peer cannot be reached, or did not answer in time. One known to have ended is stale."""


class WaitTimeoutError(Error, TimeoutError):
    """The time given to a wait has run out. The transfer goes on."""


def closed(what: str) -> Error:
    return InvalidInputError(EBADF, f"this {what} is closed", "make a new one")


def inherited(what: str) -> Error:
    cause = f"this {what} was inherited through fork"
    return ForkedError(EPERM, cause, "make a new domain and team in the child")
