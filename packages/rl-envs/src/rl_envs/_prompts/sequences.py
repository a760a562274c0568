"""Sequences of prompts that are not lists: those of a large file, and of several files."""

import bisect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from rl_envs._files.rows import Row, Rows
from rl_envs._prompts.prompt import Prompt


class _Prompts(Sequence[Prompt]):
    def __init__(self, size: int, spot_checked: list[Prompt]) -> None:
        self._indices = range(size)
        self.spot_checked = spot_checked

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        at = self._indices[index]
        return list(map(self._prompt, at)) if isinstance(at, range) else self._prompt(at)

    @abstractmethod
    def _prompt(self, index: int) -> Prompt: ...


class LazyPrompts(_Prompts):
    """The prompts of a large file. Each is decoded and checked when it is asked for."""

    def __init__(self, rows: Rows, read: Callable[[Row], Prompt], checked: list[Prompt]) -> None:
        super().__init__(len(rows), checked)
        self._rows = rows
        self._read = read

    def _prompt(self, index: int) -> Prompt:
        return self._read(self._rows[index])


class _JoinedPrompts(_Prompts):
    def __init__(self, parts: Sequence[Sequence[Prompt]]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]
        super().__init__(self._starts[-1], [prompt for part in parts for prompt in to_check(part)])

    def _prompt(self, index: int) -> Prompt:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]


def joined(parts: Sequence[Sequence[Prompt]]) -> Sequence[Prompt]:
    """The prompts of several files, one after another."""
    return parts[0] if len(parts) == 1 else _JoinedPrompts(parts)


def to_check(prompts: Sequence[Prompt]) -> Sequence[Prompt]:
    """The prompts that a check before training looks at. Of a large file, one of each shape."""
    return prompts.spot_checked if isinstance(prompts, _Prompts) else prompts
