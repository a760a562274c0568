"""Every average as one weight per token, so that what follows is a plain sum."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ._batch import Batch
from ._inputs import integers, is_placeholder
from ._memory import empty, tiles

Average = Literal["token", "sample", "rollout", "prompt", "constant"]
Ids = Sequence[Hashable] | Tensor


def token_weights(
    batch: Batch,
    average: Average,
    *,
    rollout_ids: Ids | None = None,
    prompt_ids: Ids | None = None,
    length: float | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """One weight per response token of a step's *whole* batch, concatenated; 0 where masked.

    Call it before the batch is cut over DP ranks or micro-batches. The average is then the sum of
    `weight * value` over all tokens, wherever they end up. Split the weights by response length to
    let them travel with their samples, and hand a micro-batch's to `Shard.take_trained`.

    | `average` | the mean over |
    | --- | --- |
    | `"token"` | all trained tokens |
    | `"sample"` | each sample's trained tokens, then samples |
    | `"rollout"` | each rollout's trained tokens, then rollouts |
    | `"prompt"` | each prompt's trained tokens, then prompts (needs `prompt_ids`) |
    | `"constant"` | rollouts, of each one's sum divided by `length` (Dr. GRPO) |

    Ids are one hashable value per sample. A sample whose id is `None`, or every sample if there
    are no `rollout_ids`, stands alone. A wholly masked sample, rollout or prompt counts, as 0.
    """
    if average not in get_args(Average):
        raise ValueError(f"average must be one of {get_args(Average)}, not {average!r}")
    if average == "prompt" and prompt_ids is None:
        raise ValueError("average='prompt' needs prompt_ids")
    if not dtype.is_floating_point:
        raise TypeError(f"weights need a floating-point dtype, not {dtype}")
    # Every average is a mean over units, of a mean within each. `units` maps samples to them.
    if average == "token":
        units = torch.zeros_like(batch.trained_counts)
    elif average == "prompt":
        units = _renumbered("prompt_ids", prompt_ids, len(batch))
    else:
        units = _renumbered("rollout_ids", None if average == "sample" else rollout_ids, len(batch))
    counts = units.new_zeros(len(units.unique())).index_add_(0, units, batch.trained_counts)
    divisors = counts.clamp(min=1).double()
    if average == "constant":
        if length is None or not 0 < length < math.inf:
            raise ValueError(f"average='constant' needs a positive length, not {length!r}")
        divisors.fill_(length)
    per_sample = (1 / (divisors * len(counts))).to(dtype)[units]
    return per_sample.repeat_interleave(batch.response_lengths) * batch.loss_mask


def _renumbered(name: str, ids: Ids | None, samples: int) -> Tensor:
    """Renumber ids as 0, 1, 2, ..."""
    if ids is None:
        return torch.arange(samples, device="cpu")
    if len(ids) != samples:
        raise ValueError(f"{name} has {len(ids)} entries for {samples} samples")
    numbers: dict[Hashable, int] = {}
    units = []
    for sample, key in enumerate(ids.tolist() if isinstance(ids, Tensor) else ids):
        if isinstance(key, Tensor):  # tensors hash by identity
            key = key.item()
        if key != key:
            raise ValueError(f"sample {sample}: its entry in {name} is NaN")
        units.append(numbers.setdefault(object() if key is None else key, len(numbers)))
    return integers(name, units)


def weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    """This rank's share of an average: the sum of `weights * values`, in float32 or wider.

    A value whose weight is 0 adds nothing and gets gradient 0, even if it is NaN. With no values
    the result is a 0 that still has a backward pass, even if `values` is part of no graph.
    """
    if is_placeholder(values) and not weights.numel():
        values = values.to(weights.device).view(weights.shape)
    if values.shape != weights.shape:
        raise ValueError(
            f"values has shape {list(values.shape)}, but weights has {list(weights.shape)}"
        )
    dtype = torch.promote_types(torch.promote_types(values.dtype, weights.dtype), torch.float32)
    values, weights = values.to(dtype), weights.to(values.device, dtype)
    if weights.requires_grad:
        return (values.masked_fill((weights == 0) & ~values.isfinite(), 0) * weights).sum()
    if not values.numel() and not values.requires_grad:
        return torch.empty_like(values, requires_grad=torch.is_grad_enabled()).sum()
    return _MaskedDot.apply(values.flatten(), weights.flatten())


class _MaskedDot(torch.autograd.Function):
    """A dot product in which 0 × NaN is 0."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(weights)
        bits = torch.int64 if values.dtype == torch.float64 else torch.int32
        sums = []
        for value, weight in tiles(values, weights):
            # All ones where the weight is not 0. Unlike `torch.where`, this is vectorised on CPUs.
            keep = weight.abs().view(bits).clamp_(max=1).neg_()
            sums.append(keep.bitwise_and_(value.view(bits)).view(value.dtype).mul_(weight).sum())
        return torch.stack(sums).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (weights,) = ctx.saved_tensors
        # `out=` cannot be differentiated, so a second derivative goes without it.
        out = None if torch.is_grad_enabled() else empty(weights, weights.shape)
        return torch.mul(weights, grad, out=out), None
