"""`Ops` on one rank: the blocks' declarations, bound to its parameters and to a row of tokens."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_megatron._families.blocks.block import Block, declared
from rl_megatron._families.blocks.declarations import KVPages, RecurrentState, WeightSpec
from rl_megatron._families.blocks.feed_forward import Mixture
from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.blocks.rotary import Rotary
from rl_megatron._model import dispatch, functions, kernels
from rl_megatron._model.arithmetic import Arithmetic
from rl_megatron._model.exchange import Narrow, ShareOut, Widen
from rl_megatron._model.functions import apply
from rl_megatron._model.matrices import Groups
from rl_megatron._model.projection import Projection
from rl_megatron._model.recurrence import Gate, Recurrence
from rl_megatron._model.row import Row
from rl_megatron._model.row_images import with_images
from rl_megatron._model.weights import Weight, WeightMaker
from rl_ppo_fused import portable


class Binding:
    """What one network holds on this rank for each thing that its blocks declare."""

    def __init__(self, make: WeightMaker, arithmetic: Arithmetic) -> None:
        self.spec = make.spec
        self.arithmetic = arithmetic
        self.weights: dict[WeightSpec, Weight] = {}
        self.projections: dict[Linear, Projection] = {}
        self.frequencies: dict[Rotary, Tensor] = {}
        self.recurrences: dict[RecurrentState, Recurrence] = {}
        self.mixture_numbers = {mixture: at for at, mixture in enumerate(make.spec.mixtures)}
        self._make = make

    def bind(self, block: Block) -> list[nn.Parameter]:
        """Make the block's parameters, and return those that are new."""
        first = len(self._make.weights)
        in_products: set[WeightSpec] = set()
        for linear in declared(block, Linear):
            self.projections[linear] = Projection(linear, self._make, self.arithmetic)
            in_products.update(linear.weights, linear.biases)
        for weight in declared(block, WeightSpec):
            if weight not in in_products:
                self.bind_weight(weight)
        for state in declared(block, RecurrentState):
            self.recurrences[state] = Recurrence(state, self.arithmetic)
        for rotary in declared(block, Rotary):
            frequencies = torch.tensor(rotary.frequencies, dtype=torch.float32)
            self.frequencies[rotary] = frequencies.to(self.arithmetic.ranks.device)
        return [weight.param for weight in self._make.weights[first:]]

    def bind_weight(self, weight: WeightSpec) -> Weight:
        if weight not in self.weights:
            self.weights[weight] = self._make.of_blocks([weight])
        return self.weights[weight]


