"""A few tiny exact runs, and the digests that they have on every machine.

As a script it makes them on this machine's device, and exits with 1 if a digest differs.
"""

import argparse
import dataclasses
import hashlib
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

from rl_megatron import Request, Sample, Trainer, TrainerConfig

# Never edit a digest alone: a change of bits raises ARITHMETIC_VERSION, and is in the changelog.
VERSION = 2
DIGESTS = {
    "ppo": "1d2009708666cf79",
    "gspo": "62b0e4efbd29c854",
    "lora": "f4444cbc90f173a3",
    "dpo": "e07340fe9f2f9e70",
    "delta": "101dcac2f05300ee",
    "mamba2": "e4ecbae0e34f124c",
}

STEPS = 3
VOCAB = 1100  # more than one of the softmax's blocks
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 84,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "eos_token_id": 2,
}
STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 8.0}
METRICS = ("loss", "entropy", "kl", "grad_norm", "value_loss", "critic_grad_norm")


@dataclasses.dataclass
class Run:
    family: str
    model: dict
    prompt_lengths: tuple
    drawing: dict
    optimizer: dict
    settings: dict


RUNS = {
    "ppo": Run(
        "llama",
        {"tie_word_embeddings": True, "rope_parameters": STRETCHED | LLAMA3},
        (5, 530),  # the second has two parts of keys
        {"top_p": 1.0},
        {"warmup_steps": 2, "weight_decay": 0.01, "max_grad_norm": 0.5},
        {"algorithm": {"name": "ppo", "kl_coef": 0.1, "mini_batches": 2, "whiten": True}},
    ),
    "gspo": Run(
        "gemma3_text",
        {
            "head_dim": 8,
            "query_pre_attn_scalar": 20,
            "sliding_window": 7,
            "layer_types": ["sliding_attention", "full_attention"],
            "final_logit_softcapping": 4.0,
        },
        (3, 21),
        {"top_p": 0.9},
        {},
        {
            "temperature": 0.7,
            "algorithm": {"name": "gspo", "epochs": 2, "clip_low": 0.5, "clip_high": 0.5}
            | {"entropy_coef": 0.01, "correction": "truncate"},
        },
    ),
    "lora": Run(
        "qwen3_moe",
        {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
        | {"rope_parameters": STRETCHED | {"rope_type": "yarn"}},
        (4, 19),
        {"top_p": 1.0, "top_k": 50},
        {"decay": "cosine", "decay_steps": 7},
        {
            "dtype": "bfloat16",
            "lora": {"rank": 3},
            "expert_balance_coef": 0.1,
            "algorithm": {"name": "grpo", "loss": "sapo", "epochs": 2},
        },
    ),
    "dpo": Run("qwen2", {}, (6, 9), {"top_p": 1.0}, {}, {"algorithm": {"name": "dpo"}}),
    "delta": Run(
        "qwen3_5_text",
        {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 34, "linear_value_head_dim": 36},  # past one vector
        (5, 70),  # the second has two segments
        {"top_p": 1.0},
        {},
        {"algorithm": {"name": "grpo"}},
    ),
    "mamba2": Run(
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 36}
        | {"num_local_experts": 0, "shared_intermediate_size": 24},
        (5, 70),
        {"top_p": 1.0},
        {},
        {"dtype": "bfloat16", "algorithm": {"name": "grpo"}},
    ),
}


def integers(name, count, end):
    """NumPy keeps this stream the same in every release. `torch.randn` follows the processor."""
    return np.random.PCG64(zlib.crc32(name.encode())).random_raw(count) % np.uint64(end)


def write_model(name, folder):
    run = RUNS[name]
    config = transformers.AutoConfig.for_model(run.family, **SHAPE | run.model)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, param in model.named_parameters():
        values = torch.from_numpy(integers(key, param.numel(), 1 << 16).astype(np.float32))
        param.data = (values.view(param.shape) - (1 << 15)) / (1 << 17) + ("norm" in key)
    model.save_pretrained(folder)


def config_of(name, folder):
    run = RUNS[name]
    return TrainerConfig(
        model=str(folder),
        exact=True,
        exact_chunk=16,
        optimizer={"lr": 2e-3, "critic_lr": 3e-3, "eps": 1e-3} | run.optimizer,
        **{"dtype": "float32"} | run.settings,
    )


def draw_samples(trainer, run):
    step, temperature = trainer.step, trainer.config.temperature
    prompts = [integers(f"{step}/{n}", n, VOCAB).tolist() for n in run.prompt_lengths]
    requests = [
        Request(prompt, range(3 * step, 3 * step + 3), 6, temperature, **run.drawing)
        for prompt in prompts
    ]
    samples, is_pair = [], run.settings["algorithm"]["name"] == "dpo"
    for group, (prompt, answers) in enumerate(zip(prompts, trainer.sample(requests), strict=True)):
        for answer in answers[:2] if is_pair else answers:
            tokens, fields = list(answer.tokens), {"rollout_log_probs": list(answer.log_probs)}
            if (kept := answer.kept_ids) is not None:
                fields["rollout_top_p_token_ids"] = [int(x) for ids in kept for x in ids]
                fields["rollout_top_p_token_offsets"] = np.cumsum([0, *map(len, kept)]).tolist()
            reward = 1.0 - len(samples) % 2 if is_pair else sum(tokens) % 11 / 11
            samples.append(Sample(prompt + tokens, len(tokens), reward, group, **fields))
    return samples


def make_run(name, folder):
    """The digest of a run's samples, metrics and weights, and each step's samples and metrics."""
    trainer = Trainer(config_of(name, folder))
    digest, steps = hashlib.sha256(), []
    for _ in range(STEPS):
        samples = draw_samples(trainer, RUNS[name])
        metrics = trainer.update(samples)
        steps.append((samples, metrics))
        numbers = [metrics.get(key, 0) for key in METRICS]
        numbers += [x for one in samples for x in (*one.tokens, *one.rollout_log_probs)]
        digest.update(np.array(numbers, "<f8").tobytes())
        digest.update(str(metrics["weights_digest"]).encode())  # float32 masters, the critic's too
    return digest.hexdigest()[:16], steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    names = parser.parse_args().runs
    transformers.logging.disable_progress_bar()
    differing = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            write_model(name, Path(folder))
            digest, _ = make_run(name, folder)
        print(f"{name}: {digest}, and on CPUs {DIGESTS[name]}", flush=True)
        differing += [name] * (digest != DIGESTS[name])
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "this CPU"
    print(f"{device} {'does NOT have' if differing else 'has'} the CPUs' digests")
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
