"""The head fused with a token-wise loss: three matrix products instead of four."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._common.arguments import KeptIds, RowArguments, Settings
from .._common.checks import LOGIT_DTYPES, check_tensor
from .._common.group import Group
from .._common.operators import flatten_call, outside_graph
from .._common.order import FixedOrder
from .._common.validation import RaiseOnAllRanks, ValueCheck
from .._log_probs.softmax import NORMALIZERS
from .api import fits_in_graph, operator, recompute_grads
from .arguments import HeadOptions, check_head
from .grads import HeadGrads
from .tiles import HeadInputs, TiledHead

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
    vocab_size: int | Tensor | None = None,
    entropy: bool = False,
    sequence_parallel: bool = False,
    tile_tokens: int | None = None,
    order: FixedOrder | None = None,
    grad_scale: float | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    validate: bool = True,
) -> HeadLoss:
    """The sum of a token-wise loss of `linear_log_probs`, whose other arguments it shares.

    Each tile's gradient is worked out in the forward pass, while its logits are still there.
    Under `torch.compile(fullgraph=True)` there is one call of `loss_fn`, and a fourth product.

    Args:
        loss_fn: `loss_fn(rows, log_probs, entropy)` returns the weighted loss of each token in the
            slice `rows`. It is called once per tile, in order. `entropy` is `None` unless asked
            for. Whatever else it uses must be detached.
        grad_scale: A promise that `loss` will be backpropagated, with this upstream gradient.
            It lets the forward pass add to `weight.main_grad` or call `order.add_weight_product`,
            which cannot be scaled afterwards. Without it, those two and float16 wait for the
            backward pass and pay the fourth product. If another gradient arrives, the backward
            pass corrects the result, with two more products if it went to `main_grad`. With
            `order`, or without `validate`, it raises an error instead.
    """
    options = HeadOptions(
        group, vocab_size, order, soft_cap, logit_scale, validate, entropy, sequence_parallel,
        tile_tokens,
    )  # fmt: skip
    inputs, arguments, settings = check_head(
        HeadInputs(hidden, weight, bias), targets, temperature, keep_mask, options
    )
    with RaiseOnAllRanks(settings.group, *inputs, validate=validate):
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be callable, not {type(loss_fn).__name__}")
        if grad_scale is not None and not 0 < abs(grad_scale) < math.inf:
            raise ValueError(f"grad_scale must be finite and not 0, not {grad_scale}")
    if fits_in_graph(inputs.weight, settings):
        from .fullgraph import graph_must_be_whole

        if graph_must_be_whole():
            return _run_in_graph(inputs, arguments, settings, loss_fn)
    return outside_graph(_run)(inputs, arguments, settings, loss_fn, grad_scale)


def _run_in_graph(
    inputs: HeadInputs, arguments: RowArguments, settings: Settings, loss_fn: LossFunction
) -> HeadLoss:
    """An operator cannot call `loss_fn` between its tiles, so this pays the fourth product."""
    values, entropies, _ = operator(*inputs, *flatten_call(arguments, settings))
    losses = loss_fn(slice(0, len(values)), values, entropies if settings.entropy else None)
    _check_losses(losses, values)
    entropy = entropies.detach() if settings.entropy else None
    return HeadLoss(losses.float().sum(), losses.detach().float(), values.detach(), entropy)


@dataclass(frozen=True)
class _LossPass:
    loss_fn: LossFunction
    differentiate: bool
    early: bool  # whether the forward pass works out the gradients
    promise: float | None  # the upstream gradient that the caller has named

    @property
    def scale(self) -> float:
        """The upstream gradient that the forward pass assumes."""
        return 1.0 if self.promise is None else float(self.promise)


def _run(
    inputs: HeadInputs,
    arguments: RowArguments,
    settings: Settings,
    loss_fn: LossFunction,
    grad_scale: float | None,
) -> HeadLoss:
    weight = inputs.weight
    differentiate = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in inputs
    )
    # A forward pass inside a backward pass is a recomputation, whose gradients may be thrown away.
    recomputing = torch._C._current_graph_task_id() != -1
    can_scale_later = (
        settings.order is None
        and not (weight.requires_grad and getattr(weight, "main_grad", None) is not None)
        and weight.dtype != torch.float16  # would underflow before the loss scale arrives
    )
    early = differentiate and not recomputing and (grad_scale is not None or can_scale_later)
    plan = _LossPass(loss_fn, differentiate, early, grad_scale)
    loss, losses, values, entropies = _LinearLoss.apply(*inputs, arguments, settings, plan)
    return HeadLoss(loss, losses, values, entropies if settings.entropy else None)


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        arguments: RowArguments,
        settings: Settings,
        plan: _LossPass,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        ValueCheck.on(arguments, settings).share()
        weight_grad = plan.early and ctx.needs_input_grad[1]
        tokens = len(arguments.targets)
        head = TiledHead(HeadInputs(hidden, weight, bias), arguments, settings, weight_grad)
        losses = weight.new_empty(tokens, dtype=torch.float32)
        values = torch.empty_like(losses)
        entropies = torch.empty_like(losses)
        normalizers = losses.new_empty(NORMALIZERS, tokens)
        slopes = losses.new_zeros(2, tokens)
        ctx.settings = settings
        ctx.parameter = weight
        ctx.uses_entropy = False
        ctx.scale = plan.scale
        ctx.promised = plan.promise is not None
        wanted = ctx.needs_input_grad[:3]
        main_grad = getattr(weight, "main_grad", None)
        ctx.early = head.new_grads(wanted, main_grad) if plan.early else None

        for tile in head.tiles:
            tile_values, tile_entropy, normalizers[:, tile] = head.score(tile)
            values[tile] = tile_values
            entropies[tile] = tile_entropy
            inputs = [tile_values, tile_entropy] if settings.entropy else [tile_values]
            losses[tile], (by_value, by_entropy) = _evaluate(
                plan.loss_fn, tile, inputs, plan.differentiate, plan.scale
            )
            if by_value is not None:
                slopes[0, tile] = by_value
            if by_entropy is not None:
                slopes[1, tile] = by_entropy
                ctx.uses_entropy = True
            if ctx.early is not None:
                upstream = normalizers[:, tile], slopes[0, tile], by_entropy
                head.backpropagate(tile, *upstream, ctx.early, recompute=False)

        ctx.save_for_backward(hidden, weight, bias, normalizers, slopes, *arguments)
        ctx.mark_non_differentiable(losses, values, entropies)
        return losses.sum(), losses, values, entropies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> Any:
        hidden, weight, bias, normalizers, slopes, *arguments = ctx.saved_tensors
        factor = upstream / upstream.new_full((), ctx.scale)
        settings = ctx.settings

        def recompute(wanted: tuple[bool, ...], factor: Tensor) -> HeadGrads:
            by_value, by_entropy = slopes * factor
            scaled = normalizers, by_value, by_entropy if ctx.uses_entropy else None
            call = (hidden, weight, bias), RowArguments(*arguments), settings
            return recompute_grads(*call, scaled, wanted, getattr(ctx.parameter, "main_grad", None))

        # Autograd takes over the early buffers, so a second backward pass starts afresh.
        grads = ctx.early
        ctx.early = None
        if grads is None:
            grads = recompute(ctx.needs_input_grad[:3], factor)
        elif ctx.promised and not settings.validate:
            message = f"grad_scale promised a gradient of {ctx.scale}, but another arrived"
            torch._assert_async((factor - 1).abs() <= 1e-6, message)
        elif not settings.validate or not math.isclose(float(factor), 1, rel_tol=1e-6):
            if settings.order is not None:
                raise RuntimeError(
                    f"grad_scale promised a gradient of {ctx.scale}, but {float(upstream)} "
                    "arrived; correcting for that would change the fixed order"
                )
            for buffer in (grads.hidden, grads.weight, grads.bias):
                if buffer is not None:
                    buffer.mul_(factor)
            if grads.main_grad is not None:
                # `main_grad` holds other gradients too, so it cannot be scaled: add the difference.
                recompute((False, True, False), factor - 1)
        return *grads.for_autograd(), None, None, None


def _check_losses(losses: Tensor, like: Tensor) -> None:
    dtypes = (torch.float64, *LOGIT_DTYPES)
    check_tensor("the result of loss_fn", losses, tuple(like.shape), dtypes, like.device)


def _evaluate(
    loss_fn: LossFunction, tile: slice, inputs: list[Tensor], differentiate: bool, scale: float
) -> tuple[Tensor, list[Tensor | None]]:
    """A tile's losses, and their scaled gradients by its log-probabilities and its entropy."""
    with torch.set_grad_enabled(differentiate), _own_saved_tensors():
        inputs = [x.requires_grad_(differentiate) for x in inputs]
        losses = loss_fn(tile, inputs[0], inputs[1] if len(inputs) > 1 else None)
    _check_losses(losses, inputs[0])
    slopes: list[Tensor | None] = [None, None]
    if differentiate and losses.requires_grad:
        _check_depends_only_on(losses, inputs)
        # Handed `scale` as an upstream gradient, torch would spend 0.5 s on importing sympy.
        with torch.enable_grad(), _own_saved_tensors():
            total = (losses * scale).sum()
        slopes[: len(inputs)] = torch.autograd.grad(total, inputs, allow_unused=True)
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