class RankOps:
    """Implements `Ops` for one micro-batch, or one step of the sampler.

    Without autograd the frequent operations go straight to their kernels, since Python's calls
    are most of a decoding step.
    """

    def __init__(self, binding: Binding, row: Row, indices: Tensor) -> None:
        """`indices` has each real token's index in its sample, or `[3, tokens]` beside images."""
        self.row = row
        self.tp = row.ranks.tp.size()
        self.is_exact = binding.arithmetic.exact_chunk is not None
        self._binding = binding
        self._arithmetic = binding.arithmetic
        self._weights = binding.weights
        self._projections = binding.projections
        self._groups: Groups | None = None  # while a mixture's experts run
        # Blocks treat the filler as tokens. Nothing reads it, so its gradient is zero.
        self._filler = -row.tokens % self.tp if row.tokens else self.tp
        indices = F.pad(indices, (0, self._filler)) if self._filler else indices
        self.positions = binding.spec.model.input.positions(indices)
        self._angles = {}
        for rotary, frequencies in binding.frequencies.items():
            positions = self.positions[:, None]
            if self.positions.ndim > 1 and (tower := binding.spec.model.input.tower):
                positions = self.positions[tower.axes(len(frequencies))].T.contiguous()
            angles = positions.float() * frequencies
            table = torch.cat([portable.cos(angles), portable.sin(angles)], -1)
            self._angles[rotary] = table.mul_(rotary.scale)

    def linear(self, linear: Linear, x: Tensor) -> Tensor:
        row = self._groups if linear.sharding == "expert" else self.row
        if torch.is_grad_enabled():
            return functions.Project.apply(x, self._projections[linear], row)
        return self._projections[linear].forward(x, row)[0]

    def gated_linear(self, linear: Linear, x: Tensor, activation: str) -> Tensor:
        row = self._groups if linear.sharding == "expert" else self.row
        if torch.is_grad_enabled():
            return functions.GateAndProject.apply(x, self._projections[linear], row, activation)
        return self._projections[linear].forward(kernels.gate(x, activation), row)[0]

    def gate(self, x: Tensor, activation: str) -> Tensor:
        return apply(Gate, x, activation)

    def unstack(self, stack: Linear, x: Tensor) -> Sequence[Tensor]:
        projection = self._projections[stack]
        return x.unflatten(1, (projection.slabs, -1)).split_with_sizes(projection.widths, 2)

    def embed(self, table: WeightSpec, ids: Tensor, scale: float = 1.0) -> Tensor:
        weight = self._weights[table]
        param, rows = weight.for_lookup(ids - len(weight.param) * self.row.ranks.tp.rank())
        out = apply(functions.Lookup, param, rows, self._arithmetic, self.row.chunks or ())
        return out if scale == 1 else out * _rounded(scale, param.dtype)

    def with_images(self, x: Tensor, level: int) -> Tensor:
        return with_images(x, self.row.images, level, self.row.ranks)

    def rms_norm(
        self, gain: WeightSpec | None, x: Tensor, eps: float, offset: float = 0.0, copies: int = 1
    ) -> Tensor:
        param = x.new_ones(x.shape[-1]) if gain is None else self._weights[gain].param
        if torch.is_grad_enabled():
            return functions.Normalize.apply(x, param, eps, offset, copies, self._arithmetic)
        return kernels.normalize(x, param.float() + offset if offset else param, eps)

    def expand(self, weight: WeightSpec, like: Tensor) -> Tensor:
        return apply(functions.Expand, self._weights[weight].param, like.shape, self._arithmetic)

    def scale(self, weight: WeightSpec, x: Tensor) -> Tensor:
        return x * self.expand(weight, x)

    def shift(self, weight: WeightSpec, x: Tensor) -> Tensor:
        return x + self.expand(weight, x)

    def constant(self, weight: WeightSpec) -> Tensor:
        return self._weights[weight].param

    def dot(self, weight: WeightSpec, bias: WeightSpec, x: Tensor) -> Tensor:
        params = self._weights[weight].param, self._weights[bias].param
        return apply(functions.Dot, x, *params, self._arithmetic)

    def row_sum(self, x: Tensor) -> Tensor:
        return apply(functions.RowSum, x)

    def scale_rows(self, x: Tensor, factors: Tensor) -> Tensor:
        return dispatch.scale_rows(x, factors)

    def share_out(self, x: Tensor, copies: int) -> Tensor:
        return apply(ShareOut, x, self._arithmetic, copies // self.tp)

    def rotate(self, rotary: Rotary, x: Tensor) -> Tensor:
        angles = self._angles[rotary]
        if (width := angles.shape[1]) < x.shape[2]:
            return torch.cat([self.rotate(rotary, x[..., :width]), x[..., width:]], 2)
        if torch.is_grad_enabled():
            return functions.Rotate.apply(x, angles)
        return kernels.rotate(x, angles)

    def attend(
        self,
        pages: KVPages,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        real = self.row.tokens
        extra = () if sinks is None else (sinks[:real],)
        if not self._filler:
            return self.row.attend(pages, q, k, v, scale, *extra)
        out = self.row.attend(pages, q[:real], k[:real], v[:real], scale, *extra)
        return F.pad(out, (0, 0, 0, 0, 0, self._filler))

    def recur(
        self,
        state: RecurrentState,
        x: Tensor,
        weight: WeightSpec,
        bias: WeightSpec | None,
        *gates: Tensor,
    ) -> Tensor:
        convolution = self._weights[weight].param, self._weights[bias].param if bias else None
        if self._filler:
            x, *gates = (each[: self.row.tokens] for each in (x, *gates))  # type: ignore[assignment]
        out = self._binding.recurrences[state].apply(x, convolution, gates, self.row.recurrence)
        return F.pad(out, (0, 0) * 3 + (0, self._filler)) if self._filler else out

    def widen(self, x: Tensor, ranks: int, is_partial: bool = False) -> Tensor:
        return apply(Widen, x.flatten(1), self._arithmetic, ranks, is_partial)

    def narrow(self, x: Tensor, ranks: int) -> Tensor:
        return apply(Narrow, x, self._arithmetic, ranks)

    def mix(self, mixture: Mixture, x: Tensor, inputs: Tensor | None = None) -> Tensor:
        def run_experts(rows: Tensor, groups: Groups) -> Tensor:
            self._groups = groups
            outputs = mixture.experts.forward(rows, self)
            self._groups = None
            return outputs

        number = self._binding.mixture_numbers[mixture]
        return dispatch.mix(mixture.router, number, run_experts, x, inputs, self, self.row)


@functools.cache
def _rounded(scale: float, dtype: Any) -> float:
    """As `transformers` rounds an embedding's scale."""
    return torch.tensor(scale, dtype=dtype).item()
