"""The head fused with a token-wise loss: three matrix products instead of four."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._checks import LOGIT_DTYPES, check_tensor
from ._group import Group
from ._head import Head
from ._head_grads import HeadGrads
from ._head_settings import HeadSettings
from ._linear import check_head
from ._operators import outside_graph
from ._order import FixedOrder
from ._refusal import SharedRefusal
from ._rows import KeptIds, RowArguments
from ._softmax import NORMALIZERS

LossFunction = Callable[[slice, Tensor, Any], Tensor]


class HeadLoss(NamedTuple):
    """`loss` is the sum of `token_losses`, and the only field with a gradient."""

    loss: Tensor
    token_losses: Tensor
    log_probs: Tensor
    entropy: Tensor | None


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    loss_fn: LossFunction,
    *,
    group: Group = None,
    temperature: float | Tensor = 1.0,
    keep_mask: Tensor | KeptIds | None = None,
    vocab_size: int | None = None,
    entropy: bool = False,
    sequence_parallel: bool = False,
    tile_tokens: int | None = None,
    order: FixedOrder | None = None,
    grad_scale: float | None = None,
) -> HeadLoss:
    """The sum of a token-wise loss of `linear_log_probs`, whose other arguments it shares.

    Each tile's gradient is worked out in the forward pass, while its logits are still there.

    Args:
        loss_fn: `loss_fn(rows, log_probs, entropy)` returns the weighted loss of each token in the
            slice `rows`. It is called once per tile, in order. `entropy` is `None` unless asked
            for. Whatever else it uses must be detached.
        grad_scale: A promise that `loss` will be backpropagated, with this upstream gradient.
            It lets the forward pass add to `weight.main_grad` or call `order.add_weight_grad`,
            which cannot be scaled afterwards. Without it, those two and float16 wait for the
            backward pass and pay the fourth product. If another gradient arrives, the backward
            pass corrects the result, with two more products if it went to `main_grad`. With
            `order` it raises an error instead.
    """
    arguments, settings = check_head(
        hidden, weight, targets, group, temperature, keep_mask, vocab_size, entropy,
        sequence_parallel, tile_tokens, order,
    )  # fmt: skip
    with SharedRefusal(group, hidden, weight):
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be callable, not {type(loss_fn).__name__}")
        if grad_scale is not None and not 0 < abs(grad_scale) < math.inf:
            raise ValueError(f"grad_scale must be finite and not 0, not {grad_scale}")
    return outside_graph(_run)(hidden, weight, arguments, settings, loss_fn, grad_scale)


@dataclass(frozen=True)
class _Plan:
    loss_fn: LossFunction
    differentiate: bool
    early: bool  # whether the forward pass works out the gradients
    scale: float  # the upstream gradient that the forward pass assumes


def _run(
    hidden: Tensor,
    weight: Tensor,
    arguments: RowArguments,
    settings: HeadSettings,
    loss_fn: LossFunction,
    grad_scale: float | None,
) -> HeadLoss:
    differentiate = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    # A forward pass inside a backward pass is a recomputation, whose gradients may be thrown away.
    recomputing = torch._C._current_graph_task_id() != -1
    can_scale_later = (
        settings.order is None
        and not (weight.requires_grad and getattr(weight, "main_grad", None) is not None)
        and weight.dtype != torch.float16  # would underflow before the loss scale arrives
    )
    early = differentiate and not recomputing and (grad_scale is not None or can_scale_later)
    plan = _Plan(loss_fn, differentiate, early, 1.0 if grad_scale is None else float(grad_scale))
    loss, losses, values, entropies = _LinearLoss.apply(hidden, weight, arguments, settings, plan)
    return HeadLoss(loss, losses, values, entropies if settings.entropy else None)


def _evaluate(plan: _Plan, tile: slice, inputs: list[Tensor]) -> tuple[Tensor, list[Tensor | None]]:
    """A tile's losses, and their scaled gradients by its log-probabilities and its entropy."""
    with torch.set_grad_enabled(plan.differentiate), _own_saved_tensors():
        inputs = [x.requires_grad_(plan.differentiate) for x in inputs]
        losses = plan.loss_fn(tile, inputs[0], inputs[1] if len(inputs) > 1 else None)
    dtypes = (torch.float64, *LOGIT_DTYPES)
    check_tensor("the result of loss_fn", losses, tuple(inputs[0].shape), dtypes, inputs[0].device)
    slopes: list[Tensor | None] = [None, None]
    if plan.differentiate and losses.requires_grad:
        _check_depends_only_on(losses, inputs)
        upstream = torch.full_like(losses, plan.scale)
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


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        arguments: RowArguments,
        settings: HeadSettings,
        plan: _Plan,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        head, tokens = Head(hidden, weight, arguments, settings), len(arguments.targets)
        losses = weight.new_empty(tokens, dtype=torch.float32)
        values, entropies = torch.empty_like(losses), torch.empty_like(losses)
        normalizers, slopes = losses.new_empty(NORMALIZERS, tokens), losses.new_zeros(2, tokens)
        ctx.settings, ctx.parameter, ctx.scale, ctx.uses_entropy = (
            settings,
            weight,
            plan.scale,
            False,
        )
        ctx.early = _new_grads(ctx, head) if plan.early else None

        for tile in head.tiles:
            tile_values, tile_entropy, normalizers[:, tile] = head.score(tile)
            values[tile], entropies[tile] = tile_values, tile_entropy
            inputs = [tile_values, tile_entropy] if settings.entropy else [tile_values]
            losses[tile], (by_value, by_entropy) = _evaluate(plan, tile, inputs)
            if by_value is not None:
                slopes[0, tile] = by_value
            if by_entropy is not None:
                slopes[1, tile], ctx.uses_entropy = by_entropy, True
            if ctx.early is not None:
                upstream = normalizers[:, tile], slopes[0, tile], by_entropy
                head.backpropagate(tile, *upstream, ctx.early, recompute=False)

        ctx.save_for_backward(hidden, weight, normalizers, slopes, *arguments)
        ctx.mark_non_differentiable(losses, values, entropies)
        return losses.sum(), losses, values, entropies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> Any:
        hidden, weight, normalizers, slopes, *arguments = ctx.saved_tensors
        factor = upstream / upstream.new_full((), ctx.scale)

        def recompute(head: Head, grads: HeadGrads, factor: Tensor) -> None:
            by_value, by_entropy = slopes * factor
            by_entropy = by_entropy if ctx.uses_entropy else None
            head.backpropagate_all(normalizers, by_value, by_entropy, grads)

        # Autograd takes over the early buffers, so a second backward pass starts afresh.
        grads, ctx.early = ctx.early, None
        if grads is None:
            head = Head(hidden, weight, RowArguments(*arguments), ctx.settings, checked=True)
            grads = _new_grads(ctx, head)
            recompute(head, grads, factor)
        elif not math.isclose(float(factor), 1, rel_tol=1e-6):
            if ctx.settings.order is not None:
                raise RuntimeError(
                    f"grad_scale promised a gradient of {ctx.scale}, but {float(upstream)} "
                    "arrived; correcting for that would change the fixed order"
                )
            for buffer in (grads.hidden, grads.weight):
                if buffer is not None:
                    buffer.mul_(factor)
            if grads.main_grad is not None:
                head = Head(hidden, weight, RowArguments(*arguments), ctx.settings, checked=True)
                rest = head.new_grads(grads.main_grad, for_hidden=False, for_weight=True)
                recompute(head, rest, factor - 1)
        return *grads.for_autograd(), None, None, None


def _new_grads(ctx: Any, head: Head) -> HeadGrads:
    return head.new_grads(getattr(ctx.parameter, "main_grad", None), *ctx.needs_input_grad[:2])
