"""A sum whose bits depend on its terms and on nothing else."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .._bins.formats import COMPACT, WIDE
from .._collectives.api import DeterministicCollective, Group, collective_of
from .._matmul import api, grouped
from .counts import Counts


class ExactSum:
    """An element-wise sum that gives the same bits in any order and over any number of ranks.

    An element's value depends only on the multiset of non-zero terms added to that element. Before
    the final rounding it is within `n * 2**-47 * m` of the true sum of `n` terms whose largest
    magnitude is `m`. Infinity, NaN and overflow show in `value()`, in their own element.

    Threads may add to disjoint rows at once. No other call may overlap another.

    Args:
        compact: Take 9 bytes an element, not 17, as suits a weight's gradient. Terms are rounded
            to float32, and the error is within `n * 2**-20 * m`.
        buffer: A contiguous float32 tensor of this shape, which a compact sum uses for 4 of its
            9 bytes. `value(out=buffer)` puts the result there, and empties the sum.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        device: torch.device | str | None = None,
        *,
        compact: bool = False,
        buffer: Tensor | None = None,
    ):
        self.shape = torch.Size([shape] if isinstance(shape, int) else shape)
        if any(size < 0 for size in self.shape):
            raise ValueError(f"shape {tuple(self.shape)} has a negative size")
        self.device = torch.empty(0, device=device).device
        self._is_compact = bool(compact)
        self._buffer = buffer
        high = None
        if buffer is not None:
            kind = self._checked(buffer).dtype, buffer.shape, buffer.is_contiguous()
            if not compact or kind != (torch.float32, self.shape, True):
                raise ValueError(
                    "buffer needs compact=True, and must be a contiguous float32 tensor of shape "
                    f"{tuple(self.shape)}"
                )
            high = buffer.detach().view(-1).view(torch.int32)
        self._counts = Counts(self.shape.numel(), self.device, COMPACT if compact else WIDE, high)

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
        narrow = self._is_compact or (terms.is_floating_point() and terms.dtype != torch.float64)
        terms = (terms.float() if narrow else terms.double()).contiguous()
        terms = terms.view(terms.shape[0], starts.shape[0], -1)
        counts = self._counts
        # After a carry, only half of a count's range is sure to be free.
        most = counts.format.capacity // 2
        for part in terms.split(most) if terms.shape[0] > most else [terms]:
            with counts.room_for(part.shape[0]):
                counts.kernels.add(counts.bins, part, starts)
        return self

    def add_products(self, a: Tensor, b: Tensor, bounds: Sequence[int]) -> Self:
        """Add `matmul(a[:, i:j], b[i:j])` as a term, for each two neighbours i, j in `bounds`.

        For a weight's gradient, `a` is `grad.T`, `b` is the input and `bounds` cuts the tokens into
        chunks. A compact sum takes them all in one kernel, and no term goes through memory.
        """
        rows, inner, columns = api.check_operands(a, b)
        if (rows, columns) != self.shape:
            raise ValueError(f"a product of shape {rows, columns} does not fit {tuple(self.shape)}")
        a = self._checked(a).detach()
        b = b.detach()
        edges = [operator.index(i) for i in bounds]
        if edges != sorted(edges) or (edges and not 0 <= edges[0] <= edges[-1] <= inner):
            raise ValueError(f"bounds must never fall, and must lie from 0 to K = {inner}")
        edges = sorted(set(edges)) if rows and columns else []
        counts = self._counts
        if not self._is_compact:
            for first, end in itertools.pairwise(edges):
                self.add(api.matmul(a[:, first:end], b[first:end]))
            return self
        most = counts.format.capacity // 2
        for first in range(0, len(edges) - 1, most):
            some = tuple(edges[first : first + most + 1])
            with counts.room_for(len(some) - 1):
                api.kernels(self.device).add_products(counts.bins, a, b, some)
        return self

    def add_grouped_products(self, a: Tensor, b: Tensor, bounds: Tensor) -> Self:
        """`add_products` for each matrix of a compact sum `[groups, M, N]`, in one kernel.

        `bounds` is a tensor on the sum's device, and runs from 0 to K. It cuts the tokens into
        equally many chunks for each group, one group after the other. A chunk may be empty.
        """
        if not self._is_compact:
            raise ValueError("add_grouped_products needs a sum with compact=True")
        bounds = grouped.check_terms(self.shape, self.device, a, b, bounds)
        counts = self._counts
        groups = self.shape[0]
        most = counts.format.capacity // 2
        if (chunks := (len(bounds) - 1) // groups) > most:
            raise ValueError(f"a group has {chunks:,} chunks, and one call takes {most:,}")
        with counts.room_for(chunks):
            grouped.add_terms(counts.bins, a, b, bounds, groups)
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
        self._counts.value(result.view(-1))
        if not out.is_contiguous():
            out.detach().copy_(result)
        if self._buffer is not None and out.data_ptr() == self._buffer.data_ptr():
            # The result has just overwritten the high counts.
            self.zero_()
        return out

    def zero_(self) -> Self:
        """Forget every term."""
        self._counts.clear()
        return self

    def all_reduce(self, group: Group = None, *, most_terms: int | None = None) -> Self:
        """Give every member of `group` the terms of all. Reduce over each group once.

        `most_terms`, the same on every rank, promises that none has added more terms than that.
        The ranks then need not ask each other, so on CUDA the host does not wait for the device.
        """
        self._counts.merge(*self._meet(group, "", most_terms))
        return self

    def reduce_scatter_(
        self,
        sizes: Sequence[int],
        group: Group = None,
        *,
        most_terms: int | None = None,
        repeated: bool = False,
    ) -> Self:
        """As `all_reduce`, but rank r keeps only the next `sizes[r]` elements, in flat order.

        Its other elements become empty. So every term is still on exactly one rank, and more may
        be added and reduced. With `repeated`, `most_terms` need not count the terms that earlier
        calls of this over the same group have brought in, only all that a rank has itself added.
        """
        sizes = [operator.index(size) for size in sizes]
        collective, load = self._meet(group, f" in shares of {sizes}", most_terms, repeated)
        if len(sizes) != collective.world_size or min(sizes) < 0 or sum(sizes) != self._counts.size:
            raise ValueError(
                f"sizes {sizes} do not share {self._counts.size} elements among "
                f"{collective.world_size} ranks"
            )
        self._counts.merge(collective, load, sizes)
        return self

    def reduce_scatter(self, group: Group = None) -> "ExactSum":
        """This rank's equal share, along dimension 0, of what `all_reduce` would give.

        The result is a new sum. This one keeps its own terms.
        """
        collective, load = self._meet(group, "", None)
        ranks = collective.world_size
        if not self.shape or self.shape[0] % ranks:
            raise ValueError(
                f"shape {tuple(self.shape)} does not split along dimension 0 over {ranks} ranks"
            )
        shape = (self.shape[0] // ranks, *self.shape[1:])
        share = ExactSum(shape, self.device, compact=self._is_compact)
        self._counts.scatter(collective, load, share._counts)
        return share

    def _meet(
        self, group: Group, how: str, most_terms: int | None, repeated: bool = False
    ) -> tuple[DeterministicCollective, int]:
        collective = collective_of(group, self.device)
        # It goes into the call's note, so that ranks with unlike sums raise.
        label = f"{'compact ' * self._is_compact}ExactSum{list(self.shape)}{how}"
        return collective, self._counts.prepare_to_merge(collective, label, most_terms, repeated)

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
        return (rows.long() * width).to(self.device, non_blocking=rows.is_cpu)
