"""What every reader returns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

Row = tuple[str, dict[str, Any]]
"""Where a row stands, such as `data.jsonl:12`, and its values by column."""


class Rows(ABC):
    """A file's rows, counted but not yet decoded, so that a large file opens quickly."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    @abstractmethod
    def sizes(self) -> Sequence[int]:
        """Roughly how much text each row holds."""

    @abstractmethod
    def in_arrow(self, start: int, stop: int) -> Any:
        """These rows as an Arrow table, or `None` if they do not fit one."""

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))
