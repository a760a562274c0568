"""Calls that launch every Triton kernel at real models' shapes, for `gpu_compile.py`.

They go through the launching code, so each kernel gets the tiles and the alignment that it would
get on a GPU. No kernel runs, so the tensors are never filled.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

HALF, FULL = torch.bfloat16, torch.float32
TOKENS = 256
# Qwen3-8B's, and the experts of Qwen3-30B-A3B.
WIDTH, INNER, VOCABULARY, LEAVES = 4096, 12288, 151_936, 8
EXPERTS, EXPERT_INPUT, EXPERT_OUTPUT = 128, 2048, 1536


def empty(*shape: int, dtype: torch.dtype = HALF) -> Tensor:
    return torch.empty(shape, dtype=dtype)


def attention(
    heads: int, groups: int, dim: int, value_dim: int, dtype: torch.dtype, sinks: bool = False
) -> None:
    from rl_attention import Packing, _triton
    from rl_attention import attention as attend
    from rl_attention._gpu import launch

    shapes = (heads, dim), (groups, dim), (groups, value_dim)
    q, k, v = (empty(TOKENS, *x, dtype=dtype).requires_grad_() for x in shapes)
    logits = empty(heads, dtype=FULL).requires_grad_() if sinks else None
    with mock.patch.object(_triton, "is_ampere_or_later", return_value=True):
        out = attend(q, k, v, Packing([0, TOKENS]), sinks=logits, backend="triton")
    out.backward(torch.empty_like(out))

    # Decoding reads pages, and notes nothing for a backward pass.
    table = empty(16, dtype=torch.int32)
    blocks = {"queries": table, "table": table, "key_rows": None, "page_size": 16}
    logits = None if logits is None else logits.expand(TOKENS, -1)
    for queries, keys in (1, 100), (1, 1000), (17, 1000):  # the longer ones' keys are shared out
        sizes = {"count": 1, "before": 0, "after": 0, "most_queries": queries, "most_keys": keys}
        work = mock.Mock(**{"blocks.return_value": mock.Mock(**blocks, **sizes)})
        launch.decode(q, k, v, logits, work, 1.0)


def products(rows: int, dtype: torch.dtype, leaves: int = LEAVES) -> None:
    from rl_detcollective._matmul import cuda

    a, weight = empty(rows, 384 * leaves, dtype=dtype), empty(WIDTH, 384 * leaves, dtype=dtype)
    out = empty(rows, WIDTH, dtype=FULL)
    cuda.multiply(a, weight.T, out, leaves, 1)
    if rows > 64:  # the input's gradient, through a stacked gate and up projection
        cuda.multiply(a, weight.view(-1, WIDTH), out, leaves, 2)


def head_gradients(ids: int) -> None:
    """The products whose sum, or whose rows, run over the vocabulary."""
    from rl_detcollective._matmul import cuda

    grad = empty(TOKENS, ids)
    cuda.multiply(grad, empty(ids, WIDTH), empty(TOKENS, WIDTH, dtype=FULL), LEAVES, 1)
    cuda.add_products(_bins(1024), grad.T, empty(TOKENS, WIDTH), (0, 128, TOKENS))


def _bins(size: int, compact: bool = True) -> Any:
    from rl_detcollective import ExactSum

    return ExactSum((size,), compact=compact)._counts.bins


def weight_gradients(dtype: torch.dtype) -> None:
    from rl_detcollective._matmul import cuda

    grad, x = empty(TOKENS, INNER, dtype=dtype), empty(TOKENS, WIDTH, dtype=dtype)
    cuda.add_products(_bins(1024), grad.T, x, (0, 128, TOKENS))


def experts(rows_each: int) -> None:
    from rl_detcollective._matmul import cuda_groups

    rows = EXPERTS * rows_each
    x, grad = empty(rows, EXPERT_INPUT), empty(rows, EXPERT_OUTPUT)
    weights = empty(EXPERTS, EXPERT_OUTPUT, EXPERT_INPUT)
    bounds = empty(EXPERTS + 1, dtype=torch.int64)
    cuda_groups.multiply_groups(x, weights.mT, empty(*grad.shape, dtype=FULL), bounds)
    if rows_each > 64:
        cuda_groups.multiply_groups(grad, weights, empty(*x.shape, dtype=FULL), bounds)
        for sums in (empty(1024, dtype=FULL), _bins(1024)):
            cuda_groups.add_grouped_products(sums, grad.T, x, bounds, EXPERTS)


def sums() -> None:
    from rl_detcollective._bins import cuda as bins
    from rl_detcollective._tree import cuda as tree

    for dtype in (HALF, FULL):
        tree.add_tree([empty(TOKENS, WIDTH, dtype=dtype)] * 8, empty(WIDTH, dtype=dtype), True)
    for compact, dtype in ((True, FULL), (False, torch.float64)):
        total = _bins(WIDTH, compact)
        bins.add(total, empty(TOKENS, 1, WIDTH, dtype=FULL), empty(1, dtype=torch.int64))
        bins.move_up(total, empty(WIDTH, dtype=torch.uint8))
        bins.value(total, empty(WIDTH, dtype=dtype))


def layer_rows(width: int) -> None:
    from rl_megatron._model import kernels
    from rl_megatron._model.kernels import cuda

    x, gain = empty(TOKENS, width), empty(width)
    choices = empty(TOKENS // 8, 8, dtype=FULL), empty(TOKENS // 8, 8, dtype=torch.int64)
    flat = empty(1 << 16, dtype=FULL)
    with mock.patch.object(kernels, "_kernels", return_value=cuda):
        kernels.normalize(x, gain, 1e-6)
        kernels.normalize_backward(x, x, gain, 1e-6)
        kernels.gate_backward(kernels.gate(x, "silu"), x, "silu")
        kernels.combine_backward(kernels.combine(x, *choices), x, *choices)
        kernels.rotate(x.view(TOKENS, -1, 128), empty(TOKENS, 128, dtype=FULL))
        kernels.adam(flat, flat, flat, flat, kernels.AdamStep(*[0.5] * 9))
        kernels.squares(flat, 20)
        kernels.hashes(flat)


def quantised_weights() -> None:
    from rl_megatron._model.kernels.unpack_cuda import unpack

    out, bounds = empty(TOKENS, WIDTH), empty(2, dtype=torch.int64)
    for form, block, scale in ("fp8", 128, FULL), ("int8", 32, FULL), ("mxfp4", 32, torch.uint8):
        scales = empty(TOKENS, WIDTH // block, dtype=scale)
        unpack(form, out, empty(TOKENS, WIDTH, dtype=torch.uint8), scales, bounds, block, 0)


def recurrent_layer(is_delta: bool) -> None:
    """At the widths of Qwen3.5, or of Nemotron 3 Nano."""
    from rl_attention import gated_delta_rule, mamba2, short_convolution
    from rl_attention._recurrent import inputs

    def of_cuda(name: str, package: str) -> Any:
        return importlib.import_module(name.replace(".cpu", ".cuda"), package)

    groups, heads, value_dim = (16, 32, 128) if is_delta else (8, 64, 64)
    keys = empty(16, groups, 128).requires_grad_()
    gates = torch.zeros(16, heads)
    with mock.patch.object(inputs, "import_module", of_cuda):
        x = empty(16, heads * value_dim).requires_grad_()
        values = short_convolution(x, empty(x.shape[1], 4), None, [0, 16]).view(16, heads, -1)
        arguments = keys, keys, values, gates, gates
        out = (
            gated_delta_rule(*arguments, [0, 16])
            if is_delta
            else mamba2(*arguments, gates, [0, 16])
        )
        out.backward(torch.empty_like(out))


def log_probabilities(is_truncated: bool) -> None:
    from rl_ppo_fused._common.rows import Rows
    from rl_ppo_fused._log_probs import cuda

    logits, numbers, ids = empty(16, VOCABULARY), empty(16, dtype=FULL), torch.zeros(16).long()
    kept = (ids, ids) if is_truncated else (None, None)
    rows = Rows(0, 0.0, ids, numbers, numbers, ids, None, *kept)
    cuda.partials(logits, rows, is_truncated)
    cuda.gradient(logits, rows, numbers, is_truncated, logits)


def draws() -> None:
    from rl_ppo_fused._sampling import cuda
    from rl_ppo_fused._sampling.rules import SamplingRows

    logits, numbers, ids = empty(16, VOCABULARY), empty(16, dtype=FULL), torch.zeros(16).long()
    rows = SamplingRows(0, 0.0, True, ids, ids, ids, numbers, numbers, numbers.double(), ids, ids)
    cuda.choose(logits, rows, None)
    cuda.choose(logits, rows, cuda.truncate(logits, rows)[0])


def portable_functions() -> None:
    from rl_ppo_fused._portable import cuda

    for name in ("exp", "log", "log_sigmoid", "tanh", "sin"):
        cuda.evaluate(name, empty(WIDTH, dtype=FULL))


_with = functools.partial
CASES: dict[str, Callable[[], None]] = {
    "attention-128": _with(attention, 32, 8, 128, 128, HALF),  # Qwen3 and Llama 3
    "attention-64-sinks": _with(attention, 64, 8, 64, 64, HALF, sinks=True),  # gpt-oss
    "attention-256": _with(attention, 16, 8, 256, 256, HALF),  # Gemma 3 and Qwen3.5
    "attention-latent": _with(attention, 16, 16, 192, 128, HALF),  # DeepSeek-V3
    "attention-512": _with(attention, 8, 2, 512, 512, HALF),  # Gemma 4
    "attention-float32": _with(attention, 32, 8, 128, 128, FULL),
    "products": _with(products, TOKENS, HALF),
    "products-1-leaf": _with(products, TOKENS, HALF, 1),
    "products-2-leaves": _with(products, TOKENS, HALF, 2),
    "products-3-leaves": _with(products, TOKENS, HALF, 3),
    "products-16-leaves": _with(products, TOKENS, HALF, 16),
    "products-decoding": _with(products, 64, HALF),
    "products-float32": _with(products, TOKENS, FULL),
    "head-gradients": _with(head_gradients, VOCABULARY),
    "head-gradients-odd-leaves": _with(head_gradients, 49_160),  # Granite 3's, padded to 8 leaves
    "weight-gradients": _with(weight_gradients, HALF),
    "weight-gradients-float32": _with(weight_gradients, FULL),
    "experts": _with(experts, 128),
    "experts-decoding": _with(experts, 4),
    "sums": sums,
    "layer-rows": _with(layer_rows, WIDTH),
    "layer-rows-wide": _with(layer_rows, 7168),  # DeepSeek-V3
    "quantised-weights": quantised_weights,
    "delta-rule": _with(recurrent_layer, True),
    "mamba-2": _with(recurrent_layer, False),
    "log-probabilities": _with(log_probabilities, False),
    "log-probabilities-truncated": _with(log_probabilities, True),
    "draws": draws,
    "portable-functions": portable_functions,
}
