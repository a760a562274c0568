"""Ways for all ranks to end up with the same value, or the same error."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rl_megatron._errors import Halt, InputError, RunError, failure_text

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
    except (Exception, SystemExit) as error:
        # Only our own errors are sure to survive pickling, so any other travels as text.
        told = error if isinstance(error, InputError | RunError) else as_run_error(error)
        gravest = _gravest(told, group)
        mark_shared(error)
        if isinstance(error, Halt) and gravest is not None and gravest is not error:
            raise gravest from None
        raise
    # A rank that succeeded must take part too, or one that failed would wait for ever.
    if (gravest := _gravest(None, group)) is not None:
        raise gravest
    return result


def as_run_error(error: BaseException, rank: int | None = None) -> RunError:
    """An unexpected exception, in a form that can be sent to another process."""
    rank = dist.get_rank() if rank is None else rank
    return RunError(f"rank {rank} failed: {failure_text(error)}")


def mark_shared(error: BaseException) -> None:
    vars(error)["_is_shared"] = True


def is_shared(error: BaseException) -> bool:
    """Whether all ranks are raising at the same point, so that they can still work together."""
    return isinstance(error, Halt) or "_is_shared" in vars(error)


def _gravest(failure: Exception | None, group: dist.ProcessGroup | None) -> Exception | None:
    """A `Halt` is handled unlike a failure, so either all ranks raise one or none does."""
    failures = [each for each in from_all(failure, group) if each is not None]
    for each in failures:
        mark_shared(each)
    return min(failures, key=lambda each: isinstance(each, Halt), default=None)


def from_all(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's value, in rank order."""
    values = [value] * dist.get_world_size(group)
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
        # Not on the saving threads' group, whose meetings say nothing of the main threads.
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
