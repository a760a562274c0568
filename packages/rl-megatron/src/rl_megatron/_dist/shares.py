"""Dealing a list's items out to the ranks in turn, and putting their results back in order."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch.distributed as dist

from rl_megatron._dist.agree import together
from rl_megatron._dist.large_values import from_all_large

T = TypeVar("T")
R = TypeVar("R")


def own_share(items: Sequence[T]) -> Sequence[T]:
    return items[dist.get_rank() :: dist.get_world_size()]


def all_results(own: Sequence[R]) -> list[R]:
    """From the results of each rank's `own_share`. A rank's own stay the objects that it made."""
    shares = from_all_large(own)
    ranks = len(shares)
    return [shares[at % ranks][at // ranks] for at in range(sum(map(len, shares)))]


def shared_out(items: Sequence[T], work: Callable[[T], R]) -> list[R]:
    """`map`, on all ranks together. A failure on one is raised on all."""
    return all_results(together(lambda: list(map(work, own_share(items)))))
