"""What the kernels need to know about each token, besides its logits."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .arguments import ALL_IDS, RowArguments, Settings


@dataclass(frozen=True)
class Rows:
    """Per-token inputs, for logits whose column 0 is the id `first_id`."""

    first_id: int
    cap: float  # 0 for none
    targets: Tensor  # [tokens], int64
    temperature: Tensor  # [tokens], precise
    scale: Tensor  # [tokens], float32: 1 / temperature
    limits: Tensor  # [tokens], int64: ids from here on are padding
    mask: Tensor | None = None  # [tokens, columns], with adjacent columns
    # int64. A token's ids are ascending, distinct and hold its target, or they are ALL_IDS alone.
    kept_ids: Tensor | None = None
    kept_offsets: Tensor | None = None  # [tokens + 1], int64

    @classmethod
    def of(cls, arguments: RowArguments, settings: Settings) -> "Rows":
        targets, temperature, limits, mask, ids, offsets = arguments
        targets = targets.long().contiguous()
        if limits is None:
            limits = torch.full_like(targets, settings.vocab_size)
        else:
            limits = limits.long().clamp(0, settings.vocab_size).contiguous()
        if not settings.validate:
            # Raising would make the host wait for the GPU, so a bad row comes out as NaN.
            sound = (targets >= 0) & (targets < limits) & (temperature > 0)
            temperature = temperature.where(sound, torch.nan)
        if ids is not None and offsets is not None:
            ids, offsets = _tidy(ids, offsets, targets, settings.vocab_size)
        scale = temperature.reciprocal().float().contiguous()
        mask = None if mask is None else with_adjacent_columns(mask)
        first_id = settings.first_id
        cap = settings.cap
        return cls(first_id, cap, targets, temperature, scale, limits, mask, ids, offsets)

    @property
    def restricted(self) -> bool:
        """Whether any log-probability may be normalised over kept columns only."""
        return self.mask is not None or self.kept_ids is not None

    def where_restricted(self, restricted: Tensor, otherwise: Tensor) -> Tensor:
        """For each token, the first value if it keeps only some columns, else the second."""
        if self.kept_ids is not None and self.kept_offsets is not None:
            return restricted.where(self.kept_ids[self.kept_offsets[:-1]] != ALL_IDS, otherwise)
        return otherwise if self.mask is None else restricted

    def tokens(self, span: slice) -> "Rows":
        offsets = self.kept_offsets
        return replace(
            self,
            targets=self.targets[span],
            temperature=self.temperature[span],
            scale=self.scale[span],
            limits=self.limits[span],
            mask=None if self.mask is None else self.mask[span],
            kept_offsets=None if offsets is None else offsets[span.start : span.stop + 1],
        )

    def columns(self, span: slice) -> "Rows":
        mask = None if self.mask is None else self.mask[:, span]
        return replace(self, first_id=self.first_id + span.start, mask=mask)


def with_adjacent_columns(matrix: Tensor) -> Tensor:
    """The kernels take any distance between rows, so a column slice needs no copy."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _tidy(ids: Tensor, offsets: Tensor, targets: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Kept ids as `Rows` holds them. No size depends on a value, so no device is waited for."""
    # One sort of `(token << bits) + id + 1` orders each token's ids, with ALL_IDS first.
    bits = vocab_size.bit_length()
    bases = torch.arange(len(offsets), device=ids.device) << bits
    # Each id's base is a running sum, which steps up wherever a token's ids end.
    ends = offsets[1:].long().clamp(0, len(ids))
    steps = bases.new_zeros(len(ids) + 1).index_add_(0, ends, torch.full_like(ends, 1 << bits))
    listed = steps[:-1].cumsum(0).add_(ids.clamp(ALL_IDS, vocab_size - 1))
    keys = _sorted(torch.cat([listed, bases[:-1] + targets.clamp(0, vocab_size - 1)]).add_(1))

    starts = torch.searchsorted(keys, bases)
    some_only = torch.nn.functional.pad(keys[starts[:-1]] != bases[:-1], (0, 1))
    values = (keys & ((1 << bits) - 1)).sub_(1)
    wanted = some_only.index_select(0, keys >> bits) | (values == ALL_IDS)
    wanted[1:] &= keys[1:] != keys[:-1]
    counts = torch.nn.functional.pad(wanted.cumsum(0), (1, 0))
    tidy = keys.new_zeros(len(keys) + 1)  # the last entry takes what is not wanted
    tidy.scatter_(0, counts[:-1].where(wanted, len(keys)), values)
    return tidy, counts[starts]


def _sorted(keys: Tensor) -> Tensor:
    # NumPy sorts with vector instructions, about ten times as fast as torch does on a CPU.
    return torch.from_numpy(np.sort(keys.numpy())) if keys.is_cpu else keys.sort().values
