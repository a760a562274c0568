"""Which tokens of which samples every rank holds: checked and exchanged once a micro-batch."""

import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ._eager import never_compiled
from ._placement import Placement
from ._plan import UNBOUNDED, Run

T = TypeVar("T")

Integers = Tensor | np.ndarray | Sequence[int]


class Packing:
    """The boundaries of one micro-batch, prepared once and passed to every layer's `attention`.

    `cu_seqlens` bounds this rank's own tokens of each sample. Under context parallelism
    `positions` gives each token's index in its sample, and every rank of `group` builds its
    `Packing` together, over the same samples in the same order. A fault on one rank raises on all.

    With `subtree_ends`, each sample is one or more prefix trees, laid out depth first. It has an
    integer for every token of the whole batch, the same on all ranks: the index in its sample just
    past the token's last descendant. Token `j` then sees token `i` if `i <= j < subtree_ends[i]`.
    """

    @never_compiled
    def __init__(
        self,
        cu_seqlens: Integers,
        *,
        positions: Integers | None = None,
        group: dist.ProcessGroup | None = None,
        subtree_ends: Integers | None = None,
    ) -> None:
        if group is not None and dist.get_rank(group) < 0:
            raise ValueError("this process is not a member of `group`")
        if group is not None and dist.get_world_size(group) == 1:
            group = None

        ends = None

        def describe() -> tuple[int, list[Run], int | None]:
            nonlocal ends
            if positions is None and group is not None:
                raise ValueError("context parallelism needs `positions`, one for each token")
            bounds = _read_bounds(cu_seqlens)
            if subtree_ends is not None:
                ends = read_integers("subtree_ends", subtree_ends)
            # The list is as long as the whole batch, so the ranks compare a checksum of it.
            digest = None if ends is None else zlib.crc32(ends.tobytes())
            return len(bounds) - 1, _find_runs(bounds, positions), digest

        counts, held, digests = zip(*from_every_rank(describe, group), strict=True)
        if len(set(digests)) > 1:
            raise ValueError("every rank must pass the same subtree_ends, those of the whole batch")
        if len(set(counts)) > 1:
            raise ValueError(
                "every rank must list the same samples, with a length of 0 where it holds none, "
                f"but the ranks list {list(counts)} samples"
            )
        self._placement = Placement(held, counts[0], ends, group)
        self._ranks_agree = False

    @property
    def tokens(self) -> int:
        """How many tokens this rank holds."""
        return self._placement.tokens

    @property
    def lengths(self) -> tuple[int, ...]:
        """Each sample's whole length, over all ranks."""
        return self._placement.lengths


def from_every_rank(compute: Callable[[], T], group: dist.ProcessGroup | None) -> list[T]:
    """Every rank's `compute()`. If any fails they all raise, so that none is left waiting."""
    if group is None:
        return [compute()]
    result = None
    fault = None
    try:
        result = compute()
    except Exception as error:
        fault = error
    # Only the message travels, since an arbitrary exception may not survive pickling.
    kind = TypeError if isinstance(fault, TypeError) else ValueError
    reports: list = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, (result, None if fault is None else kind(str(fault))), group)
    for rank, (_, failure) in enumerate(reports):
        if failure is not None:
            raise type(failure)(f"context-parallel rank {rank}: {failure}") from fault
    return [result for result, _ in reports]


def read_integers(name: str, values: Integers | np.ndarray) -> np.ndarray:
    try:
        tensor = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or a list of integers: {error}") from error
    fractional = tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
    if fractional and tensor.numel():
        raise TypeError(f"{name} must hold integers, not {tensor.dtype}")
    if tensor.dim() != 1:
        raise ValueError(f"{name} must have one dimension, not shape {list(tensor.shape)}")
    # A copy, since tables are built from it later and the caller may reuse its tensor.
    return tensor.long().numpy().copy()


def _read_bounds(cu_seqlens: Integers) -> list[int]:
    bounds = read_integers("cu_seqlens", cu_seqlens).tolist()
    if not bounds or bounds[0] != 0:
        raise ValueError(f"cu_seqlens must start at 0, but it starts with {bounds[:1]}")
    for index, (start, stop) in enumerate(pairwise(bounds), 1):
        if stop < start:
            raise ValueError(f"cu_seqlens must rise, but entry {index} is {stop} after {start}")
    if bounds[-1] >= UNBOUNDED:
        raise ValueError(f"cu_seqlens ends at {bounds[-1]}; the limit is {UNBOUNDED - 1} tokens")
    return bounds


def _find_runs(bounds: list[int], positions: Integers | None) -> list[Run]:
    """Split this rank's rows wherever the sample changes or the position jumps."""
    if positions is None:
        pieces = enumerate(pairwise(bounds))
        return [Run(sample, 0, stop - row, row) for sample, (row, stop) in pieces if stop > row]
    places = read_integers("positions", positions)
    if len(places) != bounds[-1]:
        raise ValueError(f"cu_seqlens ends at {bounds[-1]}, but there are {len(places)} positions")
    if len(places) and places.min() < 0:
        raise ValueError(f"positions must not be negative, but one is {int(places.min())}")
    jumps = np.flatnonzero(np.diff(places) != 1) + 1
    cuts = sorted({*bounds, *jumps.tolist()})
    starts = places[cuts[:-1]].tolist()
    return [
        Run(bisect_right(bounds, row) - 1, start, start + end - row, row)
        for start, (row, end) in zip(starts, pairwise(cuts), strict=True)
    ]
