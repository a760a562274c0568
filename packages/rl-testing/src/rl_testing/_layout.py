"""Parallel layouts, and one rank's place in one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Data, tensor, context and pipeline parallel sizes.

    Ranks are numbered as Megatron numbers them: TP varies fastest, then CP, DP and PP.
    """

    dp: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1

    def __post_init__(self) -> None:
        for axis, size in vars(self).items():
            check_count(axis, size)

    @property
    def world_size(self) -> int:
        return self.dp * self.tp * self.cp * self.pp

    def __str__(self) -> str:
        return f"dp{self.dp}-tp{self.tp}-cp{self.cp}-pp{self.pp}"


@dataclass(frozen=True, kw_only=True)
class Rank:
    """One rank's coordinates, and the process groups that it belongs to."""

    layout: Layout
    global_rank: int
    device: torch.device
    dp_rank: int
    tp_rank: int
    cp_rank: int
    pp_rank: int
    dp_group: ProcessGroup
    tp_group: ProcessGroup
    cp_group: ProcessGroup
    pp_group: ProcessGroup
    dp_cp_group: ProcessGroup


def layout_grid(
    *,
    dp: int | Iterable[int] = 1,
    tp: int | Iterable[int] = 1,
    cp: int | Iterable[int] = 1,
    pp: int | Iterable[int] = 1,
    max_ranks: int | None = None,
) -> list[Layout]:
    """Return every combination of the sizes that needs at most `max_ranks` ranks."""
    axes = [sizes if isinstance(sizes, Iterable) else [sizes] for sizes in (dp, tp, cp, pp)]
    grid = [Layout(dp=d, tp=t, cp=c, pp=p) for d, t, c, p in itertools.product(*axes)]
    if max_ranks is not None:
        check_count("max_ranks", max_ranks)
        grid = [layout for layout in grid if layout.world_size <= max_ranks]
    if not grid:
        raise ValueError("the grid is empty: an axis has no size, or max_ranks excludes them all")
    return list(dict.fromkeys(grid))


def as_layout(value: Layout | int) -> Layout:
    """A plain number of ranks means data parallelism."""
    if isinstance(value, Layout):
        return value
    check_count("a layout that is not a Layout", value)
    return Layout(dp=value)
