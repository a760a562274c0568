"""Ways for all ranks to end up with the same value, or the same error."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rl_megatron._errors import Halt, InputError, RunError

T = TypeVar("T")

_meetings = [0]


class RankError(RunError):
    """A failure in the middle of collective work, where the other ranks cannot be told."""


def together(work: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Run `work` on every rank and return this rank's result. If one rank fails, all raise."""
    try:
        result = work()
    except RankError:
        raise
    except Exception as error:
        expected = isinstance(error, InputError | RunError)
        told = RunError(f"rank {dist.get_rank()} failed: {type(error).__name__}: {error}")
        gravest = _gravest(error if expected else told, group)
        if isinstance(error, Halt) and gravest is not None and gravest is not error:
            raise gravest from None
        raise
    if (gravest := _gravest(None, group)) is not None:
        raise gravest
    return result


def _gravest(failure: Exception | None, group: dist.ProcessGroup | None) -> Exception | None:
    """After a `Halt` the ranks save together, so either all raise one or none does."""
    failures = [each for each in from_all(failure, group) if each is not None]
    return min(failures, key=lambda each: isinstance(each, Halt), default=None)


def from_all(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's value, in rank order."""
    values = [value] * dist.get_world_size(group)
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
        _meetings[0] += group is None
    return values


def meetings() -> int:
    """How often all ranks have exchanged values, which they do several times in a step."""
    return _meetings[0]


def on_first_rank(work: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Run `work` on rank 0 alone; every rank gets its result or its error."""
    return from_all(together(lambda: work() if dist.get_rank() == 0 else None, group), group)[0]


def merge_disjoint(values: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """Merge float32 tensors in place, where all ranks but one hold zero in each position."""
    dist.all_reduce(values.view(torch.int32), group=group)  # as integers, -0.0 survives
    return values
