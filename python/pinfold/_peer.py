"""Other processes, their segments and their notices."""

import operator
from dataclasses import dataclass
from errno import EINVAL, ENXIO
from typing import SupportsIndex

from . import _native
from ._closing import Closing
from ._errors import InvalidInputError
from ._progress import Progress


class Peer(Closing):
    """Another team. Two objects for the same peer are equal; a restarted peer is a new one."""

    def __init__(self, progress: Progress, rank: int) -> None:
        self._progress = progress
        self._rank = rank

    @property
    def rank(self) -> int:
        """Its number in this team, which no other peer ever gets."""
        return self._rank

    def segment(self, index: SupportsIndex = 0) -> "RemoteSegment":
        """One of the segments in the bytes that it was last added with."""
        index = operator.index(index)
        try:
            return RemoteSegment(self, index, self._progress.native.remote(self._rank, index))
        except InvalidInputError as error:
            # The crate speaks of endpoints, which this package does not show.
            if "endpoint" not in error.cause:
                raise
        cause = f"peer {self._rank} has exported no segment {index}"
        raise InvalidInputError(ENXIO, cause, "expose it there, export again, and add those bytes")

    def close(self) -> None:
        """Removes it from the team. Transfers with it end at once, with StaleError."""
        self._progress.remove_peer(self._rank)

    def _rank_in(self, progress: Progress) -> int:
        if progress is not self._progress:
            raise InvalidInputError(EINVAL, "this peer is another team's", "add it to this one")
        return self._rank

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Peer):
            return NotImplemented
        return (self._progress, self._rank) == (other._progress, other._rank)

    def __hash__(self) -> int:
        return hash(self._rank)

    def __repr__(self) -> str:
        return f"<pinfold.Peer {self._rank}>"


class RemoteSegment:
    """A peer's segment: the far side of a put or a get."""

    def __init__(self, peer: Peer, index: int, native: _native.Remote) -> None:
        self._peer = peer
        self._index = index
        self._native = native

    @property
    def peer(self) -> Peer:
        """Its owner."""
        return self._peer

    @property
    def index(self) -> int:
        """Its number among its owner's segments."""
        return self._index

    @property
    def nbytes(self) -> int:
        """Its length in bytes."""
        return self._native.nbytes

    def __repr__(self) -> str:
        return f"<pinfold.RemoteSegment {self._index} of peer {self._peer.rank}>"


@dataclass(frozen=True)
class Notice:
    """Bytes from a peer. All that was in their batch has moved. To answer, add the peer first."""

    peer: Peer
    data: bytes
