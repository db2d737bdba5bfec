"""Batches."""

from collections.abc import Iterator
from typing import Self, SupportsIndex

from . import _native
from ._peer import Peer, RemoteSegment
from ._progress import Progress
from ._transfer import Transfer
from ._types import Bytes, Integers, Memory, Operation


def native_remote(remote: RemoteSegment) -> _native.Remote:
    if not isinstance(remote, RemoteSegment):
        raise TypeError(f"the remote side is a {type(remote).__name__}: pass peer.segment(index)")
    return remote._native


def _kept(integers: Integers | None) -> Integers | None:
    """An iterator would be empty at the batch's second start."""
    return list(integers) if isinstance(integers, Iterator) else integers


class Batch:
    """Puts, gets and notices, with any peers, that end as one transfer.

    Its arguments are read and checked by `start`, and again each time that is called.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._operations: list[Operation] = []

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
    ) -> Self:
        """Adds a copy of `local` to `offset` bytes into `remote`, or of some of its blocks.

        Block i goes from byte `local_blocks[i] * block_size` to byte `offset + remote_blocks[i] *
        block_size`, and has `lengths[i]` bytes, or else `block_size`. A list of blocks that is left
        out counts 0, 1, 2 and so on.
        """
        selection = _kept(local_blocks), _kept(remote_blocks), block_size, _kept(lengths), offset
        self._operations.append(("put", (local, native_remote(remote), selection)))
        return self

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
    ) -> Self:
        """As `put`, with the bytes going from `remote` to `local`."""
        selection = _kept(local_blocks), _kept(remote_blocks), block_size, _kept(lengths), offset
        self._operations.append(("get", (local, native_remote(remote), selection)))
        return self

    def notify(self, peer: Peer, data: Bytes) -> Self:
        """Adds a notice of up to 4,096 bytes, which is sent once all of the batch has moved."""
        if not isinstance(peer, Peer):
            raise TypeError(f"a notice goes to a Peer, and this is a {type(peer).__name__}")
        rank = peer._rank_in(self._progress)
        self._operations.append(("notify", (rank, bytes(memoryview(data)))))
        return self

    def start(self) -> Transfer[None]:
        """Starts it all, in no set order. If one block is refused, none has moved."""
        return Transfer(self._progress, self._progress.start(self._operations), lambda: None)
