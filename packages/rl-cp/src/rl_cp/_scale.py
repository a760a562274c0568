"""Undoing the averaging that trainers apply to gradients."""

from typing import TypeVar

import torch
from torch import Tensor

from ._inputs import integer

Report = TypeVar("Report")


def loss_scale(*, dp_cp_size: int, num_microbatches: int = 1) -> int:
    """The factor that turns a trainer's averaging of gradients back into a sum.

    `dp_cp_size` is the number of ranks that DDP averages over: DP × CP. Give `num_microbatches`
    only if the trainer divides each loss by it. For Megatron, use `megatron_loss`.
    """
    return integer("dp_cp_size", dp_cp_size, 1) * integer("num_microbatches", num_microbatches, 1)


def megatron_loss(
    loss: Tensor,
    report: Report,
    *,
    dp_cp_size: int,
    num_microbatches: int,
    calculate_per_token_loss: bool,
) -> tuple[Tensor, Tensor, Report]:
    """What a Megatron `loss_func` returns so that the gradient is that of the plain sum of `loss`
    over all micro-batches and ranks. `report` is passed through to the schedule's results.

    `calculate_per_token_loss` is the model config's. If it is false, the loss is scaled up by what
    the schedule and DDP divide by. If it is true, a token count of 0 is returned and Megatron
    divides by nothing, so the gradient is not even rounded: use that for layout-free bits.
    """
    if loss.numel() != 1:
        raise ValueError(f"loss must be one number, not of shape {list(loss.shape)}")
    scale = loss_scale(dp_cp_size=dp_cp_size, num_microbatches=num_microbatches)
    count = loss.new_full((), 0 if calculate_per_token_loss else 1, dtype=torch.int32)
    # Always a new tensor: the schedule divides it in place, and the caller may be logging `loss`.
    return loss * (1 if calculate_per_token_loss else scale), count, report
