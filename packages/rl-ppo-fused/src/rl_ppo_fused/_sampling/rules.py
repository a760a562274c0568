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

import numpy as np
import torch
from torch import Tensor

from .._common.arguments import Settings, is_per_token, precise_dtype
from .._common.checks import ID_DTYPES, LOGIT_DTYPES, check_tensor

# Each pair is one step, `x = (x ^ x >> shift) * factor`; a last `x ^= x >> 16` or `>> 31` follows.
MIX_32 = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))  # MurmurHash3's finaliser
MIX_64 = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's
GOLDEN = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class SamplingRows:
    """One contiguous entry a row, for logits whose column 0 is the id `first_id`."""

    first_id: int
    cap: float
    truncated: bool  # false if no row has top-p or top-k
    seeds: Tensor  # int64
    positions: Tensor  # int64
    greedy: Tensor  # int64, 0 or 1; a greedy row ignores top_p and top_k
    temperature: Tensor  # precise; that of the log-probability, and NaN for a bad option
    scale: Tensor  # float32: 1 / temperature
    top_p: Tensor  # precise; 1 is off
    top_k: Tensor  # int64; 0 is off
    limits: Tensor  # int64


@dataclass(frozen=True)
class SamplingArguments:
    """The arguments of a draw, as they were given."""

    seeds: Tensor
    positions: Tensor
    temperature: float | Tensor
    top_p: float | Tensor
    top_k: int | Tensor
    vocab_size: int | Tensor | None
    logit_scale: float

    def check(self, tokens: int, settings: Settings, device: torch.device) -> SamplingRows:
        """Raises for a bad value on the host. One on another device makes its row NaN."""
        for name, counter in (("seeds", self.seeds), ("positions", self.positions)):
            check_tensor(name, counter, (tokens,), ID_DTYPES)
        most = settings.vocab_size
        limits: Any = self.vocab_size if is_per_token(self.vocab_size) else most
        options = {
            "temperature": _per_row("temperature", self.temperature, tokens, float, device),
            "top_p": _per_row("top_p", self.top_p, tokens, float, device),
            "top_k": _per_row("top_k", self.top_k, tokens, int, device),
            "vocab_size": _per_row("vocab_size", limits, tokens, int, device),
        }
        heat, top_p, top_k, limits = options.values()
        greedy = heat == 0
        rules = [
            (greedy | ((heat > 1e-30) & (heat < 1e30)), "0, or between 1e-30 and 1e30"),
            ((top_p > 0) & (top_p <= 1), "above 0 and at most 1"),
            (top_k >= 0, "at least 0"),
            ((limits > 0) & (limits <= most), f"between 1 and {most}"),
        ]
        unread = []
        for (name, values), (sound, rule) in zip(options.items(), rules, strict=True):
            if isinstance(values, Tensor):
                unread.append(sound)
            elif not sound.all():
                row = sound.argmin()
                raise ValueError(f"{name} must be {rule}, but row {row} has {values[row]}")
        truncated = isinstance(top_p, Tensor) or isinstance(top_k, Tensor)
        if not truncated:
            cuts = (top_p < 1) | (top_k > 0)
            truncated = bool((cuts if isinstance(greedy, Tensor) else cuts & ~greedy).any())

        def send(values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
            values = torch.as_tensor(values, dtype=dtype).contiguous()
            # A copy from the host need not wait for the device; one to the host must.
            return values.to(device, non_blocking=values.is_cpu)

        precise = precise_dtype(device)
        heat = send((heat + greedy) * (1 / self.logit_scale), precise)
        for sound in unread:
            heat = heat.where(sound, math.nan)
        return SamplingRows(
            *(settings.first_id, settings.cap, truncated),
            *(send(self.seeds), send(self.positions), send(greedy * 1)),
            *(heat, heat.reciprocal().float(), send(top_p, precise), send(top_k)),
            send(limits.clip(1, most)),
        )


def _per_row(name: str, value: Any, tokens: int, kind: type, device: torch.device) -> Any:
    """A tensor if `value` is on a GPU, else a NumPy array, whose small operations are quicker."""
    if isinstance(value, Tensor):
        value = value.detach() if value.ndim else value.detach().expand(tokens)
        dtypes = ID_DTYPES if kind is int else (torch.float64, *LOGIT_DTYPES, *ID_DTYPES)
        check_tensor(name, value, (tokens,), dtypes, None if value.is_cpu else device)
        value = value.long() if kind is int else value.to(precise_dtype(value.device))
        return value.numpy() if value.is_cpu else value
    if kind is int and isinstance(value, numbers.Integral):
        return np.full(tokens, min(max(int(value), -(1 << 62)), 1 << 62), np.int64)
    if kind is float and isinstance(value, numbers.Real):
        return np.full(tokens, float(value))
    wanted = "an integer" if kind is int else "a number"
    raise TypeError(f"{name} must be {wanted} or a tensor, not {value!r}")
