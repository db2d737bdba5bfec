"""What arguments may be."""

from collections.abc import Iterable
from typing import Any, Protocol, SupportsIndex, TypeAlias


class _Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class _DLPack(Protocol):
    def __dlpack__(self) -> Any: ...


class HasFileno(Protocol):
    def fileno(self) -> int: ...


Memory: TypeAlias = _Buffer | _DLPack
Bytes: TypeAlias = _Buffer
Integers: TypeAlias = Iterable[SupportsIndex] | Memory
# A kind and its arguments, as src/team/operation.rs reads them.
Operation: TypeAlias = tuple[str, tuple[object, ...]]
