"""Megatron's `GPTModel` for a Hugging Face config, one per virtual pipeline stage."""

import torch

from rl_megatron._config import TrainerConfig
from rl_megatron._dist import cpu
from rl_megatron._dist.megatron import (
    GPTModel,
    ModuleSpec,
    TransformerBlockSubmodules,
    TransformerConfig,
)
from rl_megatron._dist.ranks import Ranks
from rl_megatron._families.generic import GenericModel
from rl_megatron._families.layouts import stage_layers
from rl_megatron._families.spec import ModelSpec
from rl_megatron._model.generic import GenericModule
from rl_megatron._model.modules import HeadModule, InputModule, LayerModule
from rl_megatron._model.ops import Binding


def build_stages(binding: Binding, config: TrainerConfig, *, critic: bool) -> list[GPTModel]:
    """This rank's stages, with their weights still to be loaded."""
    spec = binding.spec
    layout = config.layout
    ranks = binding.arithmetic.ranks
    megatron = _megatron_config(spec, config, ranks)
    numbers = stage_layers(spec, layout)
    stages = []
    for virtual, own in enumerate(numbers[ranks.pp.rank() :: layout.pp]):
        layers = [
            ModuleSpec(
                LayerModule, {"block": spec.model.layers[at], "binding": binding, "number": at}
            )
            for at in own
        ]
        with cpu.cuda_tensor_methods():
            stage = GPTModel(
                megatron,
                TransformerBlockSubmodules(layers, layer_norm=None),  # that is part of the head
                vocab_size=layout.tp,  # for Megatron's own tables, which are replaced below
                max_sequence_length=spec.context_length,
                pre_process=own is numbers[0],
                post_process=own is numbers[-1],
                position_embedding_type="none",  # Megatron's own assumes padded zigzag chunks
                vp_stage=virtual if layout.vpp > 1 else None,
            )
        _replace_ends(stage, binding, critic, layout.recompute)
        stages.append(stage)
    return stages


def _replace_ends(stage: GPTModel, binding: Binding, is_critic: bool, recompute: bool) -> None:
    model = binding.spec.model
    value_head = binding.spec.value_head(critic=is_critic)
    if isinstance(model, GenericModel):
        stage.embedding = GenericModule(model, binding, recompute)
    elif stage.pre_process:
        stage.embedding = InputModule(model.input, binding)
    if stage.post_process:
        stage.output_layer = HeadModule(value_head or model.head, binding)
        if value_head is None:
            stage.output_layer.weight = binding.bind_weight(model.output).param
    if model.head.tied and value_head is None and stage.pre_process != stage.post_process:
        # The first and the last stage each hold the table, and add up their gradients of it.
        table = binding.weights[model.output]
        table.is_tied_across_stages = True
        table.is_tied_copy = stage.post_process


def _megatron_config(spec: ModelSpec, config: TrainerConfig, ranks: Ranks) -> TransformerConfig:
    layout, dtype = config.layout, getattr(torch, config.dtype)
    recompute = {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    }
    return TransformerConfig(
        # Our layers know their own numbers and shapes, so these need only pass Megatron's checks.
        num_layers=layout.pp * layout.vpp * len(stage_layers(spec, layout)[0]),
        num_attention_heads=layout.tp,
        hidden_size=spec.width,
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
