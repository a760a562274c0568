"""A tiny random model of each family, with every option that sets the family apart switched on."""

import functools

import torch
from megatron_fixtures import MODELS, make_samples
from transformers import AutoModelForCausalLM

import rl_megatron
from rl_megatron import Request, Sample
from rl_megatron._commands.digests import digest_state
from rl_megatron._logs.metrics import depends_on_machine

SHAPE = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts_per_tok": 3, "intermediate_size": 20}
SCALES = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
DENSE = {
    "llama_biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 11}),
    "granite": ("granite", SCALES | {"tie_word_embeddings": True}),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 8,
            "query_pre_attn_scalar": 20,
            "sliding_window": 7,
            "sliding_window_pattern": 2,
            "final_logit_softcapping": 4.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "olmo2": ("olmo2", {}),
    "phi3": (
        "phi3",
        {
            "sliding_window": 19,
            "max_position_embeddings": 1024,
            "original_max_position_embeddings": 256,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5],
                "long_factor": [9.0] * 6,
            },
        },
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "bos_token_id": 1}),
}
MIXTURES = {
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 20,
            "mlp_only_layers": [1],
        },
    ),
    "mixtral": ("mixtral", EXPERTS | {"num_local_experts": 4, "sliding_window": 30}),
    "granitemoe": (
        "granitemoe",
        EXPERTS | SCALES | {"num_local_experts": 12, "tie_word_embeddings": True},
    ),
}
MODELS.update({name: (kind, SHAPE | x) for name, (kind, x) in (DENSE | MIXTURES).items()})

# At a rate and an epsilon of 1, Adam's first step is `g / (|g| + 1)`, which shows the gradient.
SHOWS_GRADIENT = {"lr": 1.0, "eps": 1.0, "max_grad_norm": 0}
PROMPTS = [[5, 9, 200, 31] * 6, [7]]


def update_and_save(config, folder):
    """Log-probabilities and greedy answers before the update, and its metrics."""
    trainer, samples = rl_megatron.Trainer(config), make_samples()
    log_probs = [each.cpu() for each in trainer.log_probs(samples)]
    answers = trainer.sample([Request(prompt, [0], 12, 0, 1) for prompt in PROMPTS])
    metrics = trainer.update(samples)
    trainer.save_model(folder)
    return log_probs, [list(answer.tokens) for (answer,) in answers], metrics


def digest(config):
    """Of an update, of answers drawn after it, and of an update that leaves ranks empty."""
    trainer = rl_megatron.Trainer(config)
    metrics = [trainer.update(make_samples())]
    requests = [Request(prompt, [1, 2], 9, 1.0, 1.0) for prompt in PROMPTS[:1]]
    answers = trainer.sample(requests)[0]
    drawn = [
        Sample(PROMPTS[0] + list(x.tokens), len(x.tokens), reward, 0, rollout_log_probs=x.log_probs)
        for reward, x in enumerate(answers)
    ]
    metrics.append(trainer.update(drawn))
    assert metrics[1]["sampler_gap"] == 0
    logged = [{key: row[key] for key in row if not depends_on_machine(key)} for row in metrics]
    return digest_state(trainer) | {"metrics": logged, "answers": [x.tokens for x in drawn]}


@functools.cache
def greedy_answers(folder):
    model, options = AutoModelForCausalLM.from_pretrained(folder), {"max_new_tokens": 12}
    whole = (model.generate(torch.tensor([x]), do_sample=False, **options)[0] for x in PROMPTS)
    return [tokens[len(prompt) :].tolist() for tokens, prompt in zip(whole, PROMPTS, strict=True)]


def assert_same_changes(found, expected, start, bound=2e-4):
    """Each tensor has moved as the reference's has."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        limit = bound * (tensor - start[name]).norm() + 2e-7 * tensor.norm()
        assert (found[name] - tensor).norm() <= limit, name


def load_weights(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return {name: param.detach() for name, param in model.named_parameters()}
