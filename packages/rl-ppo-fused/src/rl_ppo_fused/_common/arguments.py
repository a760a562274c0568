"""A call's options and per-token arguments, and the checks that read no tensor's values."""

import numbers
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .checks import ID_DTYPES, LOGIT_DTYPES, check_count, check_positive, check_tensor
from .group import Group, rank_in, size_of
from .order import FixedOrder

ALL_IDS = -1


class _KeptFields(NamedTuple):
    ids: Tensor
    offsets: Tensor


class KeptIds(_KeptFields, tuple):
    """The sparse form of `keep_mask`: token `i` keeps `ids[offsets[i]:offsets[i + 1]]`.

    Ids are those of the whole vocabulary, the same on every rank, in any order. Repeats count once.
    A token that lists `KeptIds.ALL`, which is -1, keeps every id and gets the bits of no mask.
    """

    __slots__ = ()
    ALL: ClassVar[int] = ALL_IDS


class RowArguments(NamedTuple):
    """The per-token arguments, once their types and shapes are checked but not yet their values."""

    targets: Tensor
    temperature: Tensor  # divided by the scale of the logits
    limits: Tensor | None  # each token's vocab_size
    mask: Tensor | None
    kept_ids: Tensor | None
    kept_offsets: Tensor | None


def precise_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def check_vocabulary(local_vocab: int, vocab_size: int | Tensor | None, group: Group) -> int:
    """The most ids that any token can have."""
    columns = local_vocab * size_of(group)
    if columns == 0:
        raise ValueError("the vocabulary is empty")
    if vocab_size is None or is_per_token(vocab_size):
        return columns
    check_count("vocab_size", vocab_size)
    if vocab_size > columns:
        advice = f"pad each shard to at least {-(-vocab_size // size_of(group))}"
        if size_of(group) == 1:
            advice = "if the vocabulary is sharded, pass its group"
        raise ValueError(
            f"vocab_size is {vocab_size}, but {size_of(group)} rank(s) of {local_vocab} columns "
            f"hold only {columns}; {advice}"
        )
    return int(vocab_size)


def is_per_token(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def check_cap(soft_cap: float | None, logit_scale: float) -> float:
    """The cap that the kernels apply to unscaled logits. The scale goes into the temperature."""
    check_positive("logit_scale", logit_scale)
    if soft_cap is None:
        return 0.0
    check_positive("soft_cap", soft_cap)
    if not 1e-30 < soft_cap / logit_scale < 1e30:
        raise ValueError(f"soft_cap / logit_scale is {soft_cap / logit_scale}, beyond 1e±30")
    return soft_cap / logit_scale


def check_row_arguments(
    targets: Tensor,
    temperature: float | Tensor,
    keep_mask: Tensor | KeptIds | None,
    vocab_size: int | Tensor | None,
    logit_scale: float,
    shape: tuple[int, int],
    device: torch.device,
) -> RowArguments:
    """`shape` is that of this rank's logits."""
    tokens = shape[0]
    check_tensor("targets", targets, (tokens,), ID_DTYPES, device)
    if isinstance(temperature, Tensor):
        if temperature.requires_grad and torch.is_grad_enabled():
            raise ValueError("temperature gets no gradient; detach it")
        if temperature.ndim == 0:
            temperature = temperature.to(device).expand(tokens)
        dtypes = (torch.float64, *LOGIT_DTYPES, *ID_DTYPES)
        check_tensor("temperature", temperature, (tokens,), dtypes, device)
        temperature = temperature.detach().to(precise_dtype(device))
    elif isinstance(temperature, float | int | numbers.Real):
        check_positive("temperature", temperature)
        temperature = torch.ones(tokens, dtype=precise_dtype(device), device=device) * temperature
    else:
        raise TypeError(f"temperature must be a number or a tensor, not {temperature!r}")
    if logit_scale != 1:
        # The kernels then need only one factor for each token.
        temperature = temperature * (1 / logit_scale)

    limits = None
    if isinstance(vocab_size, Tensor) and is_per_token(vocab_size):
        check_tensor("vocab_size", vocab_size, (tokens,), ID_DTYPES, device)
        limits = vocab_size

    if isinstance(keep_mask, KeptIds):
        check_tensor("keep_mask.ids", keep_mask.ids, ("kept",), ID_DTYPES, device)
        check_tensor("keep_mask.offsets", keep_mask.offsets, (tokens + 1,), ID_DTYPES, device)
        return RowArguments(targets, temperature, limits, None, keep_mask.ids, keep_mask.offsets)
    if keep_mask is not None:
        check_tensor("keep_mask", keep_mask, shape, (torch.bool,), device)
    return RowArguments(targets, temperature, limits, keep_mask, None, None)


@dataclass(frozen=True)
class Settings:
    """The options of one call that hold for all its tokens."""

    group: Group
    local_vocab: int  # ids on each rank; the last shards of a DTensor may have fewer rows
    vocab_size: int  # no token has an id from here on
    entropy: bool = False
    cap: float = 0.0  # the soft cap of the logits before their scale, or 0 for none
    validate: bool = True
    sequence_parallel: bool = False
    tile_tokens: int | None = None
    order: FixedOrder | None = None

    @property
    def first_id(self) -> int:
        return rank_in(self.group) * self.local_vocab

    @property
    def real_columns(self) -> int:
        """How many of this rank's columns are not padding."""
        return min(self.local_vocab, max(0, self.vocab_size - self.first_id))
