"""The default mode on processors where some other product is faster than a float32 BLAS's."""

import functools
from collections.abc import Callable, Sequence

import torch
from numba.core.registry import cpu_target
from torch import Tensor, nn

from rl_detcollective import add_grouped_products, matmul
from rl_megatron._model.arithmetic import FEW_ROWS, Arithmetic, Chunks, main_grad
from rl_ppo_fused import FixedOrder

_TILE_STEP = 64  # the head's tiles of tokens are multiples of this


def _has(feature: str) -> bool:
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def is_blas_slow() -> bool:
    """On AMD's processors MKL leaves AVX-512 unused, and so reaches half of their speed."""
    is_amd = _has("sse4a")  # no other maker has it
    return is_amd and _has("avx512f") and torch.backends.mkl.is_available()


def has_amx() -> bool:
    """Whether torch multiplies bfloat16 matrices on Intel's tile unit here."""
    # A kernel or a hypervisor may withhold the unit from a processor that has it.
    return _has("amx-bf16") and torch.backends.mkldnn.is_available() and torch.cpu._init_amx()  # noqa: SLF001


class ArithmeticWithoutBlas(Arithmetic):
    """rl-detcollective's product. From Zen 4 on, bfloat16 in pairs is twice as fast as float32."""

    paired = True

    def product(self, a: Tensor, b: Tensor, parts: int = 0) -> Tensor:
        return matmul(a, b, dtype=self.result_dtype(a, parts), paired=self.paired)

    def head_order(self, weight: nn.Parameter, bounds: Sequence[int]) -> FixedOrder:
        return _head_order(self, weight, bounds, functools.partial(matmul, paired=self.paired))

    def add_outer(self, param: nn.Parameter, left: Tensor, right: Tensor, chunks: Chunks) -> None:
        bounds = torch.tensor([0, len(left)])
        add_grouped_products(main_grad(param)[None], left.T, right, bounds, paired=self.paired)


class AmxArithmetic(Arithmetic):
    """torch's bfloat16 product. It rounds its results, as under `torch.autocast`."""

    def product(self, a: Tensor, b: Tensor, parts: int = 0) -> Tensor:
        is_native = len(a) > FEW_ROWS and a.dtype == b.dtype == torch.bfloat16
        return a @ b if is_native else super().product(a, b, parts)

    def head_order(self, weight: nn.Parameter, bounds: Sequence[int]) -> FixedOrder:
        def product(a: Tensor, b: Tensor, *, out: Tensor, leaves: int = 1) -> Tensor:
            # Logits are not rounded, or the trainer's would be far from the sampler's.
            is_for_gradient = b.stride() == weight.stride() and b.shape == weight.shape
            return out.copy_(a @ b) if is_for_gradient else matmul(a, b, out=out)

        return _head_order(self, weight, bounds, product)

    def add_outer(self, param: nn.Parameter, left: Tensor, right: Tensor, chunks: Chunks) -> None:
        main_grad(param).add_(left.T @ right)


def _head_order(
    arithmetic: Arithmetic,
    weight: nn.Parameter,
    bounds: Sequence[int],
    product: Callable[..., Tensor],
) -> FixedOrder:
    """No order is wanted, but this is how rl-ppo-fused is given other products."""

    def add(grad_logits: Tensor, hidden: Tensor, _: list[int]) -> None:
        arithmetic.add_outer(weight, grad_logits, hidden, ())

    tokens = max(bounds, default=0)
    edges = [*range(0, tokens, _TILE_STEP), tokens]
    return FixedOrder(edges, arithmetic.ranks.tp.size(), product=product, add_weight_product=add)
