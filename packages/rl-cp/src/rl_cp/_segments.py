"""Sums over consecutive runs of rows, and their transpose."""

from functools import cached_property

import torch
from torch import Tensor

from . import _exact
from ._collective import AllReduce
from ._memory import empty
from ._ranges import boundaries, ranges, round_up, run_index

_BLOCK = 32
_FEW_ROWS = 2**14


class Segments:
    """Consecutive runs of rows with the given lengths.

    A scatter costs several times more per row than a dense sum. So rows are handled in dense
    blocks, and only the *loose* ones, in a block that two runs share or in the tail, are scattered.
    Where rows are few, or most are loose, it is quicker to scatter them all.
    """

    def __init__(self, lengths: Tensor, device: torch.device | str) -> None:
        edges = boundaries(lengths)
        self._lengths = lengths.to(device)
        self._rows = int(edges[-1])
        self._count = len(lengths)
        self._blocks = self._rows // _BLOCK
        # The runs that each block's first row is in, and the blocks that have an edge inside.
        owners = torch.repeat_interleave((round_up(edges, _BLOCK) // _BLOCK).diff())
        shared = (edges[edges % _BLOCK != 0] // _BLOCK).unique_consecutive()
        starts = shared * _BLOCK
        loose = ranges(starts, (self._rows - starts).clamp(max=_BLOCK))
        loose_owners = torch.repeat_interleave(torch.searchsorted(loose, edges).diff())
        self._owners = owners[: self._blocks].to(device)
        # A shared block's dense sum goes to a row that is thrown away.
        spare_row = self._count
        self._block_targets = owners.index_fill(0, shared, spare_row)[: self._blocks].to(device)
        self._loose_rows = loose.to(device)
        self._loose_owners = loose_owners.to(device)
        self._scatters_all = self._rows < _FEW_ROWS or 2 * len(loose) > self._rows

    @cached_property
    def index(self) -> Tensor:
        """The run that each row is in."""
        if self._lengths.is_cpu:
            return run_index(self._lengths)
        # Without `output_size`, the host would wait for the GPU to learn it.
        return torch.repeat_interleave(self._lengths, output_size=self._rows)

    def sum(self, values: Tensor, all_reduce: AllReduce, exact: bool) -> Tensor:
        """Each run's sum over the whole group, in float64."""
        if not exact:
            return all_reduce.sum(self.local_sum(values))
        rows = self.index
        width = values.shape[1:].numel()
        if width != 1:  # each trailing element is a sum of its own
            rows = rows[:, None] * width + torch.arange(width, device=values.device)
        cells = _exact.accumulate(values.flatten(), rows.flatten(), self._count * width)
        return _exact.to_float64(all_reduce.sum(cells)).view(self._count, *values.shape[1:])

    def local_sum(self, values: Tensor) -> Tensor:
        """Each run's sum on this rank, in float64."""
        sums = values.new_zeros((self._count + 1, *values.shape[1:]), dtype=torch.float64)
        if self._scatters_all:
            return sums[:-1].index_add_(0, self.index, values.double())
        sums.index_add_(0, self._block_targets, self._in_blocks(values).sum(1).double())
        sums.index_add_(0, self._loose_owners, values.index_select(0, self._loose_rows).double())
        return sums[:-1]

    def spread(self, values: Tensor) -> Tensor:
        """Each run's value, repeated for each of its rows."""
        if self._scatters_all:
            return values.index_select(0, self.index)
        rows = empty(values, (self._rows, *values.shape[1:]))
        self._in_blocks(rows).copy_(values.index_select(0, self._owners)[:, None])
        return rows.index_copy_(0, self._loose_rows, values.index_select(0, self._loose_owners))

    def _in_blocks(self, rows: Tensor) -> Tensor:
        return rows[: self._blocks * _BLOCK].unflatten(0, (self._blocks, _BLOCK))
