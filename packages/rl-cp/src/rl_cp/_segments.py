"""Sums over consecutive runs of rows, and their transpose."""

import torch
from torch import Tensor

from . import _exact
from ._collective import Exchange


class Segments:
    """Consecutive runs of rows with the given lengths."""

    def __init__(self, lengths: Tensor, device: torch.device) -> None:
        self.count = len(lengths)
        self.index = torch.repeat_interleave(lengths).to(device)

    def sum(self, values: Tensor, exchange: Exchange, exact: bool) -> Tensor:
        """Each run's sum over the whole group, in float64."""
        shape = (self.count, *values.shape[1:])
        if not exact:
            sums = values.new_zeros(shape, dtype=torch.float64)
            return exchange.sum(sums.index_add_(0, self.index, values.double()))
        form = _exact.DOUBLE if values.dtype == torch.float64 else _exact.SINGLE
        width = values.shape[1:].numel()
        rows = self.index[:, None] * width + torch.arange(width, device=values.device)
        cells = _exact.accumulate(values.flatten(), rows.flatten(), self.count * width, form)
        return _exact.to_float64(exchange.sum(cells), form).view(shape)

    def spread(self, values: Tensor) -> Tensor:
        """Each run's value, repeated for each of its rows."""
        return values.index_select(0, self.index)
