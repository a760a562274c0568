"""The head as it is defined, with every logit stored at once. The tiled forms are held to it."""

from typing import Any

from torch import Tensor

from .._log_probs.api import LogProbs, log_probs


def linear_log_probs(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, bias: Tensor | None = None, **options: Any
) -> LogProbs:
    """On one rank. `options` are those of `log_probs`."""
    logits = hidden.float() @ weight.float().T
    return log_probs(logits if bias is None else logits + bias, targets, **options)
