"""SDPA on one tile, `[batch, heads, tokens, head_dim]`, with its backward as a plain function."""

import torch
import torch.nn.functional as F
from torch import Tensor

LINE = 16  # floats in a cache line

Mask = tuple[bool, Tensor | None]


class FusedCpu:
    """The kernel behind SDPA on the CPU, called directly to get its log-sum-exp."""

    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            q, k, v, 0.0, mask[0], attn_mask=mask[1], scale=scale
        )

    @staticmethod
    def backward(
        q: Tensor,
        out: Tensor,
        d_out: Tensor,
        lse: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Mask,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            d_out, q, k, v, out, lse, 0.0, mask[0], attn_mask=mask[1], scale=scale
        )


class Portable:
    """Public SDPA, for any device. It hides its log-sum-exp, so the backward runs it again."""

    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
        causal, bias = mask
        # Fused GPU kernels need an aligned mask, which a view of the band is not.
        bias = None if bias is None else bias.clone()
        out = F.scaled_dot_product_attention(
            q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        return out, out.new_zeros(out.shape[:-1])

    @staticmethod
    def backward(
        q: Tensor,
        out: Tensor,
        d_out: Tensor,
        lse: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Mask,
        scale: float,
    ) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
            return torch.autograd.grad(Portable.forward(q, k, v, mask, scale)[0], (q, k, v), d_out)
