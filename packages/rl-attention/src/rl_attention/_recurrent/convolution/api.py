"""`short_convolution`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..._eager import never_compiled
from ..head_split import HeadSplit, rows_of
from ..inputs import (
    Sequences,
    check_floats,
    kernels_for,
    read_sequences,
    step_segments,
    with_adjacent_columns,
)
from ..segments import Segments, StateStep


@never_compiled
def short_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sequences: Sequences,
    states: Tensor | None = None,
    *,
    silu: bool = True,
    add_terms: Callable[[Tensor, Tensor], None] | None = None,
) -> Tensor:
    """A causal convolution of each channel over a token and its last few ancestors, then SiLU.

    Args:
        x: `[tokens, channels]`, or `[tokens, groups, channels]`. The result is like it.
        weight, bias: `[*x.shape[1:], size]`, where the last tap is the token's own, and
            `x.shape[1:]`.
        sequences: A `Packing`, or its `cu_seqlens`. A `StateStep` decodes, with no gradient.
        states: With a `StateStep`, float32 `[slots, size - 1, *x.shape[1:]]`.
        add_terms: The backward pass gives it the weight's and the bias's gradients, each as a stack
            of float32 terms that depend on one tree alone, so that the caller can add them exactly.
    """
    sequences = read_sequences(sequences, states, {"x": x})
    check_floats("weight", weight, x)
    if bias is not None:
        check_floats("bias", bias, x)
    shape = x.shape[1:]
    fits = weight.shape[:-1] == shape and (bias is None or bias.shape == shape)
    if x.dim() not in (2, 3) or not fits or not weight.shape[-1]:
        given = [each for each in (x, weight, bias) if each is not None]
        raise ValueError(
            "x must be [tokens, channels], the weight [channels, size] and the bias [channels], "
            f"not {', '.join(str(list(each.shape)) for each in given)}"
        )
    last = weight.new_zeros(shape) if bias is None else bias
    # A row for each tap, and then the bias, so that a kernel reads neighbouring channels at once.
    taps = torch.cat([weight.movedim(-1, 0).float(), last[None].float()]).contiguous()
    x = with_adjacent_columns(x)
    if isinstance(sequences, StateStep):
        segments = step_segments(sequences, states, (len(taps) - 2, *shape), x)
        kernels = kernels_for("convolution", x.device)
        return kernels.forward(_grouped(x), _grouped(taps), segments, states, silu).view(x.shape)

    split = HeadSplit(sequences, max(shape[0], 1))

    def hand_over(terms: Tensor) -> None:
        if add_terms is not None:
            others = split.own.start, max(0, shape[0] - split.own.stop)
            terms = (
                F.pad(terms.squeeze(2), others) if x.dim() == 2 else F.pad(terms, (0, 0, *others))
            )
            add_terms(terms[:, :-1].movedim(1, -1), terms[:, -1])

    segments = rows_of(split.packing).segments(x.device)
    whole = split.gather(x)
    own_taps = _grouped(taps[:, split.own].contiguous())
    out = _Convolve.apply(_grouped(whole), own_taps, segments, silu, hand_over)
    return split.scatter(out.view(whole.shape))


def _grouped(x: Tensor) -> Tensor:
    return x if x.dim() == 3 else x[:, None]


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, taps: Tensor, segments: Segments, silu: bool, hand_over: Callable
    ) -> Tensor:
        ctx.save_for_backward(x, taps)
        ctx.call = segments, silu, hand_over
        at_forks = taps.new_empty(segments.slots, len(taps) - 2, *x.shape[1:])
        return kernels_for("convolution", x.device).forward(x, taps, segments, at_forks, silu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, taps = ctx.saved_tensors
        segments, silu, hand_over = ctx.call
        kernels = kernels_for("convolution", x.device)
        grad_x, terms = kernels.backward(x, taps, with_adjacent_columns(grad), segments, silu)
        hand_over(terms)
        return grad_x, terms.sum(0) if ctx.needs_input_grad[1] else None, None, None, None
