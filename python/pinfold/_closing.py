"""The `with` statement, for all that can be closed."""

from abc import abstractmethod
from typing import Self


class Closing:
    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        self.close()
