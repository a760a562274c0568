"""Multi-head latent attention, as in DeepSeek-V3."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import KVPages
from rl_megatron._families.blocks.layers import RMSNorm, Sequential
from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.blocks.rotary import Rotary

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops

_NORM_EPS = 1e-6  # of the latents' norms, whatever the config says of the others


class LatentAttention(Block):
    """Each head's key and value come from one narrow latent, and all share one rotated key.

    Training and decoding both expand the latent into heads, so that they round alike. The cache
    therefore holds every head's key and value, and TP cuts it by heads.

    Args:
        config: With the keys that `transformers` has for DeepSeek-V3.
        prefix: Of the tensors' names, such as `"model.layers.0.self_attn."`.
    """

    returns_new_tensor = True

    def __init__(self, config: Any, prefix: str) -> None:
        from transformers.modeling_rope_utils import yarn_apply_mscale

        width, heads = config.hidden_size, config.num_attention_heads
        self.rotated = config.qk_rope_head_dim
        self.unrotated = config.qk_nope_head_dim
        self.value_dim = config.v_head_dim
        self.is_interleaved = bool(config.rope_interleave)
        head_dim = self.rotated + self.unrotated
        if self.value_dim > head_dim:
            raise InputError(f"v_head_dim = {self.value_dim} is above the keys' {head_dim}")

        def linear(name: str, *sizes: Any, may_have_bias: bool = False) -> Linear:
            bias = f"{prefix}{name}.bias" if may_have_bias and config.attention_bias else None
            return Linear(f"{prefix}{name}.weight", *sizes, bias=bias)

        self.query: Block = linear("q_proj", width, heads * head_dim, "column")
        if rank := config.q_lora_rank:
            self.query = Sequential(
                linear("q_a_proj", width, rank, "replicated", may_have_bias=True),
                RMSNorm(prefix + "q_a_layernorm.weight", rank, _NORM_EPS),
                linear("q_b_proj", rank, heads * head_dim, "column"),
            )
        rank = config.kv_lora_rank
        self.compress = linear(
            "kv_a_proj_with_mqa", width, rank + self.rotated, "replicated", may_have_bias=True
        )
        self.expand = Sequential(
            RMSNorm(prefix + "kv_a_layernorm.weight", rank, _NORM_EPS),
            linear("kv_b_proj", rank, heads * (self.unrotated + self.value_dim), "column"),
        )
        self.output = linear("o_proj", heads * self.value_dim, width, "row", may_have_bias=True)
        self.pages = KVPages(heads, heads, head_dim)
        self.rotary = Rotary.from_config(config, self.rotated)
        self.scale = yarn_apply_mscale(config.rope_parameters, head_dim**-0.5)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        import torch

        heads = self.pages.heads // ops.tp
        q = self.query.forward(x, ops).unflatten(1, (heads, -1))
        q_plain, q_rotated = q.split([self.unrotated, self.rotated], 2)
        compressed = ops.linear(self.compress, x)
        latent, shared_key = compressed.split([compressed.shape[1] - self.rotated, self.rotated], 1)
        kv = self.expand.forward(latent, ops).unflatten(1, (heads, -1))
        k_plain, v = kv.split([self.unrotated, self.value_dim], 2)
        k_rotated = ops.share_out(self._in_halves(shared_key), self.pages.heads)
        q = torch.cat([q_plain, ops.rotate(self.rotary, self._in_halves(q_rotated))], 2)
        k = torch.cat([k_plain, ops.rotate(self.rotary, k_rotated.unflatten(1, (heads, -1)))], 2)
        if v.requires_grad:
            v = v.contiguous()  # a view would keep the keys twice until the backward pass
        return ops.linear(self.output, ops.attend(self.pages, q, k, v, self.scale).flatten(1))

    def _in_halves(self, x: Tensor) -> Tensor:
        """`rotate` pairs a head's two halves. One reordering of both sides changes no score."""
        return x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.is_interleaved else x

    def activations(self, tp: int) -> int:
        per_head = 2 * (self.pages.head_dim + self.value_dim)  # query, key, value and output
        return self.compress.inputs + 4 * self.compress.outputs[0] + self.pages.heads * per_head
