"""The two kernels in plain torch, by the `rules`. They also serve devices that have no others."""

import torch
from torch import Tensor

from .._common.arguments import ALL_IDS, KeptIds
from .._log_probs.reference import read_logits
from .._log_probs.softmax import LOWEST
from .rules import GOLDEN, MIX_32, MIX_64, SamplingRows

_LOW_32 = (1 << 32) - 1


def truncate(logits: Tensor, rows: SamplingRows) -> tuple[Tensor, KeptIds]:
    """Each whole row's lowest kept logit, or -inf if it keeps all, and its kept ids."""
    x = read_logits(logits, 0, rows.cap, rows.limits)
    falling = x.sort(dim=1, descending=True).values
    by_count = (rows.top_k > 0) & (rows.top_k < rows.limits)
    last = (rows.top_k.where(by_count, rows.limits) - 1).clamp(max=x.shape[1] - 1)
    floors = falling.gather(1, last[:, None]).clamp(min=LOWEST)

    weights = ((falling - falling[:, :1]) * rows.scale[:, None]).exp().where(falling >= floors, 0)
    totals = (weights * 2.0**40).long().cumsum(1)  # integers add up the same way in any order
    short = (totals < rows.top_p[:, None] * totals[:, -1:]).sum(1).clamp(max=last)
    floors = falling.gather(1, short[:, None])[:, 0].where(rows.top_p < 1, floors[:, 0])

    restricted = (by_count | (rows.top_p < 1)) & x.amax(1).isfinite() & (rows.greedy == 0)
    kept = (x >= floors[:, None]) & restricted[:, None]
    listed = torch.cat([~restricted[:, None], kept], dim=1)
    offsets = torch.nn.functional.pad(listed.sum(1).cumsum(0), (1, 0))
    return floors.where(restricted, -torch.inf), KeptIds(listed.nonzero()[:, 1] + ALL_IDS, offsets)


def choose(logits: Tensor, rows: SamplingRows, floors: Tensor | None) -> Tensor:
    """`[parts, 2, tokens]`: the best score and its id, in ascending parts of the columns."""
    x = read_logits(logits, rows.first_id, rows.cap, rows.limits)
    precise = rows.temperature.dtype
    golden = _signed(GOLDEN)
    key = _mix_64(_mix_64(rows.seeds + golden) + rows.positions * golden)[:, None]
    ids = torch.arange(x.shape[1], device=x.device) + rows.first_id
    n = _mix_32(_mix_32(ids + key) ^ (key >> 32)) >> 1
    v = ((n.to(precise) + 0.5) / 2**31).clamp(max=1 - torch.finfo(precise).eps)
    noise = -(-(-v).log1p()).log() * (1 - rows.greedy[:, None])
    scores = x.to(precise) * rows.scale[:, None] + noise
    kept = x >= (LOWEST if floors is None else floors[:, None])
    best, column = scores.where(kept, -torch.inf).max(1)
    return torch.stack([best, (column + rows.first_id).to(precise)])[None]


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)


def _mix_32(x: Tensor) -> Tensor:
    x = x & _LOW_32
    for shift, factor in MIX_32:
        x = (x ^ x >> shift) * factor & _LOW_32
    return x ^ x >> 16


def _mix_64(x: Tensor) -> Tensor:
    for shift, factor in (*MIX_64, (31, 1)):
        x = (x ^ (x >> shift & (1 << 64 - shift) - 1)) * _signed(factor)
    return x
