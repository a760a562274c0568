"""Ways for all ranks to end up with the same value, or the same error."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rl_megatron._errors import InputError, RunError

T = TypeVar("T")


class RankError(RunError):
    """A failure in the middle of collective work, where the other ranks cannot be told."""


def together(work: Callable[[], T]) -> T:
    """Run `work` on every rank and return this rank's result. If one rank fails, all raise."""
    try:
        result = work()
    except RankError:
        raise
    except Exception as error:
        expected = isinstance(error, InputError | RunError)
        told = RunError(f"rank {dist.get_rank()} failed: {type(error).__name__}: {error}")
        from_all(error if expected else told)
        raise
    for failure in from_all(None):
        if failure is not None:
            raise failure
    return result


def from_all(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's value, in rank order."""
    values = [value] * dist.get_world_size(group)
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


def on_first_rank(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone; every rank gets its result or its error."""
    return from_all(together(lambda: work() if dist.get_rank() == 0 else None))[0]


def merge_disjoint(values: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """Merge float32 tensors in place, where all ranks but one hold zero in each position."""
    dist.all_reduce(values.view(torch.int32), group=group)  # as integers, -0.0 survives
    return values
