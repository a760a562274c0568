"""The scan in Triton, from tensors to launches. The kernels take padded float32 rows."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..cuda_tools import launch
from ..order import CHAINS, LANES, round_up
from ..segments import Segments
from . import cuda_kernels as kernels
from .inputs import STRENGTH, ScanInputs


class _Staged:
    """The inputs as the kernels take them, and the sizes that each sweep is launched with."""

    def __init__(self, inputs: ScanInputs, segments: Segments, is_delta: bool) -> None:
        self.tokens, self.groups, self.members, self._value_dim = inputs.v.shape
        self.heads = self.groups * self.members
        self._key_dim = inputs.k.shape[2]
        self._segments = segments
        self._is_delta = is_delta
        self.v = _padded(inputs.v)
        self.scale = 1.0
        self.q, self.k = _padded(inputs.q), _padded(inputs.k)
        self.q_factors = self.k_factors = None
        if is_delta:
            self.scale = float(np.float32(1) / np.sqrt(np.float32(self._key_dim)))
            self.q, self.q_factors = _normalized(self.q)
            self.k, self.k_factors = _normalized(self.k)
        self.gates = inputs.gates

    def sweep(self, kernel: object, is_transposed: bool, *tensors: object) -> None:
        """A program has one block of columns of one head, in one tree."""
        rows, columns = self._sizes(is_transposed)
        launch(
            kernel,
            (self._segments.trees, self.heads, round_up(columns, LANES) // LANES),
            self.gates,
            self._segments.table,
            self._segments.bounds,
            *tensors,
            self.members,
            TILES=round_up(rows, CHAINS) // CHAINS,
            ROW_WIDTH=round_up(rows, LANES),
            IS_DELTA=self._is_delta,
        )

    def segment_states(self, is_transposed: bool) -> Tensor:
        rows, columns = self._sizes(is_transposed)
        size = round_up(rows, CHAINS) * round_up(columns, LANES)
        return self.v.new_empty(len(self._segments.table), self.heads, size)

    def _sizes(self, is_transposed: bool) -> tuple[int, int]:
        sizes = self._key_dim, self._value_dim
        return sizes[::-1] if is_transposed else sizes


def _padded(x: Tensor) -> Tensor:
    missing = -x.shape[-1] % LANES
    return (F.pad(x, (0, missing)) if missing else x).float().contiguous()


def _normalized(x: Tensor) -> tuple[Tensor, Tensor]:
    units = torch.empty_like(x)
    factors = x.new_empty(x.shape[:-1])
    launch(kernels.normalize, (factors.numel(),), x, units, factors, BLOCKS=x.shape[-1] // LANES)
    return units, factors


def _like(padded: Tensor, x: Tensor) -> Tensor:
    return padded[..., : x.shape[-1]].to(x.dtype).contiguous()


def forward(
    inputs: ScanInputs, segments: Segments, states: Tensor, is_delta: bool, keeps_errors: bool
) -> tuple[Tensor, Tensor | None]:
    """The output, and the errors if the backward pass needs them."""
    x = _Staged(inputs, segments, is_delta)
    out = torch.empty_like(x.v)
    errors = torch.empty_like(x.v) if keeps_errors else None
    x.sweep(kernels.scan, False, x.q, x.k, x.v, out, errors, states, segments.saves, x.scale)
    return _like(out, inputs.v), errors


def backward(
    inputs: ScanInputs, errors: Tensor | None, d_out: Tensor, segments: Segments, is_delta: bool
) -> ScanInputs:
    x = _Staged(inputs, segments, is_delta)
    errors = x.v if errors is None else errors
    strengths = x.gates[..., STRENGTH, None]
    written = errors * strengths
    d_read = _padded(d_out) * x.scale
    d_v = torch.empty_like(x.v)
    x.sweep(kernels.sweep_values, False, x.q, x.k, d_read, d_v, x.segment_states(False))
    d_recall = d_v * -strengths if is_delta else None

    # Each head has its own rows of these, so that no two programs add to one.
    by_head = x.tokens, x.heads, x.k.shape[2]
    d_q, d_k_written = x.k.new_empty(by_head), x.k.new_empty(by_head)
    d_k_recalled = x.k.new_empty(by_head) if is_delta else None
    products = x.k.new_empty(len(segments.table), *by_head[1:])
    states = x.segment_states(True)
    x.sweep(kernels.sweep_keys, True, x.q, x.k, d_read, written, d_recall, d_k_written, states)
    outputs = d_q, d_k_recalled, products
    x.sweep(kernels.sweep_queries, True, x.k, d_read, written, d_recall, *outputs, states)

    d_gates = torch.empty_like(x.gates)
    key_blocks, value_blocks = (each.shape[-1] // LANES for each in (x.k, x.v))
    tensors = x.gates, x.v, errors, d_read, d_v, d_gates
    launch(kernels.finish_values, (x.tokens * x.heads,), *tensors, BLOCKS=value_blocks)
    tensors = segments.table, x.q, d_q, products, d_gates, x.members  # type: ignore[assignment]
    launch(kernels.finish_decays, (len(segments.table), x.heads), *tensors, BLOCKS=key_blocks)

    def summed(units: Tensor, factors: Tensor | None, *parts: Tensor | None) -> Tensor:
        total = torch.empty_like(units)
        arguments = units, factors, *parts, total, x.members
        launch(kernels.finish_keys, (x.tokens * x.groups,), *arguments, BLOCKS=key_blocks)
        return total

    return ScanInputs(
        _like(summed(x.q, x.q_factors, d_q, None), inputs.q),
        _like(summed(x.k, x.k_factors, d_k_written, d_k_recalled), inputs.k),
        _like(d_v, inputs.v),
        d_gates,
    )
