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
from ._head import FixedOrder, Head, HeadGrads, HeadSettings
from ._linear import check_head
from ._operators import outside_graph
from ._rows import KeptIds, RowArguments, check_values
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
            pass pays it too and corrects the result; with `order` it raises an error instead.
    """
    arguments, settings = check_head(
        hidden, weight, targets, group, temperature, keep_mask, vocab_size, entropy,
        sequence_parallel, tile_tokens, order,
    )  # fmt: skip
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, not {type(loss_fn).__name__}")
    if grad_scale is not None and not math.isfinite(grad_scale):
        raise ValueError(f"grad_scale must be finite, not {grad_scale}")
    return outside_graph(_run)(hidden, weight, arguments, settings, loss_fn, grad_scale)


def _run(
    hidden: Tensor,
    weight: Tensor,
    arguments: RowArguments,
    settings: HeadSettings,
    loss_fn: LossFunction,
    grad_scale: float | None,
) -> HeadLoss:
    check_values(arguments, settings.vocab_size)
    differentiate = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    early_scale = _early_scale(weight, settings.order, grad_scale) if differentiate else None
    loss, losses, values, entropies = _LinearLoss.apply(
        hidden, weight, arguments, settings, loss_fn, differentiate, early_scale
    )
    return HeadLoss(loss, losses, values, entropies if settings.entropy else None)


def _early_scale(
    weight: Tensor, order: FixedOrder | None, grad_scale: float | None
) -> float | None:
    """The upstream gradient for the forward pass to assume, or `None` if it must wait."""
    # A forward pass inside a backward pass is a recomputation, whose gradients may be thrown away.
    if torch._C._current_graph_task_id() != -1:
        return None
    if grad_scale is not None:
        return float(grad_scale)
    has_main_grad = weight.requires_grad and getattr(weight, "main_grad", None) is not None
    # A float16 gradient underflows unless the loss scale is applied before it is rounded.
    return None if has_main_grad or order is not None or weight.dtype == torch.float16 else 1.0


def _evaluate(
    loss_fn: LossFunction, tile: slice, inputs: list[Tensor], differentiate: bool
) -> tuple[Tensor, list[Tensor | None]]:
    """A tile's losses, and their gradients by `inputs`: log-probabilities and maybe entropy."""
    with torch.set_grad_enabled(differentiate), _own_saved_tensors():
        inputs = [x.requires_grad_(differentiate) for x in inputs]
        losses = loss_fn(tile, inputs[0], inputs[1] if len(inputs) > 1 else None)
    dtypes = (torch.float64, *LOGIT_DTYPES)
    check_tensor("the result of loss_fn", losses, tuple(inputs[0].shape), dtypes, inputs[0].device)
    slopes: list[Tensor | None] = [None, None]
    if differentiate and losses.requires_grad:
        _check_depends_only_on(losses, inputs)
        ones = torch.ones_like(losses)
        slopes[: len(inputs)] = torch.autograd.grad(losses, inputs, ones, allow_unused=True)
    return losses.detach(), slopes


def _own_saved_tensors() -> torch.autograd.graph.saved_tensors_hooks:
    """Hides the small graph of `loss_fn` from activation checkpointing and offloading."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _check_depends_only_on(losses: Tensor, inputs: list[Tensor]) -> None:
    pending, seen = [torch.autograd.graph.get_gradient_edge(losses).node], set()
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


@dataclass
class _EarlyGrads:
    """What the forward pass worked out, for an upstream gradient of `scale`."""

    grads: HeadGrads
    scale: float


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        arguments: RowArguments,
        settings: HeadSettings,
        loss_fn: LossFunction,
        differentiate: bool,
        early_scale: float | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        head = Head(hidden, weight, arguments, settings)
        tokens = len(arguments.targets)
        losses, values, entropies = (
            weight.new_empty(tokens, dtype=torch.float32) for _ in range(3)
        )
        normalizers, slopes = losses.new_empty(NORMALIZERS, tokens), losses.new_zeros(2, tokens)
        ctx.settings, ctx.parameter, ctx.uses_entropy, ctx.early = settings, weight, False, None
        if early_scale is not None:
            ctx.early = _EarlyGrads(_new_grads(ctx, head), early_scale)

        for tile in head.tiles:
            tile_values, tile_entropy, normalizers[:, tile] = head.score(tile)
            values[tile], entropies[tile] = tile_values, tile_entropy
            inputs = [tile_values, tile_entropy] if settings.entropy else [tile_values]
            losses[tile], tile_slopes = _evaluate(loss_fn, tile, inputs, differentiate)
            for row, slope in zip(slopes, tile_slopes, strict=True):
                if slope is not None:
                    row[tile] = slope
            ctx.uses_entropy |= tile_slopes[1] is not None
            if ctx.early is not None:
                scaled = slopes[:, tile] * ctx.early.scale
                head.backpropagate(
                    tile,
                    normalizers[:, tile],
                    scaled[0],
                    scaled[1] if ctx.uses_entropy else None,
                    ctx.early.grads,
                    recompute=False,
                )

        ctx.save_for_backward(hidden, weight, normalizers, slopes, *arguments)
        ctx.mark_non_differentiable(losses, values, entropies)
        return losses.sum(), losses, values, entropies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> Any:
        hidden, weight, normalizers, slopes, *arguments = ctx.saved_tensors

        def recompute(scale: Tensor, grads_for: Callable[[Head], HeadGrads]) -> HeadGrads:
            head = Head(hidden, weight, RowArguments(*arguments), ctx.settings)
            grads, scaled = grads_for(head), slopes * scale
            head.backpropagate_all(
                normalizers, scaled[0], scaled[1] if ctx.uses_entropy else None, grads
            )
            return grads

        # Autograd takes over the early buffers, so a second backward pass starts afresh.
        early, ctx.early = ctx.early, None
        if early is None:
            grads = recompute(upstream, lambda head: _new_grads(ctx, head))
        elif math.isclose(arrived := float(upstream), early.scale, rel_tol=1e-6):
            grads = early.grads
        elif ctx.settings.order is not None:
            raise RuntimeError(
                f"grad_scale promised a gradient of {early.scale}, but {arrived} arrived; "
                "correcting for that would change the fixed order"
            )
        elif early.scale == 0:
            grads = recompute(upstream, lambda head: _new_grads(ctx, head))
        else:
            grads = early.grads
            for buffer in (grads.hidden, grads.weight):
                if buffer is not None:
                    buffer.mul_(arrived / early.scale)
            if grads.main_grad is not None:
                recompute(
                    upstream - early.scale,
                    lambda head: HeadGrads(
                        head, grads.main_grad, for_hidden=False, for_weight=True
                    ),
                )
        return *grads.for_autograd(), None, None, None, None, None


def _new_grads(ctx: Any, head: Head) -> HeadGrads:
    return HeadGrads(head, getattr(ctx.parameter, "main_grad", None), *ctx.needs_input_grad[:2])
