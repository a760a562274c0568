"""SDPA on one tile, `[batch, heads, tokens, head_dim]`, with its backward as a plain function."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ._backend import Queries

LINE = 16  # floats in a cache line

Mask = tuple[bool, Tensor | None]


class FusedCpu:
    """The kernel behind SDPA on the CPU, called directly to get its log-sum-exp."""

    @staticmethod
    def is_fused(q: Tensor) -> bool:
        return True

    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            q, k, v, 0.0, mask[0], attn_mask=mask[1], scale=scale
        )

    @staticmethod
    def backward(
        queries: Queries, k: Tensor, v: Tensor, mask: Mask, scale: float
    ) -> Sequence[Tensor]:
        q, out, d_out, lse = queries
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            d_out, q, k, v, out, lse, 0.0, mask[0], attn_mask=mask[1], scale=scale
        )


class BalancedCpu(FusedCpu):
    """The backward kernel has a task for each key-value head, which may leave threads idle.

    Then the keys are broadcast, which makes each query head a task but needs a sum afterwards.
    """

    @staticmethod
    def backward(
        queries: Queries, k: Tensor, v: Tensor, mask: Mask, scale: float
    ) -> Sequence[Tensor]:
        (batch, groups), heads = k.shape[:2], queries.q.shape[1]
        threads = torch.get_num_threads()
        turns_by_group = -(-batch * groups // threads) * (heads // groups)
        turns_by_head = -(-batch * heads // threads)
        if turns_by_group <= 1.15 * turns_by_head:
            return FusedCpu.backward(queries, k, v, mask, scale)
        spread = Queries(*(x.unflatten(1, (groups, -1)).flatten(0, 1) for x in queries))
        each_k, each_v = (
            x.flatten(0, 1)[:, None].expand(-1, heads // groups, -1, -1) for x in (k, v)
        )
        dq, dk, dv = FusedCpu.backward(spread, each_k, each_v, mask, scale)
        return dq.reshape(queries.q.shape), dk.sum(1).view(k.shape), dv.sum(1).view(v.shape)


class Portable:
    """Public SDPA, for any device. It hides its log-sum-exp, so the backward runs it again."""

    @staticmethod
    def is_fused(q: Tensor) -> bool:
        """Whether SDPA has a kernel for `[tokens, heads, head_dim]` that stores no scores."""
        tile = q.transpose(0, 1)[None]
        call = torch.backends.cuda.SDPAParams(tile, tile, tile, None, 0.0, False, False)
        return q.is_cuda and torch.backends.cuda.can_use_efficient_attention(call)

    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
        causal, bias = mask
        # Fused GPU kernels need an aligned mask, which a view of the band is not.
        bias = None if bias is None else bias.clone()
        if (repeats := q.shape[1] // k.shape[1]) > 1:
            # With `enable_gqa`, float32 or a mask gets the kernel that stores every score.
            k, v = (x.repeat_interleave(repeats, 1) for x in (k, v))
        out = F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=scale)
        return out, out.new_zeros(out.shape[:-1])

    @staticmethod
    def backward(
        queries: Queries, k: Tensor, v: Tensor, mask: Mask, scale: float
    ) -> Sequence[Tensor]:
        with torch.enable_grad():
            q, k, v = (x.detach().requires_grad_() for x in (queries.q, k, v))
            return torch.autograd.grad(
                Portable.forward(q, k, v, mask, scale)[0], (q, k, v), queries.d_out
            )
