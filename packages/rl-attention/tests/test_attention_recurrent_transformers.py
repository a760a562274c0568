"""Stock hybrid models on a tree, against the same models on each sample alone."""

import copy

import pytest
import torch
from attention_reference import Trees

from rl_attention import Packing, use_in_transformers

transformers = pytest.importorskip("transformers")

SHAPE = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "head_dim": 8}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DELTA = SHAPE | LAYERS | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
EXPERTS |= {"shared_expert_intermediate_size": 8}
MODELS = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS,
    "qwen3_next": DELTA | EXPERTS,
    "nemotron_h": SHAPE
    | {"hybrid_override_pattern": "M*-", "mamba_num_heads": 4, "mamba_head_dim": 6}
    | {"n_groups": 2, "ssm_state_size": 8, "chunk_size": 8},
    "granitemoehybrid": SHAPE
    | LAYERS
    | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "num_local_experts": 0},
}
SAMPLES = [[3, 4, 5, 6, 7, 8, 9], [3, 4, 5, 10, 11], [3, 12], [13, 14, 15]]


def make_model(kind, options):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("kind", MODELS)
def test_a_tree_has_the_logits_and_gradients_of_its_samples(kind):
    stock = make_model(kind, MODELS[kind])
    for name, param in stock.named_parameters():
        if name.endswith("A_log"):
            param.data.uniform_(-4, -1)  # or nothing would be remembered
    ours = copy.deepcopy(stock)
    use_in_transformers(ours)
    trees = Trees(SAMPLES)
    tokens = torch.zeros(sum(trees.lengths), dtype=torch.long)
    tokens[trees.rows] = torch.tensor([token for sample in SAMPLES for token in sample])
    packing = Packing([0, len(tokens)], subtree_ends=trees.ends)

    found = ours(input_ids=tokens[None], packing=packing).logits[0, trees.rows]
    expected = torch.cat([stock(torch.tensor([x]), use_cache=False).logits[0] for x in SAMPLES])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    for logits in (found, expected):
        logits.logsumexp(1).sum().backward()
    for (name, param), other in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert (param.grad - other.grad).norm() <= 1e-3 * other.grad.norm() + 1e-6, name

    prompt = torch.tensor(SAMPLES[:1])
    answers = [x.eval().generate(prompt, max_new_tokens=4, do_sample=False) for x in (ours, stock)]
    assert torch.equal(*answers)


def test_a_recurrent_layer_that_we_do_not_compute_is_refused():
    model = make_model("qwen3_next", MODELS["qwen3_next"] | {"hidden_act": "gelu"})
    with pytest.raises(ValueError, match="linear_attention cannot follow a Packing"):
        use_in_transformers(model)
