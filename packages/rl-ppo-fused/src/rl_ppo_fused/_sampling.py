"""The rules by which every set of kernels draws a token.

A row's *key* is `mix64(mix64(seed + GOLDEN) + position * GOLDEN)`, and the random number of an id
is the upper 31 bits, `n`, of `mix32(mix32(id + key) ^ (key >> 32))`. With `v = (n + 1/2) / 2^31`,
the id's *score* is `logit / temperature - log(-log(1 - v))`, and the kept id with the best score
is drawn, the lowest on a tie. This is the Gumbel-max rule: no sum is involved, so the ids can be
searched in any order, on any ranks.

A row keeps the ids whose logit is at least its *floor*: the highest one that leaves `top_k` ids,
then raised as far as leaves `top_p` of their probability. So equal logits stay or go together.
A row with a NaN or +inf, or with no finite logit, keeps all: its log-probability is then NaN.
"""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._arguments import is_per_token, precise_dtype
from ._checks import ID_DTYPES, LOGIT_DTYPES, check_tensor
from ._settings import Settings

# Each pair is one step, `x = (x ^ x >> shift) * factor`; a last `x ^= x >> 16` or `>> 31` follows.
MIX_32 = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))  # MurmurHash3's finaliser
MIX_64 = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's
GOLDEN = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Sampling:
    """One contiguous entry a row, for logits whose column 0 is the id `first_id`."""

    first_id: int
    cap: float
    truncated: bool  # false if no row has top-p or top-k
    seeds: Tensor  # int64
    positions: Tensor  # int64
    greedy: Tensor  # int64, 0 or 1
    temperature: Tensor  # precise; that of the log-probability, and NaN for a bad option
    scale: Tensor  # float32: 1 / temperature
    top_p: Tensor  # precise; 1 is off
    top_k: Tensor  # int64; 0 is off
    limits: Tensor  # int64


@dataclass(frozen=True)
class Request:
    """The arguments of a draw, as they were given."""

    seeds: Tensor
    positions: Tensor
    temperature: float | Tensor
    top_p: float | Tensor
    top_k: int | Tensor
    vocab_size: int | Tensor | None
    logit_scale: float

    def check(self, tokens: int, settings: Settings, device: torch.device) -> Sampling:
        """Raises for a bad value on the host. One on another device makes its row NaN."""
        precise, most = precise_dtype(device), settings.vocab_size
        limits = self.vocab_size if is_per_token(self.vocab_size) else most
        options = {
            "temperature": _per_row("temperature", self.temperature, tokens, precise, device),
            "top_p": _per_row("top_p", self.top_p, tokens, precise, device),
            "top_k": _per_row("top_k", self.top_k, tokens, torch.int64, device),
            "vocab_size": _per_row("vocab_size", limits, tokens, torch.int64, device),
        }
        heat, top_p, top_k, limits = options.values()
        rules = [
            ((heat == 0) | ((heat > 1e-30) & (heat < 1e30)), "0, or between 1e-30 and 1e30"),
            ((top_p > 0) & (top_p <= 1), "above 0 and at most 1"),
            (top_k >= 0, "at least 0"),
            ((limits > 0) & (limits <= most), f"between 1 and {most}"),
        ]
        unread = []
        for (name, values), (sound, rule) in zip(options.items(), rules, strict=True):
            if not values.is_cpu:
                unread.append(sound)
            elif not sound.all():
                row = int((~sound).nonzero()[0])
                raise ValueError(f"{name} must be {rule}, but row {row} has {values[row].item()}")
        truncated = not (top_p.is_cpu and top_k.is_cpu)
        if not truncated:
            cuts = (top_p < 1) | (top_k > 0)
            truncated = bool((cuts & (heat != 0) if heat.is_cpu else cuts).any())

        for name, counter in (("seeds", self.seeds), ("positions", self.positions)):
            check_tensor(name, counter, (tokens,), ID_DTYPES)
        seeds, positions, heat, top_p, top_k, limits = (
            _sent_to(device, x)
            for x in (self.seeds.long(), self.positions.long(), *options.values())
        )
        greedy = heat == 0
        heat = heat.masked_fill(greedy, 1)
        if self.logit_scale != 1:
            heat = heat / self.logit_scale
        for sound in unread:
            heat = heat.where(sound, math.nan)
        if truncated:
            top_p, top_k = top_p.masked_fill(greedy, 1), top_k.masked_fill(greedy, 0)
        return Sampling(
            *(settings.first_id, settings.cap, truncated, seeds, positions, greedy.long()),
            *(heat, heat.reciprocal().float(), top_p, top_k, limits.clamp(1, most)),
        )


def _per_row(
    name: str, value: Any, tokens: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """On the host, unless `value` is on `device`."""
    whole_numbers = dtype == torch.int64
    if isinstance(value, Tensor):
        value = value.detach() if value.ndim else value.detach().expand(tokens)
        dtypes = ID_DTYPES if whole_numbers else (torch.float64, *LOGIT_DTYPES, *ID_DTYPES)
        check_tensor(name, value, (tokens,), dtypes, None if value.is_cpu else device)
        return value.to(dtype)
    if isinstance(value, numbers.Integral if whole_numbers else numbers.Real):
        number = min(int(value), 1 << 62) if whole_numbers else float(value)  # type: ignore[call-overload]
        return torch.full((tokens,), number, dtype=dtype, device="cpu")
    kind = "an integer" if whole_numbers else "a number"
    raise TypeError(f"{name} must be {kind} or a tensor, not {value!r}")


def _sent_to(device: torch.device, values: Tensor) -> Tensor:
    """A copy from the host need not wait; one to the host must."""
    return values.contiguous().to(device, non_blocking=values.is_cpu)
