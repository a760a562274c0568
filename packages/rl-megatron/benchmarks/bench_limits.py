"""An update and decoding, as shares of the device's measured arithmetic and bandwidth.

Models have random weights. Those with a few layers have that share of the vocabulary, so that the
output layer costs what it does in the whole model. On a GPU, each target is marked met or missed.
"""

import argparse
import functools
import math
import tempfile
import time

import torch
from workloads import make_samples

import rl_ppo_fused
from rl_megatron import Learner, Request, TrainerConfig
from rl_megatron._families.find import find_policy

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ANSWERS = 64
QWEN3 = {"model_type": "qwen3", "head_dim": 128, "num_key_value_heads": 8}
MODELS = {
    "0.6B": QWEN3
    | {
        "num_hidden_layers": 28,
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "8B": QWEN3  # of Qwen3-8B's 36 layers
    | {
        "num_hidden_layers": 4,
        "vocab_size": 16_896,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_attention_heads": 32,
    },
    "hybrid": {  # of Qwen3.5-9B's 32
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "vocab_size": 31_040,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    },
    "mixture": QWEN3  # of Qwen3-30B-A3B's 48
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 2,
        "vocab_size": 6400,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
TOY = {"vocab_size": 1000, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
TOY |= {"intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 4}
TOY_PARTS = {
    "hybrid": {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "mixture": {"num_experts": 8, "moe_intermediate_size": 16},
}


def seconds(work, repeats=2):
    """The best of some calls, after one that compiles."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def limits(dtype, quick):
    """Bytes read a second, and arithmetic operations a second."""
    values = torch.ones(1 << (20 if quick else 30), device=DEVICE)
    side = 256 if quick else 8192
    # Not ones or zeros: a GPU multiplies those with less power, and so at a higher clock.
    matrix = torch.randn(side, side, dtype=dtype, device=DEVICE)
    bandwidth = values.nbytes / seconds(values.sum, 5)
    arithmetic = 2 * side**3 / seconds(lambda: matrix @ matrix, 5)
    print(f"measured limits: {bandwidth / 1e9:,.0f} GB/s and {arithmetic / 1e12:,.2f} TFLOP/s\n")
    return bandwidth, arithmetic


def target(name, found, is_met):
    verdict = ("met" if is_met else "MISSED") if DEVICE == "cuda" else "not judged on a CPU"
    print(f"target: {name} | {found} | {verdict}", flush=True)


def log_probabilities(bandwidth, dtype, quick):
    rows, ids = (64, 1000) if quick else (8192, 151_936)
    logits = torch.randn(rows, ids, dtype=dtype, device=DEVICE)
    targets = torch.randint(ids, (rows,), device=DEVICE)
    share = logits.nbytes / seconds(lambda: rl_ppo_fused.log_probs(logits, targets), 5) / bandwidth
    target("log-probabilities at 85% of bandwidth", f"{share:.0%}", share >= 0.85)


def write_model(folder, shape, dtype):
    import transformers

    no_end = dict.fromkeys(["eos_token_id", "bos_token_id", "pad_token_id"])
    config = transformers.AutoConfig.for_model(**shape | no_end)
    transformers.utils.logging.disable_progress_bar()
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)


def step_bytes(spec, dtype, length):
    """The least that a step at `ANSWERS` must read: the weights that it uses, and the keys."""
    # The chance that some answer chooses a given expert, if they choose evenly.
    used = 1 - (1 - spec.top_k / max(1, spec.experts)) ** ANSWERS
    weights = sum(
        math.prod(x.shape) * (used if x.sharding == "expert" else 1)
        for x in spec.tensors
        if x is spec.model.output or x.kind != "table"
    )
    keys = sum(2 * pages.kv_heads * pages.head_dim for pages in spec.pages) * length * ANSWERS
    return (weights + keys) * dtype.itemsize


def top_twenty(title, work):
    with torch.profiler.profile() as profile:
        work()
    key = "self_device_time_total" if DEVICE == "cuda" else "self_cpu_time_total"
    events = sorted(profile.key_averages(), key=lambda event: -getattr(event, key))
    print(f"\n{title}: the top twenty\n{'ms':>9} {'calls':>7}")
    for event in events[:20]:
        print(f"{getattr(event, key) / 1000:9.2f} {event.count:7} {event.key[:100]}")
    print(flush=True)


def measure(name, folder, options, exact, bandwidth, arithmetic):
    """Prints a line, and returns the seconds of an update and the two shares."""
    length, count, steps = (32, 2, 4) if options.quick else (2048, 16, 64)
    layout = {"max_tokens": 4 * length}
    config = TrainerConfig(model=folder, dtype=options.dtype, exact=exact, layout=layout)
    learner = Learner(config)
    spec = find_policy(config)
    samples = make_samples([length - 1] * count, 1, 1)

    def update():
        learner.forward_backward(samples, lambda tokens: -tokens.scores)
        learner.optimizer_step(lr=0.0)

    def sample(new_tokens):
        learner.sample([Request([20 + at], [at], new_tokens, 1.0, 1.0) for at in range(ANSWERS)])

    update_time = seconds(update)
    of_arithmetic = 3 * spec.cost(length) * count / update_time / arithmetic
    # The difference leaves out what a call costs once, such as capturing the step.
    short, long = (seconds(functools.partial(sample, n * steps), 1) for n in (1, 3))
    step = (long - short) / (2 * steps) if long > short else long / (3 * steps)
    of_bandwidth = step_bytes(spec, getattr(torch, options.dtype), 2 * steps) / step / bandwidth
    print(
        f"{name}{', exact' * exact}: an update {length * count / update_time:,.0f} tokens/s "
        f"({of_arithmetic:.0%} of arithmetic); decoding at {ANSWERS} answers "
        f"{ANSWERS / step:,.0f} tokens/s ({of_bandwidth:.0%} of bandwidth)",
        flush=True,
    )
    if not exact:
        top_twenty(f"{name}, an update", update)
        top_twenty(f"{name}, decoding", functools.partial(sample, steps))
    return update_time, of_arithmetic, of_bandwidth


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--quick", action="store_true", help="toy sizes, as on any CPU")
    options = parser.parse_args()
    options.quick |= DEVICE == "cpu"
    dtype = getattr(torch, options.dtype)
    measured = limits(dtype, options.quick)
    for name in options.models:
        if name == "8B":
            log_probabilities(measured[0], dtype, options.quick)
        with tempfile.TemporaryDirectory() as folder:
            toy = TOY | TOY_PARTS.get(name, {}) if options.quick else {}
            write_model(folder, MODELS[name] | toy, dtype)
            default, update, decoding = measure(name, folder, options, False, *measured)
            if name == "8B":
                target(
                    "an update at 8B widths at 45% of arithmetic", f"{update:.0%}", update >= 0.45
                )
                target(
                    "decoding 64 answers at 70% of bandwidth", f"{decoding:.0%}", decoding >= 0.7
                )
            cost = measure(name, folder, options, True, *measured)[0] / default
            if name == "8B":
                target("an exact update within 1.3× of the default", f"{cost:.2f}×", cost <= 1.3)


if __name__ == "__main__":
    main()
