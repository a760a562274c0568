"""Every sum that the layers take, in whatever order is fastest. `exact.py` fixes the orders.

Parameter gradients go straight into Megatron's float32 `main_grad`, so autograd never holds a
weight-sized temporary.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from rl_detcollective import add_grouped_products, grouped_matmul, matmul
from rl_megatron._dist.ranks import Ranks
from rl_megatron._model.collectives import (
    Pending,
    all_reduce_,
    start_all_gather,
    start_reduce_scatter,
)
from rl_megatron._model.weights import Weight
from rl_ppo_fused import FixedOrder
from rl_ppo_fused._runtime.threads import recorder

Chunks = Sequence[slice]
# Up to this many rows, as in decoding, `matmul` is faster than a CPU's BLAS.
FEW_ROWS = 64


def main_grad(param: nn.Parameter) -> Tensor:
    return vars(param)["main_grad"]


def widened(x: Tensor) -> Tensor:
    """A product's operand. Most CPUs multiply bfloat16 matrices ten times slower than float32."""
    return x if x.is_cuda else x.float()


def owned_gradients(weights: Sequence[Weight], ranks: Ranks) -> list[Tensor]:
    """Flat pieces that, over all ranks, hold each element of the summed gradient once."""
    counted = (weight for weight in weights if weight.is_counted_here(ranks))
    pieces = (main_grad(weight.param).view(-1)[weight.owned] for weight in counted)
    return [piece for piece in pieces if len(piece)]


class Arithmetic:
    exact_chunk: int | None = None
    paired = False  # whether rl-detcollective's products use AVX-512's bfloat16 instruction

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        # Told of each weight whose gradient has had one more micro-batch's product added.
        self.after_product: Callable[[nn.Parameter], None] = lambda _: None

    def product(self, a: Tensor, b: Tensor, parts: int = 0) -> Tensor:
        """`a @ b`, perhaps in float32. With `parts`, TP has cut the inner sum."""
        if a.is_cpu and len(a) <= FEW_ROWS:
            return matmul(a, b, dtype=self.result_dtype(a, parts))
        return widened(a) @ widened(b)

    def product_into(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        """On CUDA, `product` straight into some rows of a larger result."""
        torch.mm(a, b, out=out)

    def result_dtype(self, a: Tensor, parts: int) -> torch.dtype:
        """A product is rounded as it is stored, unless it is yet to be summed over TP."""
        return torch.float32 if parts and self.ranks.tp.size() > 1 else a.dtype

    def grouped_product(self, a: Tensor, b: Tensor, bounds: Tensor) -> Tensor:
        """`product` for each of a rank's experts, over its own run of rows."""
        # A `FixedDispatch` leaves rows unused, which a CPU's product takes only in a recording.
        if a.is_cpu and recorder() is None and (unused := len(a) - int(bounds[-1])):
            return F.pad(self.grouped_product(a[:-unused], b, bounds), (0, 0, 0, unused))
        return grouped_matmul(a, b, bounds, dtype=a.dtype, paired=self.paired)

    def head_order(self, weight: nn.Parameter, bounds: Sequence[int]) -> FixedOrder | None:
        """How rl-ppo-fused is to take the output layer's sums. The sampler gives no bounds."""
        if weight.is_cpu and not bounds:
            return FixedOrder((), self.ranks.tp.size(), product=matmul)
        return None

    def add_outer(self, param: nn.Parameter, left: Tensor, right: Tensor, chunks: Chunks) -> None:
        """Add `left.T @ right` to a matrix's gradient."""
        left, right = widened(left).T, widened(right)
        grad = main_grad(param)
        if left.dtype == grad.dtype:
            grad.addmm_(left, right)
        else:
            torch.addmm(grad, left, right, out_dtype=grad.dtype, out=grad)

    def add_groups(self, param: nn.Parameter, left: Tensor, right: Tensor, bounds: Tensor) -> None:
        """`add_outer` for each of a rank's experts, over its own run of rows."""
        add_grouped_products(main_grad(param), left.T, right, bounds, paired=self.paired)

    def add_rows(self, param: nn.Parameter, terms: Tensor) -> None:
        """Add each row of `terms` to a vector's gradient."""
        main_grad(param).add_(terms.sum(0, dtype=torch.float32))

    def add_lookups(self, param: nn.Parameter, rows: Tensor, terms: Tensor, chunks: Chunks) -> None:
        """Add each term to its row of an embedding's gradient, if this rank holds that row."""
        nearest = rows.clamp(0, len(param) - 1)
        held = terms.float().masked_fill((nearest != rows)[:, None], 0)
        main_grad(param).index_add_(0, nearest, held)

    def gather_tokens(self, share: Tensor) -> Tensor:
        return share if self.ranks.tp.size() == 1 else self.start_gather(share, overlap=False)()

    def start_gather(self, share: Tensor, overlap: bool = True) -> Pending:
        """`gather_tokens`. With `overlap`, it runs beside whatever is launched until it is read."""
        return start_all_gather(share, self.ranks.tp, overlap)

    def scatter_tokens(self, partial: Tensor) -> Tensor:
        """The sum over TP ranks, for this rank's share of the tokens."""
        if self.ranks.tp.size() == 1:
            return partial
        return self.start_scatter(partial, overlap=False)()

    def start_scatter(self, partial: Tensor, overlap: bool = True) -> Pending:
        """`scatter_tokens`, as `start_gather` is `gather_tokens`."""
        return start_reduce_scatter(partial, self.ranks.tp, overlap)

    def reduce(
        self,
        weight: Weight,
        group: dist.ProcessGroup,
        sizes: Sequence[int] | None = None,
        most_terms: int | None = None,
    ) -> None:
        """Add up the group's gradients. With `sizes`, a rank needs only its share of elements."""
        grad = main_grad(weight.param).view(-1)
        # A CPU's whole sum in shared memory is faster than gloo's sums of the shares.
        if sizes is None or grad.is_cpu:
            all_reduce_(grad, group)
            return
        # Megatron cuts its whole buffer evenly, so a weight's shares are unequal, or empty.
        for rank, share in enumerate(grad.split(list(sizes))):
            if len(share):
                dist.reduce(share, group=group, group_dst=rank)

    def keep_owned(self, weight: Weight) -> None:
        """After `reduce` over the replicas, forget the elements that another of them owns."""
        grad = main_grad(weight.param).view(-1)
        grad[: weight.owned.start] = grad[weight.owned.stop :] = 0

    def forget_gradients(self) -> None:
        """Drop what is kept beside `main_grad` of a gradient that was never settled."""
        return

    def settle(self, weight: Weight) -> None:
        """Leave the gradient in `main_grad`, as float32."""
        return

    def gradient_norm(self, weights: Sequence[Weight]) -> float:
        total = torch.zeros((), dtype=torch.float64, device=self.ranks.device)
        for owned in owned_gradients(weights, self.ranks):
            # One long float32 sum, as in Megatron's own norm, loses several digits on a CPU.
            for piece in owned.split(1 << (26 if owned.is_cuda else 16)):
                total += piece @ piece
        dist.all_reduce(total)
        return math.sqrt(total.item())
