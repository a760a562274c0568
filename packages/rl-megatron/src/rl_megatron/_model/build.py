"""Megatron's `GPTModel` for a Hugging Face config, one per virtual pipeline stage."""

from typing import Any

import torch

from rl_megatron._config import TrainerConfig
from rl_megatron._dist import cpu
from rl_megatron._dist.megatron import (
    AttnMaskType,
    GPTModel,
    ModuleSpec,
    SelfAttention,
    SelfAttentionSubmodules,
    TransformerBlockSubmodules,
    TransformerConfig,
    TransformerLayer,
    TransformerLayerSubmodules,
    get_bias_dropout_add,
)
from rl_megatron._dist.ranks import Ranks
from rl_megatron._families.spec import ModelSpec
from rl_megatron._model import layers


def build_stages(
    spec: ModelSpec, config: TrainerConfig, ranks: Ranks, context: layers.Context, *, critic: bool
) -> list[GPTModel]:
    """This rank's stages, with their weights still to be loaded."""
    layout, megatron = config.layout, _megatron_config(spec, config, ranks)
    megatron.context = context
    depth = spec.layers // (layout.pp * layout.vpp)
    stages = []
    for virtual in range(layout.vpp):
        position = virtual * layout.pp + ranks.pp.rank()
        with cpu.cuda_tensor_methods():
            stage = GPTModel(
                megatron,
                TransformerBlockSubmodules([_layer_spec(spec)] * depth, layers.RMSNorm),
                vocab_size=spec.padded_vocab,
                max_sequence_length=spec.context_length,
                pre_process=position == 0,
                post_process=position == layout.pp * layout.vpp - 1,
                share_embeddings_and_output_weights=spec.tied and not critic,
                position_embedding_type="none",  # Megatron's own assumes padded zigzag chunks
                vp_stage=virtual if layout.vpp > 1 else None,
            )
        if stage.pre_process:
            stage.embedding = layers.Embedding(megatron, stage.embedding.word_embeddings)
        if stage.post_process:
            head = stage.output_layer.weight
            stage.output_layer = layers.ValueHead(megatron) if critic else layers.PolicyHead(head)
        for layer in stage.decoder.layers:
            layer.register_forward_pre_hook(_select_row, with_kwargs=True)
        stages.append(stage)
    return stages


def _select_row(layer: TransformerLayer, _args: Any, kwargs: dict[str, Any]) -> None:
    """A recomputed layer runs after later micro-batches have started, so it brings its own row."""
    layer.config.context.row = kwargs["packed_seq_params"].row


def _megatron_config(spec: ModelSpec, config: TrainerConfig, ranks: Ranks) -> TransformerConfig:
    layout, dtype = config.layout, getattr(torch, config.dtype)
    recompute = {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    }
    return TransformerConfig(
        num_layers=spec.layers,
        hidden_size=spec.width,
        ffn_hidden_size=spec.mlp_width,
        num_attention_heads=spec.heads,
        num_query_groups=spec.kv_heads,
        kv_channels=spec.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=spec.norm_eps,
        qk_layernorm=spec.has("query_norm"),
        add_bias_linear=False,
        add_qkv_bias=spec.has("query_bias"),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        use_cpu_initialization=ranks.device.type == "cpu",
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=layout.tp > 1,
        context_parallel_size=layout.cp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable lengths demand it, even of a dense model
        # Batched exchanges confuse the two directions on gloo when both lead to the same rank.
        batch_p2p_comm=False,
        overlap_p2p_comm=layout.vpp > 1,
        # Token weights already hold the average; this stops the schedule and DDP from dividing.
        calculate_per_token_loss=True,
        **(recompute if layout.recompute else {}),
    )


def _layer_spec(spec: ModelSpec) -> ModuleSpec:
    head_norm = layers.RMSNorm if spec.has("query_norm") else None
    attention = SelfAttentionSubmodules(
        linear_qkv=layers.QueryKeyValue,
        core_attention=layers.PackedAttention,
        linear_proj=layers.AttentionOutput,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    return ModuleSpec(
        TransformerLayer,
        submodules=TransformerLayerSubmodules(
            input_layernorm=layers.RMSNorm,
            self_attention=ModuleSpec(
                SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention
            ),
            self_attn_bda=get_bias_dropout_add,
            pre_mlp_layernorm=layers.RMSNorm,
            mlp=layers.GatedMLP,
            mlp_bda=get_bias_dropout_add,
        ),
    )
