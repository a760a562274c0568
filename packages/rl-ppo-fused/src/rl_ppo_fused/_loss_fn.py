"""Calls the caller's token-wise loss on one tile, and differentiates it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._checks import LOGIT_DTYPES, check_tensor

LossFunction = Callable[[slice, Tensor, Any], Tensor]


def check_losses(losses: Tensor, like: Tensor) -> None:
    dtypes = (torch.float64, *LOGIT_DTYPES)
    check_tensor("the result of loss_fn", losses, tuple(like.shape), dtypes, like.device)


def evaluate(
    loss_fn: LossFunction, tile: slice, inputs: list[Tensor], differentiate: bool, scale: float
) -> tuple[Tensor, list[Tensor | None]]:
    """A tile's losses, and their scaled gradients by its log-probabilities and its entropy."""
    with torch.set_grad_enabled(differentiate), _own_saved_tensors():
        inputs = [x.requires_grad_(differentiate) for x in inputs]
        losses = loss_fn(tile, inputs[0], inputs[1] if len(inputs) > 1 else None)
    check_losses(losses, inputs[0])
    slopes: list[Tensor | None] = [None, None]
    if differentiate and losses.requires_grad:
        _check_depends_only_on(losses, inputs)
        upstream = torch.full_like(losses, scale)
        slopes[: len(inputs)] = torch.autograd.grad(losses, inputs, upstream, allow_unused=True)
    return losses.detach(), slopes


def _own_saved_tensors() -> torch.autograd.graph.saved_tensors_hooks:
    """Hides the small graph of `loss_fn` from activation checkpointing and offloading."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _check_depends_only_on(losses: Tensor, inputs: list[Tensor]) -> None:
    pending = [torch.autograd.graph.get_gradient_edge(losses).node]
    seen = set(pending)
    while pending:
        node = pending.pop()
        leaf = getattr(node, "variable", None)
        if leaf is not None and not any(leaf is x for x in inputs):
            raise ValueError(
                "loss_fn uses a tensor that requires a gradient and would not get one; "
                "detach it, or use linear_log_probs"
            )
        parents = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= parents
        pending += parents
