"""What the kernels need to know about each token, besides its logits."""

import numbers
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ._checks import ID_DTYPES, LOGIT_DTYPES, check_count, check_positive, check_tensor
from ._group import Group, size_of


class KeptIds(NamedTuple):
    """The sparse form of `keep_mask`: token `i` keeps `ids[offsets[i]:offsets[i + 1]]`.

    Ids are those of the whole vocabulary, the same on every rank, in any order. Repeats count once.
    """

    ids: Tensor
    offsets: Tensor


class RowArguments(NamedTuple):
    """The caller's per-token arguments, checked for everything but the values in them."""

    targets: Tensor
    temperature: Tensor
    mask: Tensor | None
    kept_ids: Tensor | None
    kept_offsets: Tensor | None


def precise_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def check_vocabulary(local_vocab: int, vocab_size: int | None, group: Group) -> int:
    """The true size of the vocabulary."""
    columns = local_vocab * size_of(group)
    if columns == 0:
        raise ValueError("the vocabulary is empty")
    if vocab_size is None:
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


def check_row_arguments(
    targets: Tensor,
    temperature: float | Tensor,
    keep_mask: Tensor | KeptIds | None,
    tokens: int,
    local_vocab: int,
    device: torch.device,
) -> RowArguments:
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

    if isinstance(keep_mask, KeptIds):
        check_tensor("keep_mask.ids", keep_mask.ids, ("kept",), ID_DTYPES, device)
        check_tensor("keep_mask.offsets", keep_mask.offsets, (tokens + 1,), ID_DTYPES, device)
        return RowArguments(targets, temperature, None, keep_mask.ids, keep_mask.offsets)
    if keep_mask is not None:
        check_tensor("keep_mask", keep_mask, (tokens, local_vocab), (torch.bool,), device)
    return RowArguments(targets, temperature, keep_mask, None, None)


@dataclass(frozen=True)
class Rows:
    """Per-token inputs, for logits whose column 0 is the id `first_id`."""

    first_id: int
    targets: Tensor  # [tokens], int64
    temperature: Tensor  # [tokens], precise
    scale: Tensor  # [tokens], float32: 1 / temperature
    mask: Tensor | None  # [tokens, columns], with adjacent columns
    kept_ids: Tensor | None  # int64; for each token ascending, distinct and with its target
    kept_offsets: Tensor | None  # [tokens + 1], int64

    @classmethod
    def of(cls, arguments: RowArguments, first_id: int, vocab_size: int) -> "Rows":
        targets, temperature, mask, ids, offsets = arguments
        targets = targets.long().contiguous()
        if ids is not None and offsets is not None:
            # One sort of token * vocab_size + id orders each token's ids and drops repeats.
            bases = torch.arange(len(targets) + 1, device=ids.device) * vocab_size
            keys = bases[:-1].repeat_interleave(offsets.diff(), output_size=len(ids)) + ids
            keys = torch.cat([keys, bases[:-1] + targets]).unique()
            ids, offsets = keys % vocab_size, torch.searchsorted(keys, bases)
        scale = temperature.reciprocal().float().contiguous()
        mask = None if mask is None else with_adjacent_columns(mask)
        return cls(first_id, targets, temperature, scale, mask, ids, offsets)

    @property
    def restricted(self) -> bool:
        """Whether log-probabilities are normalised over kept columns only."""
        return self.mask is not None or self.kept_ids is not None

    def tokens(self, span: slice) -> "Rows":
        offsets = self.kept_offsets
        return replace(
            self,
            targets=self.targets[span],
            temperature=self.temperature[span],
            scale=self.scale[span],
            mask=None if self.mask is None else self.mask[span],
            kept_offsets=None if offsets is None else offsets[span.start : span.stop + 1],
        )

    def columns(self, span: slice) -> "Rows":
        mask = None if self.mask is None else self.mask[:, span]
        return replace(self, first_id=self.first_id + span.start, mask=mask)


def with_adjacent_columns(matrix: Tensor) -> Tensor:
    """The kernels take any distance between rows, so a column slice needs no copy."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
