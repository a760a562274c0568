"""The tensor-parallel group, where `None` is a single rank."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def check_group(group: Group) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be None or a process group with this rank in it, not {group!r}"
        )


def size_of(group: Group) -> int:
    return 1 if group is None else dist.get_world_size(group)


def rank_in(group: Group) -> int:
    return 0 if group is None else dist.get_rank(group)


def gather(share: Tensor, group: Group) -> Tensor:
    """Every rank's `share`, joined along dimension 0."""
    if size_of(group) == 1:
        return share
    whole = share.new_empty(size_of(group) * len(share), *share.shape[1:])
    if whole.numel():
        dist.all_gather_into_tensor(whole, share.contiguous(), group=group)
    return whole


def sum_over(partial: Tensor, group: Group, *, scatter: bool) -> Tensor:
    """The sum over ranks, or with `scatter` this rank's rows of it. May overwrite `partial`."""
    if size_of(group) == 1 or not partial.numel():
        return partial
    if not scatter:
        dist.all_reduce(partial, group=group)
        return partial
    share = partial.new_empty(len(partial) // size_of(group), *partial.shape[1:])
    dist.reduce_scatter_tensor(share, partial, group=group)
    return share


def tree_sum_over(partial: Tensor, group: Group, *, scatter: bool) -> Tensor:
    """`sum_over` in the order of `tree_sum`: each rank adds up a share of the elements."""
    ranks = size_of(group)
    if ranks == 1 or not partial.numel():
        return partial
    count = partial.numel()
    # The backend's own reductions pick their order, so it only moves the terms, in equal shares.
    sent = partial.new_zeros(ranks, -(-count // ranks))
    sent.view(-1)[:count] = partial.view(-1)
    received = sent.new_empty(sent.shape)
    dist.all_to_all_single(received, sent, group=group)
    share = tree_sum(received.unbind())
    if scatter:
        return share.view(-1, *partial.shape[1:])
    return gather(share, group)[:count].view_as(partial)


def tree_sum(terms: Sequence[Tensor]) -> Tensor:
    """Adds neighbours pairwise, level by level. An odd term out moves up unchanged."""
    while len(terms) > 1:
        sums = [left + right for left, right in zip(terms[::2], terms[1::2], strict=False)]
        terms = [*sums, *terms[2 * len(sums) :]]
    return terms[0]
