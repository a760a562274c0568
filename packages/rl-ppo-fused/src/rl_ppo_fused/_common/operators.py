"""The passes as custom operators, which `torch.compile` keeps in its graph without looking inside.

Eager calls do not come this way: an operator's first call spends seconds importing the compiler.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

from .arguments import RowArguments, Settings

F = TypeVar("F", bound=Callable[..., Any])

# An operator takes no Python object, so `RowArguments` and `Settings` go field by field.
_CALL_SCHEMA = (
    "Tensor targets, Tensor temperature, Tensor? limits, Tensor? mask, Tensor? kept_ids, "
    "Tensor? kept_offsets, str? group, SymInt local_vocab, SymInt vocab_size, bool entropy, "
    "float cap, bool validate, bool sequence_parallel, SymInt? tile_tokens"
)
_ROW_FIELDS = len(RowArguments._fields)


def outside_graph(function: F) -> F:
    """`function`, made a graph break if it is being compiled."""
    return cast(F, torch.compiler.disable(function)) if torch.compiler.is_compiling() else function


def flatten_call(arguments: RowArguments, s: Settings) -> tuple[Any, ...]:
    name = None if s.group is None else s.group.group_name
    options = s.entropy, s.cap, s.validate, s.sequence_parallel, s.tile_tokens
    return *arguments, name, s.local_vocab, s.vocab_size, *options


def _unflatten_call(call: Sequence[Any]) -> tuple[RowArguments, Settings]:
    name, *options = call[_ROW_FIELDS:]
    group = None if name is None else distributed_c10d._resolve_process_group(name)
    return RowArguments(*call[:_ROW_FIELDS]), Settings(group, *options)


def define_operator(
    name: str, inputs: Sequence[str], forward: Callable, backward: Callable, normalizers: int
) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """A differentiable operator, to be called as `operator(*tensors, *flatten_call(...))`.

    Args:
        inputs: The schema of each of those tensors.
        forward: `forward(tensors, arguments, settings)` returns the log-probabilities, the entropy
            and `normalizers` rows of numbers for the backward pass.
        backward: `backward(tensors, arguments, settings, upstream, wanted)` returns a gradient or
            None for each tensor. `upstream` is those rows, then the first two results' gradients.
    """
    count = len(inputs)
    tensors = ", ".join(inputs)

    def run(*given: Any) -> Any:
        return forward(given[:count], *_unflatten_call(given[count:]))

    def run_backward(wanted: list[bool], *given: Any) -> list[Tensor]:
        call = _unflatten_call(given[3 + count :])
        grads = backward(given[3 : 3 + count], *call, given[:3], wanted)
        return [grad for grad in grads if grad is not None]

    def result_shapes(*given: Any) -> Any:
        tokens = given[count].shape[0]
        shapes = (tokens,), (tokens,), (normalizers, tokens)
        return tuple(given[0].new_empty(shape, dtype=torch.float32) for shape in shapes)

    def grad_shapes(wanted: list[bool], *given: Any) -> Any:
        return [x.new_empty(x.shape) for x, want in zip(given[3:], wanted, strict=False) if want]

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(output[2], *inputs[: count + _ROW_FIELDS])
        ctx.mark_non_differentiable(output[2])
        ctx.options = inputs[count + _ROW_FIELDS :]

    def differentiate(ctx: Any, grad_log_probs: Tensor, grad_entropy: Tensor, _: Tensor) -> Any:
        rows, *saved = ctx.saved_tensors
        has_entropy = ctx.options[3]
        upstream = rows, grad_log_probs, grad_entropy if has_entropy else None
        grads = iter(adjoint(list(ctx.needs_input_grad[:count]), *upstream, *saved, *ctx.options))
        return tuple(next(grads) if want else None for want in ctx.needs_input_grad)

    define: Any = functools.partial(torch.library.custom_op, mutates_args=())
    schema = f"({tensors}, {_CALL_SCHEMA}) -> (Tensor, Tensor, Tensor)"
    operator = define(f"rl_ppo_fused::{name}", run, schema=schema)
    schema = "(bool[] wanted, Tensor normalizers, Tensor grad_log_probs, Tensor? grad_entropy, "
    schema += f"{tensors}, {_CALL_SCHEMA}) -> Tensor[]"
    adjoint = define(f"rl_ppo_fused::{name}_backward", run_backward, schema=schema)
    operator.register_fake(result_shapes)
    adjoint.register_fake(grad_shapes)
    operator.register_autograd(differentiate, setup_context=save)
    return operator
