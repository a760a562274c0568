"""Log-probabilities, entropy and losses from a `transformers` model, without its logits."""

from typing import Any

import torch
from torch import Tensor, nn

from .._common.arguments import KeptIds
from .._common.checks import ID_DTYPES, check_tensor
from .._head.api import linear_log_probs
from .._head.loss import HeadLoss, LossFunction, linear_loss
from .._log_probs.api import LogProbs
from .head_swap import run_with_head


def model_log_probs(
    model: nn.Module,
    input_ids: Tensor,
    *,
    mask: Tensor | None = None,
    rows: Tensor | None = None,
    targets: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    keep_mask: Tensor | KeptIds | None = None,
    vocab_size: int | Tensor | None = None,
    entropy: bool = False,
    logit_scale: float | None = None,
    soft_cap: float | None = None,
    **model_arguments: Any,
) -> LogProbs:
    """Each token's log-probability given those before it, and the entropy that it was drawn at.

        scores = model_log_probs(model, input_ids, attention_mask=attention_mask, mask=is_answer)

    The results have the shape of `input_ids`. They are 0 for a sequence's first token and wherever
    `mask` is false. Options that have an entry per token list the scored tokens only, in order.

    Args:
        model: A causal language model, as it is or under DDP or FSDP2.
        input_ids: `[batch, length]`.
        mask: `[batch, length]`, true or 1 for the tokens to score; by default `attention_mask`,
            or all. The rest cost nothing in the head.
        rows: For packed samples and trees, in the place of `mask`: positions in the flattened
            batch, which may repeat. Result `i` scores `targets[i]` as the token after `rows[i]`.
        logit_scale: With `soft_cap`, read from the model's config by default. A model that treats
            its logits otherwise is refused.
        model_arguments: Passed to the model.
    """
    scored = _ScoredTokens(input_ids, mask, rows, targets, model_arguments.get("attention_mask"))
    options: dict[str, Any] = {"targets": scored.targets, "temperature": temperature}
    options |= {"keep_mask": keep_mask, "vocab_size": vocab_size, "entropy": entropy}

    def score(hidden: Tensor, layer: dict[str, Any]) -> Tensor:
        scores = linear_log_probs(scored.pick(hidden), **layer, **options)
        return torch.stack([x for x in scores if x is not None])

    model_arguments["input_ids"] = input_ids
    results = scored.spread(run_with_head(model, score, logit_scale, soft_cap, model_arguments))
    return LogProbs(results[0], results[1] if entropy else None)


def model_loss(
    model: nn.Module,
    input_ids: Tensor,
    loss_fn: LossFunction,
    *,
    mask: Tensor | None = None,
    rows: Tensor | None = None,
    targets: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    keep_mask: Tensor | KeptIds | None = None,
    vocab_size: int | Tensor | None = None,
    entropy: bool = False,
    logit_scale: float | None = None,
    soft_cap: float | None = None,
    **model_arguments: Any,
) -> HeadLoss:
    """The sum of a token-wise loss of `model_log_probs`, in three matrix products instead of four.

    `loss_fn` is that of `linear_loss`. Its slices count the scored tokens only, in order.
    """
    scored = _ScoredTokens(input_ids, mask, rows, targets, model_arguments.get("attention_mask"))
    options: dict[str, Any] = {"targets": scored.targets, "temperature": temperature}
    options |= {"keep_mask": keep_mask, "vocab_size": vocab_size, "entropy": entropy}
    per_token: list[Tensor] = []

    def score(hidden: Tensor, layer: dict[str, Any]) -> Tensor:
        loss, *rest = linear_loss(scored.pick(hidden), loss_fn=loss_fn, **layer, **options)
        per_token[:] = [scored.spread(x) for x in rest if x is not None]
        return loss

    model_arguments["input_ids"] = input_ids
    loss = run_with_head(model, score, logit_scale, soft_cap, model_arguments)
    return HeadLoss(loss, per_token[0], per_token[1], per_token[2] if entropy else None)


class _ScoredTokens:
    """Which hidden states are scored, against which ids, and where their results go."""

    def __init__(
        self, input_ids: Tensor, mask: Any, rows: Any, targets: Any, attention_mask: Any
    ) -> None:
        check_tensor("input_ids", input_ids, ("batch", "length"), ID_DTYPES)
        self.shape = input_ids.shape
        self.in_place = rows is None and targets is None
        if not self.in_place:
            if mask is not None:
                raise ValueError("give either mask, or rows and targets")
            check_tensor("rows", rows, ("tokens",), ID_DTYPES, input_ids.device)
            if ((rows < 0) | (rows >= input_ids.numel())).any():
                raise ValueError(f"rows must be positions among the {input_ids.numel()} tokens")
            self.rows = rows
            self.targets = targets
            return
        if mask is None:
            padded = isinstance(attention_mask, Tensor) and attention_mask.shape == self.shape
            mask = attention_mask if padded else torch.ones_like(input_ids)
            # After padding on the left, the first token has nothing before it either.
            mask = mask.bool() & mask.bool().roll(1, 1)
        check_tensor("mask", mask, tuple(self.shape), device=input_ids.device)
        mask = mask != 0
        mask[:, :1] = False
        self.rows = mask.flatten().nonzero()[:, 0] - 1
        self.targets = input_ids.flatten()[self.rows + 1]

    def pick(self, hidden: Tensor) -> Tensor:
        check_tensor("the output layer's input", hidden, (*self.shape, "width"))
        return hidden.flatten(0, 1).index_select(0, self.rows)

    def spread(self, results: Tensor) -> Tensor:
        """From `[..., scored tokens]` to `[..., batch, length]`, unless `rows` were given."""
        if not self.in_place:
            return results
        spread = results.new_zeros(*results.shape[:-1], self.shape.numel())
        return spread.index_copy(-1, self.rows + 1, results).unflatten(-1, self.shape)
