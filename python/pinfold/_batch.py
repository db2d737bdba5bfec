"""Batches."""

from typing import Self

from . import _native
from ._peer import Peer, RemoteSegment
from ._progress import Progress
from ._transfer import Transfer
from ._types import Integers, Memory, Operation


def native_remote(remote: RemoteSegment) -> _native.Remote:
    if not isinstance(remote, RemoteSegment):
        raise TypeError(f"the remote side is a {type(remote).__name__}: pass peer.segment(index)")
    return remote._native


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
        block_size: int | None = None,
        lengths: Integers | None = None,
        offset: int = 0,
    ) -> Self:
        """Adds a copy of `local` to `offset` bytes into `remote`, or of some of its blocks.

        Block i goes from byte `local_blocks[i] * block_size` to byte `offset + remote_blocks[i] *
        block_size`, and has `lengths[i]` bytes, or else `block_size`. A list of blocks that is left
        out counts 0, 1, 2 and so on.
        """
        selection = local_blocks, remote_blocks, block_size, lengths, offset
        self._operations.append(("put", (local, native_remote(remote), selection)))
        return self

    def get(
        self,
        local: Memory,
        remote: RemoteSegment,
        local_blocks: Integers | None = None,
        remote_blocks: Integers | None = None,
        *,
        block_size: int | None = None,
        lengths: Integers | None = None,
        offset: int = 0,
    ) -> Self:
        """As `put`, with the bytes going from `remote` to `local`."""
        selection = local_blocks, remote_blocks, block_size, lengths, offset
        self._operations.append(("get", (local, native_remote(remote), selection)))
        return self

    def notify(self, peer: Peer, data: bytes) -> Self:
        """Adds a notice of up to 4,096 bytes, which is sent once all of the batch has moved."""
        rank = peer._rank_in(self._progress)
        self._operations.append(("notify", (rank, bytes(memoryview(data)))))
        return self

    def start(self) -> Transfer[None]:
        """Starts it all, in no set order. If one block is refused, none has moved."""
        return Transfer(self._progress, self._progress.start(self._operations), lambda: None)
