"""A sum whose bits depend on its terms and on nothing else."""

import contextlib
import math
import operator
import threading
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Self

import numpy as np
import torch
from torch import Tensor

from . import _bins
from ._bins import CAPACITY, LARGEST_DIGIT, Bins
from ._collective import DeterministicCollective, Group, collective_of
from ._tree import uses_triton

_TERMS_PER_PASS = CAPACITY // 4
_CARRY_BITS = 32
_SCATTER_BLOCK = 1 << 18
# Two arrays at the same offset in their pages contend for the cache, which halves the speed.
_STAGGER = 264


def _kernels(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        from . import _bins_numba  # numba is slow to import, and the tree does not need it

        return _bins_numba
    if uses_triton(device):
        from . import _triton

        return _triton
    return _bins


def _empty_bins(size: int, device: torch.device) -> Bins:
    if device.type == "cpu" and size > _STAGGER:
        # NumPy asks for huge pages, which are faster to touch for the first time.
        high = torch.from_numpy(np.zeros(size, np.int64))
        low = torch.from_numpy(np.zeros(size + _STAGGER, np.int64)[_STAGGER:])
    else:
        high, low = (torch.zeros(size, dtype=torch.int64, device=device) for _ in range(2))
    return Bins(torch.zeros(size, dtype=torch.uint8, device=device), high, low)


def _largest(bins: Bins) -> int:
    counts = bins[1:] if bins.window.numel() else ()
    return max((abs(int(end)) for count in counts for end in count.aminmax()), default=0)


class ExactSum:
    """An element-wise sum that gives the same bits in any order and over any number of ranks.

    An element's value depends only on the multiset of non-zero terms added to that element. Before
    the final rounding it is within `n * 2**-47 * m` of the true sum of `n` terms whose largest
    magnitude is `m`. Infinity, NaN and overflow show in `value()`, in their own element.

    Threads may add to disjoint rows at once. No other call may overlap another.
    """

    def __init__(self, shape: int | Sequence[int], device: torch.device | str | None = None):
        self.shape = torch.Size([shape] if isinstance(shape, int) else shape)
        if any(size < 0 for size in self.shape):
            raise ValueError(f"shape {tuple(self.shape)} has a negative size")
        self.device = torch.empty(0, device=device).device
        self._kernels = _kernels(self.device)
        # Later calls may come from threads that are not in inference mode.
        with torch.inference_mode(False):
            self._bins = _empty_bins(self.shape.numel(), self.device)
        # The upper bits of counts that would have overflowed; few sums ever need them.
        self._carries: Bins | None = None
        # No count exceeds this many of the largest digit.
        self._load = 0
        self._adders = 0
        self._idle = threading.Condition()

    def add(self, x: Tensor, *, start: int | None = None, rows: Tensor | None = None) -> Self:
        """Add one term: to the whole, to the rows from `start` on, or to the distinct `rows`."""
        return self.add_stacked(self._checked(x).unsqueeze(0), start=start, rows=rows)

    def add_stacked(
        self, terms: Tensor, *, start: int | None = None, rows: Tensor | None = None
    ) -> Self:
        """Add `terms[0]`, `terms[1]` and so on, each as `add` would."""
        terms = self._checked(terms).detach()
        if terms.dim() == 0:
            raise ValueError("add_stacked needs its terms stacked along dimension 0")
        starts = self._starts(terms.shape[1:], start, rows)
        if terms.numel() == 0:
            return self
        narrow = terms.is_floating_point() and terms.dtype != torch.float64
        terms = (terms.float() if narrow else terms.double()).contiguous()
        terms = terms.view(terms.shape[0], starts.shape[0], -1)
        for part in terms.split(_TERMS_PER_PASS) if terms.shape[0] > _TERMS_PER_PASS else [terms]:
            with self._room_for(part.shape[0]):
                self._kernels.add(self._bins, part, starts)
        return self

    def value(self, *, out: Tensor | None = None) -> Tensor:
        """The sum, as a new float32 tensor or in `out`, which may be float32 or float64."""
        if out is None:
            out = torch.empty(self.shape, dtype=torch.float32, device=self.device)
        elif self._checked(out).dtype not in (torch.float32, torch.float64):
            raise TypeError(f"out must be float32 or float64, not {out.dtype}")
        elif out.shape != self.shape:
            raise ValueError(f"out has shape {tuple(out.shape)}, not {tuple(self.shape)}")
        result = out.detach().contiguous()
        if self._carries is None:
            self._kernels.value(self._bins, result.view(-1))
        else:
            carries = self._carry()
            for block in _bins.blocks(result.numel()):
                own, carried = self._bins.select(block), carries.select(block)
                # Both parts are exact in float64, so this rounds as the whole count would.
                high = carried.high.double() * 2.0**_CARRY_BITS + own.high.double()
                low = carried.low.double() * 2.0**_CARRY_BITS + own.low.double()
                result.view(-1)[block] = _bins.to_float(own.window, high, low, out.dtype)
        if not out.is_contiguous():
            out.detach().copy_(result)
        return out

    def zero_(self) -> Self:
        """Forget every term."""
        self._bins.window.fill_(_bins.EMPTY)
        self._carries = None
        self._load = 0
        return self

    def all_reduce(self, group: Group = None) -> Self:
        """Give every member of `group` the terms of all. Reduce over each group once."""
        collective = collective_of(group, self.device)
        load = self._prepare_to_merge(collective)
        window = collective._all_max(self._bins.window)
        counts = []
        for bins in self._parts():
            self._kernels.move_up(bins, window)
            counts += [bins.high, bins.low]
        collective.all_reduce(counts, out=counts)
        self._load = load
        return self

    def reduce_scatter(self, group: Group = None) -> "ExactSum":
        """This rank's equal share, along dimension 0, of what `all_reduce` would give.

        The result is a new sum. This one keeps its own terms.
        """
        collective = collective_of(group, self.device)
        load = self._prepare_to_merge(collective)
        ranks = collective.world_size
        if not self.shape or self.shape[0] % ranks:
            raise ValueError(
                f"shape {tuple(self.shape)} does not split along dimension 0 over {ranks} ranks"
            )
        share = ExactSum((self.shape[0] // ranks, *self.shape[1:]), self.device)
        share._load = load
        if self._carries is not None:
            share._carry()
        size, step = share.shape.numel(), max(1, _SCATTER_BLOCK // ranks)
        window = collective._all_max(self._bins.window).view(ranks, size)
        # Moving a window up drops bits that this sum still needs, so blocks move in a copy.
        scratch = _empty_bins(ranks * min(size, step), self.device)
        for first in range(0, size, step):
            block = slice(first, first + step)
            target = window[:, block].contiguous().view(-1)
            copy = scratch.select(slice(len(target)))
            for whole, part in zip(self._parts(), share._parts(), strict=True):
                for copied, source in zip(copy, whole, strict=True):
                    copied.view(ranks, -1).copy_(source.view(ranks, size)[:, block])
                self._kernels.move_up(copy, target)
                part.window[block] = copy.window.view(ranks, -1)[collective.rank]
                for count, out in zip(copy[1:], part.select(block)[1:], strict=True):
                    collective.reduce_scatter(count, out=out)
        return share

    def _checked(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"expected a tensor, not {type(x).__name__}")
        if x.is_complex() or x.layout != torch.strided:
            raise TypeError(f"expected a dense real tensor, not {x.dtype} in {x.layout}")
        if x.device != self.device:
            raise ValueError(f"the tensor is on {x.device} but the sum is on {self.device}")
        return x

    def _starts(self, shape: torch.Size, start: int | None, rows: Tensor | None) -> Tensor:
        """The flat position at which each contiguous run of a term of this shape begins."""
        whole = start is None and rows is None
        if len(shape) != len(self.shape) or (
            shape != self.shape if whole else not shape or shape[1:] != self.shape[1:]
        ):
            raise ValueError(
                f"a term of shape {tuple(shape)} does not fit {'' if whole else 'the rows of '}"
                f"a sum of shape {tuple(self.shape)}"
            )
        width = math.prod(shape[1:])
        if rows is None:
            start = operator.index(start or 0)
            if not whole and not 0 <= start <= self.shape[0] - shape[0]:
                raise IndexError(
                    f"{shape[0]} rows from row {start} do not fit in {self.shape[0]} rows"
                )
            return torch.full((1,), start * width, dtype=torch.int64, device=self.device)
        if start is not None:
            raise ValueError("give start or rows, not both")
        if not isinstance(rows, Tensor) or rows.dtype not in (torch.int32, torch.int64):
            raise TypeError("rows must be an int32 or int64 tensor")
        if rows.shape != shape[:1]:
            raise ValueError(f"rows has shape {tuple(rows.shape)} for a term of {shape[0]} rows")
        distinct = np.unique(rows.cpu().numpy())
        if len(distinct) != shape[0]:
            raise ValueError("rows must be distinct: add a repeated row in a call of its own")
        if shape[0] and (distinct[0] < 0 or distinct[-1] >= self.shape[0]):
            raise IndexError(
                f"rows {distinct[0]} to {distinct[-1]} are not all within {self.shape[0]} rows"
            )
        return rows.to(self.device, torch.int64) * width

    def _parts(self) -> list[Bins]:
        return [self._bins] if self._carries is None else [self._bins, self._carries]

    @contextlib.contextmanager
    def _room_for(self, terms: int) -> Iterator[None]:
        with self._idle:
            while self._load + terms > CAPACITY:
                if self._adders:
                    self._idle.wait()
                else:
                    self._limit_load(CAPACITY // 2)
            self._load += terms
            self._adders += 1
        try:
            yield
        finally:
            with self._idle:
                self._adders -= 1
                self._idle.notify_all()

    def _limit_load(self, limit: int) -> None:
        if self._load <= limit:
            return
        # The load assumes the worst of every term, so look at the counts before paying for carries.
        self._kernels.move_up(self._bins, self._bins.window.clone())
        self._load = _largest(self._bins) // LARGEST_DIGIT + 1
        if self._load > limit:
            self._carry()

    def _carry(self) -> Bins:
        if self._carries is None:
            with torch.inference_mode(False):
                self._carries = _empty_bins(self.shape.numel(), self.device)
        window = self._bins.window.clone()
        for bins in self._parts():
            self._kernels.move_up(bins, window)
        for count, carry in zip(self._bins[1:], self._carries[1:], strict=True):
            for block in _bins.blocks(len(count)):
                carry[block].add_(count[block] >> _CARRY_BITS)
            count &= (1 << _CARRY_BITS) - 1
        self._load = 1
        return self._carries

    def _prepare_to_merge(self, collective: DeterministicCollective) -> int:
        """Make the ranks' counts safe to add up, and return the load of their total."""
        self._limit_load(CAPACITY // collective.world_size)
        carried = -1 if self._carries is None else _largest(self._carry())
        status = torch.tensor([self._load, carried], device=self.device)
        load, carried = collective._all_max(status, f"ExactSum{list(self.shape)}").tolist()
        if carried * collective.world_size >= 1 << 62:
            raise OverflowError("the sum would hold more than 2**47 terms, which is its limit")
        if carried >= 0:
            self._carry()
        return load * collective.world_size
