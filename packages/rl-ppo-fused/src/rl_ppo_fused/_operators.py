"""The passes as custom operators, which `torch.compile` keeps in its graph without looking inside.

Eager calls do not come this way: an operator's first call spends seconds importing the compiler.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

from . import _logits
from ._group import Group
from ._head import Head
from ._head_settings import HeadSettings
from ._rows import RowArguments
from ._softmax import NORMALIZERS

F = TypeVar("F", bound=Callable[..., Any])


def outside_graph(function: F) -> F:
    """`function`, made a graph break if it is being compiled."""
    return cast(F, torch.compiler.disable(function)) if torch.compiler.is_compiling() else function


def score_in_graph(
    inputs: Tensor,
    weight: Tensor | None,
    arguments: RowArguments,
    group: Group,
    vocab_size: int,
    entropy: bool,
    sequence_parallel: bool = False,
    tile_tokens: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropy. `inputs` are hidden states, or without `weight` logits."""
    group_name = None if group is None else group.group_name
    values, entropies, _ = _score(
        inputs, weight, *arguments, group_name, vocab_size, entropy, sequence_parallel, tile_tokens
    )
    return values, entropies


def _group_named(name: Any) -> Group:
    return None if name is None else distributed_c10d._resolve_process_group(name)


@torch.library.custom_op("rl_ppo_fused::score", mutates_args=())
def _score(
    inputs: Tensor,
    weight: Tensor | None,
    targets: Tensor,
    temperature: Tensor,
    mask: Tensor | None,
    kept_ids: Tensor | None,
    kept_offsets: Tensor | None,
    group_name: str | None,
    vocab_size: int,
    entropy: bool,
    sequence_parallel: bool,
    tile_tokens: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    arguments = RowArguments(targets, temperature, mask, kept_ids, kept_offsets)
    group = _group_named(group_name)
    if weight is None:
        return _logits.forward_pass(inputs, arguments, group, vocab_size, entropy)
    settings = HeadSettings(group, vocab_size, entropy, sequence_parallel, tile_tokens, None)
    return Head(inputs, weight, arguments, settings).score_all()


@torch.library.custom_op("rl_ppo_fused::score_backward", mutates_args=())
def _score_backward(
    inputs: Tensor,
    weight: Tensor | None,
    wanted: list[bool],
    normalizers: Tensor,
    grad_log_probs: Tensor,
    grad_entropy: Tensor | None,
    targets: Tensor,
    temperature: Tensor,
    mask: Tensor | None,
    kept_ids: Tensor | None,
    kept_offsets: Tensor | None,
    group_name: str | None,
    vocab_size: int,
    entropy: bool,
    sequence_parallel: bool,
    tile_tokens: int | None,
) -> list[Tensor]:
    """The gradients of those of `inputs` and `weight` that are `wanted`."""
    arguments = RowArguments(targets, temperature, mask, kept_ids, kept_offsets)
    group, upstream = _group_named(group_name), (normalizers, grad_log_probs, grad_entropy)
    if weight is None:
        return [_logits.backward_pass(inputs, arguments, group, vocab_size, *upstream)]
    settings = HeadSettings(group, vocab_size, entropy, sequence_parallel, tile_tokens, None)
    head = Head(inputs, weight, arguments, settings, checked=True)
    grads = head.new_grads(None, *wanted)
    head.backpropagate_all(*upstream, grads)
    return [grad for grad in grads.for_autograd() if grad is not None]


@_score.register_fake
def _score_shapes(inputs: Tensor, weight: Tensor | None, targets: Tensor, *_: Any) -> Any:
    tokens = targets.shape[0]
    shapes = (tokens,), (tokens,), (NORMALIZERS, tokens)
    return tuple(inputs.new_empty(shape, dtype=torch.float32) for shape in shapes)


@_score_backward.register_fake
def _score_backward_shapes(inputs: Tensor, weight: Any, wanted: list[bool], *_: Any) -> Any:
    return [x.new_empty(x.shape) for x, want in zip((inputs, weight), wanted, strict=True) if want]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors = 2 + len(RowArguments._fields)
    ctx.save_for_backward(output[2], *inputs[:tensors])
    ctx.mark_non_differentiable(output[2])
    ctx.options = inputs[tensors:]


def _backward(ctx: Any, grad_log_probs: Tensor, grad_entropy: Tensor, _: Tensor) -> Any:
    normalizers, inputs, weight, *arguments = ctx.saved_tensors
    entropy, wanted = ctx.options[2], list(ctx.needs_input_grad[:2])
    upstream = normalizers, grad_log_probs, grad_entropy if entropy else None
    grads = iter(_score_backward(inputs, weight, wanted, *upstream, *arguments, *ctx.options))
    return tuple(next(grads) if want else None for want in ctx.needs_input_grad)


_score.register_autograd(_backward, setup_context=_save)
