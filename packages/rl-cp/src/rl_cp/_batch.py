"""The lengths and loss masks of whole samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._inputs import Integers, Ragged, concatenated, integers
from ._memory import tiles
from ._ranges import boundaries, true_indices

MAX_TOKENS = 2**31 - 1  # cu_seqlens is int32


@dataclass(frozen=True, init=False, eq=False)
class Batch:
    """Describes whole samples, before sharding: a step's batch, or a micro-batch. It may be empty.

    Sample `i` has `total_lengths[i]` tokens, and the last `response_lengths[i]` are its response.
    `loss_masks` has a 0 or 1 for each response token: a list with one mask (or `None`, for all
    ones) per sample, or one concatenated tensor. A response token with a 1 is *trained*.

    The attributes are CPU tensors. `loss_mask` is boolean and concatenated over samples;
    `trained_counts` has each sample's number of trained tokens.
    """

    total_lengths: Tensor
    response_lengths: Tensor
    loss_mask: Tensor
    trained_counts: Tensor

    def __init__(
        self, total_lengths: Integers, response_lengths: Integers, loss_masks: Ragged | None = None
    ) -> None:
        totals, responses = checked_lengths(total_lengths, response_lengths)
        edges = boundaries(responses)
        if loss_masks is None:
            mask = totals.new_ones(int(edges[-1]), dtype=torch.bool)
            counts = responses
        else:
            mask = _as_boolean(joined_masks(loss_masks, responses).cpu(), edges)
            # Counting the masked tokens is quicker, since they are usually the fewer.
            counts = responses - torch.searchsorted(true_indices(~mask), edges).diff()
        object.__setattr__(self, "total_lengths", totals)
        object.__setattr__(self, "response_lengths", responses)
        object.__setattr__(self, "loss_mask", mask)
        object.__setattr__(self, "trained_counts", counts)

    def __len__(self) -> int:
        return len(self.total_lengths)


def checked_lengths(total_lengths: Integers, response_lengths: Integers) -> tuple[Tensor, Tensor]:
    """Return both as tensors, or raise an error that names the first bad sample."""
    totals = integers("total_lengths", total_lengths)
    responses = integers("response_lengths", response_lengths)
    if len(totals) != len(responses):
        raise ValueError(
            f"sample {min(len(totals), len(responses))}: there are {len(totals)} total lengths "
            f"but {len(responses)} response lengths"
        )
    for wrong, reason in (
        ((responses < 0) | (totals < 0), "a length is negative"),
        (responses >= totals, "the response leaves no prompt token to predict it from"),
        (totals > MAX_TOKENS, f"a sample has at most {MAX_TOKENS} tokens"),
    ):
        if wrong.any():
            sample = int(wrong.nonzero()[0])
            raise ValueError(
                f"sample {sample}: {reason} (total length {int(totals[sample])}, "
                f"response length {int(responses[sample])})"
            )
    return totals, responses


def joined_masks(loss_masks: Ragged, response_lengths: Tensor) -> Tensor:
    """Concatenate the samples' masks, on the device that they are on."""
    if isinstance(loss_masks, Tensor) and loss_masks.dim() == 2:
        loss_masks = loss_masks.unbind()
    if not isinstance(loss_masks, Tensor):
        if len(loss_masks) != len(response_lengths):
            raise ValueError(
                f"sample {min(len(loss_masks), len(response_lengths))}: there are "
                f"{len(loss_masks)} loss masks for {len(response_lengths)} samples"
            )
        if (joined := _joined_lists(loss_masks, response_lengths)) is not None:
            return joined
        device = next((mask.device for mask in loss_masks if isinstance(mask, Tensor)), None)
        loss_masks = [
            torch.ones(length, dtype=torch.bool, device=device) if mask is None else mask
            for mask, length in zip(loss_masks, response_lengths.tolist(), strict=True)
        ]
    mask = concatenated("the loss mask", loss_masks, response_lengths, "response tokens")
    if mask.dim() != 1:
        raise ValueError(f"a loss mask has one number per token, not {list(mask.shape[1:])}")
    return mask


def _joined_lists(masks: Sequence[Any], lengths: Tensor) -> Tensor | None:
    """The short way for lists of small integers, which `bytes` reads ten times as fast as torch."""
    if set(map(type, masks)) != {list} or list(map(len, masks)) != lengths.tolist():
        return None
    try:
        return torch.frombuffer(bytearray().join(map(bytes, masks)), dtype=torch.uint8)
    except (TypeError, ValueError):  # other numbers, or none at all
        return None


def _as_boolean(mask: Tensor, edges: Tensor) -> Tensor:
    boolean = mask.to(torch.bool, copy=True)
    if not all(torch.equal(ours.to(mask.dtype), given) for ours, given in tiles(boolean, mask)):
        token = int((boolean != mask).nonzero()[0])
        sample = int((edges <= token).sum()) - 1
        raise ValueError(f"sample {sample}: a loss mask holds 0 or 1, not {mask[token].item()}")
    return boolean
