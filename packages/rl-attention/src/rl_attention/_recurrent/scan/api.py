"""`gated_delta_rule` and `mamba2`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..._eager import never_compiled
from ..head_split import HeadSplit, rows_of
from ..inputs import (
    Sequences,
    kernels_for,
    read_sequences,
    step_segments,
    with_adjacent_columns,
)
from ..segments import Segments, StateStep
from .inputs import GATES, ScanInputs, state_shape


@never_compiled
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    sequences: Sequences,
    states: Tensor | None = None,
) -> Tensor:
    """The gated delta rule of Qwen3-Next and Qwen3.5, over packed samples, trees or a step.

    It normalises `q` and `k` to length 1, and divides the result by `sqrt(key_dim)`.

    Args:
        q, k: `[tokens, groups, key_dim]`. Consecutive heads share a group.
        v: `[tokens, heads, value_dim]`, or with the heads by group in two dimensions. The result
            has its shape and dtype.
        log_decay, beta: `[tokens, heads]`. No log decay may be above 0.
        sequences: A `Packing`, or its `cu_seqlens`. A `StateStep` decodes, with no gradient.
        states: With a `StateStep`, float32 `[slots, *state_shape(heads, key_dim, value_dim)]`.
    """
    tensors = {"q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta}
    return _scan(tensors, sequences, states, is_delta=True)


@never_compiled
def mamba2(
    c: Tensor,
    b: Tensor,
    x: Tensor,
    log_decay: Tensor,
    dt: Tensor,
    skip: Tensor | None,
    sequences: Sequences,
    states: Tensor | None = None,
) -> Tensor:
    """Mamba-2's selective scan. `c`, `b` and `x` are as `q`, `k` and `v` of `gated_delta_rule`.

    Args:
        log_decay, dt: `[tokens, heads]`: the paper's `A * dt`, and the step after its softplus.
        skip: `[tokens, heads]`, such as `D.expand_as(dt)`. The result gains `skip * x`.
    """
    tensors = {"c": c, "b": b, "x": x, "log_decay": log_decay, "dt": dt}
    tensors |= {} if skip is None else {"skip": skip}
    return _scan(tensors, sequences, states, is_delta=False)


def _scan(
    tensors: dict[str, Any], sequences: Sequences, states: Tensor | None, is_delta: bool
) -> Tensor:
    sequences = read_sequences(sequences, states, tensors)
    q, k, v, *gates = tensors.values()
    tokens, groups, members = _check_shapes(tensors)
    gates += [torch.zeros_like(gates[0])] * (len(GATES) - len(gates))  # no skip
    by_group = tokens, groups, members
    inputs = ScanInputs(
        with_adjacent_columns(q),
        with_adjacent_columns(k),
        with_adjacent_columns(v.view(*by_group, v.shape[-1])),
        torch.stack([x.float() for x in gates], 2).view(*by_group, len(gates)),
    )
    if isinstance(sequences, StateStep):
        shape = state_shape(groups * members, k.shape[2], v.shape[-1])
        segments = step_segments(sequences, states, shape, q)
        out, _ = kernels_for("scan", q.device).forward(inputs, segments, states, is_delta, False)
        return out.view(v.shape)
    split = HeadSplit(sequences, max(groups, 1))
    segments = rows_of(split.packing).segments(q.device)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    out = _Scan.apply(segments, is_delta, trains, *map(split.gather, inputs))
    return split.scatter(out).view(v.shape)


def _check_shapes(tensors: dict[str, Any]) -> tuple[int, int, int]:
    """Returns the numbers of tokens, of groups, and of heads in a group."""
    q, k, v, *gates = tensors.values()
    if q.dim() == 3 and q.shape == k.shape and v.dim() in (3, 4) and q.shape[2] and v.shape[-1]:
        tokens, groups, _ = q.shape
        heads = v.shape[1:-1].numel()
        # A context-parallel rank may have no group at all.
        members = v.shape[2] if v.dim() == 4 else heads // max(groups, 1)
        fits = heads == groups * members and (members or not groups)
        if fits and all(x.shape == (tokens, heads) for x in gates):
            return tokens, groups, members
    shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in tensors.items())
    raise ValueError(
        "the shapes must be [tokens, groups, key_dim] twice, [tokens, heads, value_dim], and then "
        f"[tokens, heads], with equally many heads in each group; they are {shapes}"
    )


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segments: Segments, is_delta: bool, trains: bool, *given: Any) -> Tensor:
        inputs = ScanInputs(*given)
        _, groups, members, value_dim = inputs.v.shape
        shape = state_shape(groups * members, inputs.k.shape[2], value_dim)
        at_forks = inputs.gates.new_empty(segments.slots, *shape)
        ctx.kernels = kernels_for("scan", inputs.q.device)
        out, errors = ctx.kernels.forward(inputs, segments, at_forks, is_delta, trains and is_delta)
        ctx.save_for_backward(errors, *inputs)
        ctx.call = segments, is_delta
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        errors, *given = ctx.saved_tensors
        grad = with_adjacent_columns(grad)
        return None, None, None, *ctx.kernels.backward(ScanInputs(*given), errors, grad, *ctx.call)
