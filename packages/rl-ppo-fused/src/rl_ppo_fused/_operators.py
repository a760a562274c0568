"""The passes as custom operators, which `torch.compile` keeps in its graph without looking inside.

Eager calls do not come this way: an operator's first call spends seconds importing the compiler.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

from . import _logits
from ._arguments import RowArguments
from ._head import Head, HeadInputs
from ._head_grads import HeadGrads
from ._settings import Settings
from ._softmax import NORMALIZERS
from ._verdict import Verdict

F = TypeVar("F", bound=Callable[..., Any])

# An operator takes `RowArguments` and `Settings` field by field. These end its schema.
CALL_SCHEMA = (
    "Tensor targets, Tensor temperature, Tensor? limits, Tensor? mask, Tensor? kept_ids, "
    "Tensor? kept_offsets, str? group, SymInt local_vocab, SymInt vocab_size, bool entropy, "
    "float cap, bool validate, bool sequence_parallel, SymInt? tile_tokens"
)
_INPUTS = "Tensor inputs, Tensor? weight, Tensor? bias"
_ROW_FIELDS = len(RowArguments._fields)


def outside_graph(function: F) -> F:
    """`function`, made a graph break if it is being compiled."""
    return cast(F, torch.compiler.disable(function)) if torch.compiler.is_compiling() else function


def fits_in_graph(weight: Tensor, settings: Settings) -> bool:
    """A compiled graph cannot hold a gradient that goes anywhere but to autograd."""
    return (
        torch.compiler.is_compiling()
        and settings.order is None
        and not hasattr(weight, "main_grad")
    )


def flatten_call(arguments: RowArguments, s: Settings) -> tuple[Any, ...]:
    name = None if s.group is None else s.group.group_name
    options = s.entropy, s.cap, s.validate, s.sequence_parallel, s.tile_tokens
    return *arguments, name, s.local_vocab, s.vocab_size, *options


def unflatten_call(call: Sequence[Any]) -> tuple[RowArguments, Settings]:
    name, *options = call[_ROW_FIELDS:]
    group = None if name is None else distributed_c10d._resolve_process_group(name)
    return RowArguments(*call[:_ROW_FIELDS]), Settings(group, *options)


def score_in_graph(
    inputs: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    arguments: RowArguments,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropy. `inputs` are hidden states, or without `weight` logits."""
    values, entropies, _ = _score(inputs, weight, bias, *flatten_call(arguments, settings))
    return values, entropies


@torch.library.custom_op(
    "rl_ppo_fused::score",
    mutates_args=(),
    schema=f"({_INPUTS}, {CALL_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
def _score(inputs: Tensor, weight: Tensor | None, bias: Tensor | None, *call: Any) -> Any:
    arguments, settings = unflatten_call(call)
    if weight is None:
        return _logits.forward_pass(inputs, arguments, settings)
    Verdict.on(arguments, settings).share()
    return Head(HeadInputs(inputs, weight, bias), arguments, settings, False).score_all()


@torch.library.custom_op(
    "rl_ppo_fused::score_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, bool[] wanted, Tensor normalizers, Tensor grad_log_probs, "
    f"Tensor? grad_entropy, {CALL_SCHEMA}) -> Tensor[]",
)
def _score_backward(
    inputs: Tensor, weight: Tensor | None, bias: Tensor | None, wanted: list[bool], *rest: Any
) -> list[Tensor]:
    """The gradients of those of the first three that are `wanted`."""
    normalizers, by_value, by_entropy, *call = rest
    upstream = normalizers, by_value, by_entropy
    arguments, settings = unflatten_call(call)
    if weight is None:
        return [_logits.backward_pass(inputs, arguments, settings, *upstream)]
    head = Head(HeadInputs(inputs, weight, bias), arguments, settings, wanted[1])
    grads = HeadGrads(head.inputs, settings, wanted)
    head.backpropagate_all(*upstream, grads)
    return [grad for grad in grads.for_autograd() if grad is not None]


@_score.register_fake
def _score_shapes(inputs: Tensor, weight: Any, bias: Any, targets: Tensor, *_: Any) -> Any:
    tokens = targets.shape[0]
    shapes = (tokens,), (tokens,), (NORMALIZERS, tokens)
    return tuple(inputs.new_empty(shape, dtype=torch.float32) for shape in shapes)


@_score_backward.register_fake
def _score_backward_shapes(*given: Any) -> Any:
    return [x.new_empty(x.shape) for x, want in zip(given[:3], given[3], strict=True) if want]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[2], *inputs[: 3 + _ROW_FIELDS])
    ctx.mark_non_differentiable(output[2])
    ctx.options = inputs[3 + _ROW_FIELDS :]


def _backward(ctx: Any, grad_log_probs: Tensor, grad_entropy: Tensor, _: Tensor) -> Any:
    normalizers, inputs, weight, bias, *arguments = ctx.saved_tensors
    entropy, wanted = ctx.options[3], list(ctx.needs_input_grad[:3])
    upstream = normalizers, grad_log_probs, grad_entropy if entropy else None
    grads = iter(_score_backward(inputs, weight, bias, wanted, *upstream, *arguments, *ctx.options))
    return tuple(next(grads) if want else None for want in ctx.needs_input_grad)


_score.register_autograd(_backward, setup_context=_save)
