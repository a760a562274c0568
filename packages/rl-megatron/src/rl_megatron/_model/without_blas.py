"""The default mode on processors where rl-detcollective's product is faster than torch's."""

from collections.abc import Sequence

import torch
from numba.core.registry import cpu_target
from torch import Tensor, nn

from rl_detcollective import add_grouped_products, matmul
from rl_megatron._model.arithmetic import Arithmetic, Chunks, main_grad
from rl_ppo_fused import FixedOrder

_TILE_STEP = 64  # the head's tiles of tokens are multiples of this


def is_blas_slow() -> bool:
    """On AMD's processors MKL leaves AVX-512 unused, and so reaches half of their speed."""
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    is_amd = "+sse4a" in features  # no other maker has it
    return is_amd and "+avx512f" in features and torch.backends.mkl.is_available()


class ArithmeticWithoutBlas(Arithmetic):
    def product(self, a: Tensor, b: Tensor, parts: int = 0) -> Tensor:
        return matmul(a, b)

    def head_order(self, weight: nn.Parameter, bounds: Sequence[int]) -> FixedOrder:
        def add(grad_logits: Tensor, hidden: Tensor, _: list[int]) -> None:
            self.add_outer(weight, grad_logits, hidden, ())

        tokens = max(bounds, default=0)
        edges = [*range(0, tokens, _TILE_STEP), tokens]
        return FixedOrder(edges, self.ranks.tp.size(), product=matmul, add_weight_product=add)

    def add_outer(self, param: nn.Parameter, left: Tensor, right: Tensor, chunks: Chunks) -> None:
        add_grouped_products(main_grad(param)[None], left.T, right, torch.tensor([0, len(left)]))
