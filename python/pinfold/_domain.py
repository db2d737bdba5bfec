"""Domains and their regions."""

import contextlib
import enum
import weakref
from dataclasses import dataclass
from typing import Self

from . import _native
from ._closing import Closing
from ._types import HasFileno, Memory


class Access(enum.IntFlag):
    """What a NIC may do with memory. Reading it locally is always allowed."""

    LOCAL_READ = 0
    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    REMOTE_ATOMIC = 8


@dataclass(frozen=True)
class Space:
    """Somewhere that memory can lie, with its sizes in bytes."""

    name: str
    capacity: int
    free: int | None
    used: int
    """By this domain's slots."""
    reserved: int
    """By the arenas that those are cut from."""


class Region(Closing):
    """An object that stays registered until this, or its domain, is closed."""

    def __init__(self, native: _native.Region, siblings: set["Region"]) -> None:
        self._native = native
        # Weak, or a dropped domain would keep its regions until the cycle collector ran.
        self._siblings = weakref.ref(siblings)
        siblings.add(self)

    @property
    def address(self) -> int:
        """The address of the object's first byte."""
        return self._native.address

    @property
    def nbytes(self) -> int:
        """The object's length in bytes."""
        return self._native.nbytes

    def close(self) -> None:
        """Deregisters the object. Raises StaleError if it has left its bytes."""
        if siblings := self._siblings():
            siblings.discard(self)
        self._native.close()


def _text(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


class Domain(_native.Domain, Closing):
    """A cache of registrations, and the NICs that they are made with.

    Each setting is that of a PINFOLD_* variable, which it overrides: `Domain(fabric="tcp",
    max_bytes="8 GiB", peer_timeout="5s")`.
    """

    _regions: set[Region]

    def __new__(cls, **settings: str | int | bool | None) -> Self:
        given = [(name, _text(value)) for name, value in settings.items() if value is not None]
        self = super().__new__(cls, given)
        self._regions = set()
        return self

    def add_devices(self, *names: str) -> list[int]:
        """Adds these RDMA devices, or else all of the fabric's, and gives their NICs' numbers."""
        return self._add_devices(names)

    def add_pd(self, pd: object) -> int:
        """Adds a pyverbs PD as a NIC, so that keys work on its queue pairs, and keeps it open.

        An int is the address of a `struct ibv_pd`, which the caller keeps valid.
        """
        from ._pyverbs import address_of  # Here, since ctypes is slow to import.

        return self._add_pd(pd if isinstance(pd, int) else address_of(pd), pd)

    def add_io_uring(self, ring: int | HasFileno, buffers: int = 1024) -> int:
        """Adds an io_uring as a NIC, and gives it a table of this many fixed buffers."""
        return self._add_io_uring(ring if isinstance(ring, int) else ring.fileno(), buffers)

    def register(self, memory: Memory, access: Access = Access.LOCAL_WRITE) -> Region:
        """Registers an object with every NIC. Leases and transfers within it then always hit.

        Remote rights reach every byte of the pages that it touches.
        """
        return Region(self._register(memory, access), self._regions)

    def allocate(
        self, nbytes: int, space: str = "host", access: Access = Access.LOCAL_WRITE
    ) -> _native.Slot:
        """Allocates registered bytes, of undefined value, in a space such as "numa:1" or "cuda:0"."""
        return self._allocate(nbytes, space, access)

    def spaces(self) -> list[Space]:
        """The machine's spaces. It initialises the GPU drivers that are installed."""
        return [Space(*row) for row in self._spaces()]

    def stats(self) -> dict[str, int]:
        """The counters, such as hits, misses and pinned_bytes."""
        return dict(self._stats())

    def close(self) -> None:
        """Closes its regions, and lets go of it. Its leases, slots and teams go on working."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            for region in list(self._regions):
                stack.callback(region.close)
