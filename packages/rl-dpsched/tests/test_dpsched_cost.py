from dataclasses import replace

import pytest
from dpsched_workloads import QWEN3_8B, flops

from rl_dpsched import CostModel

SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 100,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 16},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {**EXPERTS, "num_experts": 8, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "qwen2_moe": {**EXPERTS, "num_experts": 8, "shared_expert_intermediate_size": 40},
    "deepseek_v3": {
        **EXPERTS,
        "n_routed_experts": 8,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 12,
        "q_lora_rank": 20,
    },
}


@pytest.mark.parametrize("length", [0, 1, 777, 131072])
def test_dense_flops_follow_the_formula(length):
    assert QWEN3_8B(length) == flops(length)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_cost_per_token_is_twice_the_weights_that_transformers_uses(family):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **SHAPE, **FAMILIES[family])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    used = sum(
        weight.numel() * 2 // 8 if ".experts." in name else weight.numel()
        for name, weight in model.named_parameters(remove_duplicate=False)
        if weight.ndim > 1 and "embed_tokens" not in name and not name.endswith("gate.weight")
    )
    cost = CostModel.from_hf_config(config)
    # For a * n + b * n * n, this is 2 * a.
    assert 4 * cost(1) - cost(2) == 2 * 2 * used


@pytest.mark.parametrize("length", [5, 8, 9, 50])
def test_a_window_saves_the_pairs_that_it_hides(length):
    sliding = replace(QWEN3_8B, sliding_window=8, sliding_layers=10)
    # A pair exactly on the window's edge counts as half, like the causal diagonal.
    distances = [query - key for query in range(length) for key in range(query)]
    hidden = sum(d > 8 for d in distances) + distances.count(8) / 2
    assert QWEN3_8B(length) - sliding(length) == 10 * 4 * 4096 * hidden


@pytest.mark.parametrize(
    ("fields", "layers"),
    [
        ({}, 6),
        ({"use_sliding_window": False, "max_window_layers": 2}, None),
        ({"use_sliding_window": True, "max_window_layers": 2}, 4),
        ({"layer_types": ["sliding_attention"] + ["full_attention"] * 5}, 1),
        ({"model_type": "gemma2"}, 3),
        ({"sliding_window_pattern": 6}, 5),
    ],
)
def test_sliding_layers_are_counted(fields, layers):
    config = SHAPE | {"sliding_window": 8} | fields
    assert CostModel.from_hf_config(config).sliding_layers == layers
    assert CostModel.from_hf_config({"text_config": config}).sliding_layers == layers


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": None}, "config has no hidden_size"),
        ({"vocab_size": "many"}, "config's vocab_size must be an integer"),
        ({"num_experts": 8}, "config has no num_experts_per_tok"),
        ({"layer_types": ["linear_attention"] * 6}, "'linear_attention'"),
    ],
)
def test_a_bad_config_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CostModel.from_hf_config(SHAPE | change)


@pytest.mark.parametrize(
    "change", [{"num_heads": 0}, {"moe_layers": 37}, {"moe_layers": 1}, {"sliding_layers": 1}]
)
def test_a_bad_shape_is_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        replace(QWEN3_8B, **change)
