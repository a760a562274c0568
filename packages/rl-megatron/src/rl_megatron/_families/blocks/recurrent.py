"""Recurrent token mixers: the gated delta rule and Mamba-2."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import RecurrentState, WeightSpec
from rl_megatron._families.blocks.linear import Linear, Stack

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops

# A Mamba-2 layer with fewer groups copies them, so that ranks and threads have some to share out.
_LEAST_GROUPS = 8


class _Recurrent(Block):
    """A projection, a short convolution, a scan, a gated norm, and a projection back.

    The projection's output has the columns of each group of heads together.
    """

    def __init__(
        self, prefix: str, state: RecurrentState, inputs: Stack, output: Linear, conv_bias: bool
    ) -> None:
        self.state = state
        self.inputs = inputs
        # Every rank holds all of the convolution, which is tiny, since TP and CP both share out
        # its channels and a copied group needs the same ones on several ranks.
        channels = state.heads * state.value_dim + 2 * state.groups // state.copies * state.key_dim
        self.conv_weight = WeightSpec(prefix + "conv1d.weight", (channels, 1, state.conv_size))
        self.conv_bias = WeightSpec(prefix + "conv1d.bias", (channels,)) if conv_bias else None
        # These are exponents, where bfloat16 would move a head's rate of decay by up to 2%.
        self.log_rate = WeightSpec(prefix + "A_log", (state.heads,), "column", float32=True)
        self.step_bias = WeightSpec(prefix + "dt_bias", (state.heads,), "column", float32=True)
        self.output = output

    def _step(self, x: Tensor, ops: Ops) -> Tensor:
        """`softplus(x + dt_bias)` for each head, in float32."""
        from rl_ppo_fused import portable  # it imports torch, which declaring a model does not need

        return -portable.log_sigmoid(-ops.shift(self.step_bias, x.flatten(1).float()))

    def _log_decay(self, step: Tensor, ops: Ops) -> Tensor:
        from rl_ppo_fused import portable

        return -portable.exp(ops.expand(self.log_rate, step)) * step

    def tp_sizes(self) -> dict[str, int]:
        return {"groups of recurrent heads": self.state.groups}

    def flops(self) -> int:
        state = self.state
        return super().flops() + 8 * state.heads * state.key_dim * state.value_dim

    def activations(self, tp: int) -> int:
        convolved = self.state.groups * sum(self.state.group_widths)
        return self.inputs.activations(tp) + convolved + 4 * self.output.inputs


class GatedDeltaNet(_Recurrent):
    """The gated delta rule's layer of Qwen3-Next and Qwen3.5.

    Args:
        prefix: Of its tensors' names, such as `"model.layers.0.linear_attn."`.
        inputs: "column" layers that give the queries, the keys, the values, the output's gates,
            the strengths and the steps, in this order. One that gives several of these has them
            one group of heads after another.
    """

    returns_new_tensor = True

    def __init__(
        self, prefix: str, inputs: Mapping[str, Linear], state: RecurrentState, eps: float
    ) -> None:
        stack = Stack(inputs, groups=state.groups)
        values = state.heads * state.value_dim
        output = Linear(prefix + "out_proj.weight", values, stack.inputs, "row")
        super().__init__(prefix, state, stack, output, conv_bias=False)
        self.gain = WeightSpec(prefix + "norm.weight", (state.value_dim,), float32=True)
        self.eps = eps

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        import torch

        from rl_ppo_fused import portable

        state = self.state
        members = state.heads // state.groups
        widths = [sum(state.group_widths), members * state.value_dim, members, members]
        by_group = ops.linear(self.inputs, x).unflatten(1, (-1, sum(widths)))
        qkv, gate, strength, step = by_group.split(widths, 2)
        log_decay = self._log_decay(self._step(step, ops), ops)
        strength = portable.sigmoid(strength.flatten(1).float())
        out = ops.recur(state, qkv, self.conv_weight, None, log_decay, strength)
        out = ops.rms_norm(self.gain, out, self.eps).view(gate.shape)
        return ops.gated_linear(self.output, torch.cat([gate, out], 1).flatten(1), "silu")


class Mamba2(_Recurrent):
    """A Mamba-2 layer, with the tensor names that it has after `prefix` in `transformers`.

    Args:
        groups: The heads of a group share `B` and `C`, and are normalised together.
        bias: Whether the two projections have one.
        step_limits: The least and the most that a step may be.
    """

    returns_new_tensor = True

    def __init__(
        self,
        prefix: str,
        width: int,
        *,
        heads: int,
        head_dim: int,
        groups: int,
        state_dim: int,
        conv_size: int,
        eps: float,
        bias: bool = False,
        conv_bias: bool = True,
        step_limits: tuple[float, float] = (0.0, math.inf),
    ) -> None:
        if groups < 1:
            raise InputError(f"{prefix}: the groups must be a positive integer, not {groups}")
        copies = 1
        # TP cuts `B` and `C` evenly too, so each copy stands for an equal share of their rows.
        while groups * copies < _LEAST_GROUPS and not (
            heads % (2 * copies * groups) or state_dim % (2 * copies)
        ):
            copies *= 2
        state = RecurrentState(
            "mamba2", heads, groups * copies, state_dim, head_dim, conv_size, copies
        )
        inner = heads * head_dim
        shared = groups * state_dim
        in_bias, out_bias = (f"{prefix}{x}_proj.bias" if bias else None for x in ("in", "out"))
        sizes = {"gate": inner, "x": inner, "b": shared, "c": shared, "step": heads}
        parts = {
            part: Linear(prefix + "in_proj.weight", width, size, "column", bias=in_bias)
            for part, size in sizes.items()
        }
        # The fused kernel of `transformers` would skip an adapter here, so PEFT may refuse one.
        name = prefix + "out_proj.weight"
        output = Linear(name, inner, width, "row", bias=out_bias, lora="on request")
        super().__init__(prefix, state, Stack(parts, groups=state.groups), output, conv_bias)
        self.skip = WeightSpec(prefix + "D", (heads,), "column", float32=True)
        self.gain = WeightSpec(prefix + "norm.weight", (inner,), "column")
        self.eps = eps
        self.step_limits = tuple(step_limits)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        import torch

        state = self.state
        members = state.heads // state.groups
        inner = members * state.value_dim
        widths = [inner, inner + 2 * state.key_dim // state.copies, members]
        by_group = ops.linear(self.inputs, x).unflatten(1, (-1, sum(widths)))
        gate, xbc, step = by_group.split(widths, 2)
        # This many TP ranks hold whole groups between them.
        sharers = ops.tp // math.gcd(ops.tp, state.groups // state.copies)
        if state.copies > 1:
            xbc = self._with_whole_groups(xbc, sharers, ops)
        step = self._step(step, ops)
        if self.step_limits != (0, math.inf):
            step = step.clamp(*self.step_limits)
        gates = self._log_decay(step, ops), step, ops.expand(self.skip, step)
        out = ops.recur(state, xbc, self.conv_weight, self.conv_bias, *gates)
        out = ops.gate(torch.cat([gate, out.view(gate.shape)], 1).flatten(1), "silu")
        out = ops.widen(out, sharers) if sharers > 1 else out
        out = ops.rms_norm(None, out.unflatten(1, (-1, state.copies * inner)), self.eps).flatten(1)
        out = ops.narrow(out, sharers) if sharers > 1 else out
        return ops.linear(self.output, ops.scale(self.gain, out))

    def _with_whole_groups(self, xbc: Tensor, sharers: int, ops: Ops) -> Tensor:
        """Give each copy of a group all of `B` and `C`, of which it has only a share so far."""
        import torch

        state = self.state
        share = state.key_dim // state.copies
        x, *shares = xbc.split([xbc.shape[2] - 2 * share, share, share], 2)
        parts = [x]
        for part in shares:
            whole = ops.widen(part, sharers) if sharers > 1 else part.flatten(1)
            whole = whole.unflatten(1, (-1, state.key_dim))
            # Autograd adds up the gradients of a `cat` in order, and those of a `repeat` in any.
            # Each rank adds all of the copies', so the order is also the same at every TP size.
            copied = torch.cat([whole] * state.copies, 2).flatten(1)
            copied = ops.narrow(copied, sharers) if sharers > 1 else copied
            parts.append(copied.unflatten(1, (-1, state.key_dim)))
        return torch.cat(parts, 2)

    def activations(self, tp: int) -> int:
        state = self.state
        copied = state.groups * sum(state.group_widths) if state.copies > 1 else 0
        # With copies, the convolution keeps its own input, and nothing keeps the projection.
        kept = super().activations(tp) + self.output.inputs
        return kept + copied - sum(self.inputs.outputs) * (state.copies > 1)
