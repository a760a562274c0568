"""This rank's part of a recurrent layer's convolution and scan."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_attention import HeadSplit, Packing, StateStep, gated_delta_rule, mamba2, short_convolution
from rl_megatron._families.blocks.declarations import RecurrentState
from rl_megatron._model import kernels
from rl_megatron._model.arithmetic import Arithmetic
from rl_megatron._model.states import LayerStates, StepStates

Convolution = tuple[nn.Parameter, nn.Parameter | None]  # the weight and the bias, as stored


class Recurrence:
    """Implements `Ops.recur` for one `RecurrentState`, on the real tokens."""

    def __init__(self, state: RecurrentState, arithmetic: Arithmetic) -> None:
        self._state = state
        self._arithmetic = arithmetic
        ranks = arithmetic.ranks
        parts = []
        self._stored_channels = 0
        for width, is_shared in zip(state.group_widths, state.shared_parts, strict=True):
            copies = state.copies if is_shared else 1
            channels = torch.arange(state.groups // copies * width).view(-1, width)
            parts.append(self._stored_channels + channels.repeat_interleave(copies, 0))
            self._stored_channels += channels.numel()
        channels = torch.cat(parts, 1)
        copy = torch.arange(state.groups)[:, None] % state.copies
        # For each of this TP rank's groups, the stored channel of each of its columns, and a
        # number that also tells the copies of a channel apart.
        self._channels, self._copied_channels = (
            each.chunk(ranks.tp.size())[ranks.tp.rank()].to(ranks.device)
            for each in (channels, channels + copy * self._stored_channels)
        )

    def apply(
        self,
        x: Tensor,
        convolution: Convolution,
        gates: Sequence[Tensor],
        tokens: Packing | StepStates,
    ) -> Tensor:
        if isinstance(tokens, StepStates):
            states = tokens.layers[self._state]
            return self._scan(x, convolution, gates, slice(None), tokens.step, states)
        # CP ranks trade their tokens for whole sequences of some groups, once for both steps.
        groups = x.shape[1]
        split = HeadSplit(tokens, groups)
        if split.packing is not tokens:
            x = split.gather(x)
            stacked = torch.stack([each.float() for each in gates], 2).unflatten(1, (groups, -1))
            gates = split.gather(stacked).flatten(1, 2).unbind(2)
        return split.scatter(self._scan(x, convolution, gates, split.own, split.packing, None))

    def _scan(
        self,
        x: Tensor,
        convolution: Convolution,
        gates: Sequence[Tensor],
        own: slice,
        sequences: Packing | StateStep,
        states: LayerStates | None,
    ) -> Tensor:
        state = self._state
        tails, matrices = states or (None, None)
        channels = self._channels[own]
        weight, bias = convolution
        taps = weight.detach().flatten(1).index_select(0, channels.flatten())
        x = short_convolution(
            x,
            taps.view(*channels.shape, state.conv_size),
            None if bias is None else bias.detach()[channels],
            sequences,
            tails,
            add_terms=functools.partial(self._add_terms, convolution, own),
        )
        by_head = state.heads // state.groups, state.value_dim
        if state.rule == "delta":
            q, k, v = x.split(state.group_widths, 2)
            log_decay, beta = gates
            v = v.unflatten(2, by_head)
            return gated_delta_rule(q, k, v, log_decay, beta, sequences, matrices)
        v, b, c = x.split(state.group_widths, 2)
        log_decay, step, skip = gates
        return mamba2(c, b, v.unflatten(2, by_head), log_decay, step, skip, sequences, matrices)

    def _add_terms(self, convolution: Convolution, own: slice, *terms: Tensor) -> None:
        """Each copy of a channel gives a term of its own, so no sum follows the layout."""
        places = self._copied_channels[own].flatten()
        channels = self._state.copies * self._stored_channels
        for param, ours in zip(convolution, terms, strict=True):
            if param is not None and param.requires_grad:
                ours = ours.flatten(1, 2)
                whole = ours.new_zeros(len(ours), channels, *ours.shape[2:])
                whole.index_copy_(1, places, ours)
                self._arithmetic.add_rows(param, whole.view(-1, *param.shape))


class Gate(torch.autograd.Function):
    """The gated activation alone, for a norm that comes after it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        return kernels.gate(x, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return kernels.gate_backward(grad, x, ctx.activation)[0], None
