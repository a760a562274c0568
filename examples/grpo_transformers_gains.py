"""What `grpo_transformers.py` gains over a step that makes logits: time, and rise in memory.

    python examples/grpo_transformers_gains.py [--device cuda] [--quick]

One rank under DDP, with a random Qwen3 in float32. A step includes AdamW's, and the rise in memory
is over the loaded model, so it includes the gradients and the optimizer's state.
"""

import argparse
import ctypes
import gc
import math
import random
import re
import time
from pathlib import Path

import torch
import torch.distributed as dist
from grpo_transformers import clipped_loss, distribute, grpo_step, padded_batch
from transformers import AutoModelForCausalLM, Qwen3Config

import rl_ppo_fused as ppo


def plain_step(model, optimizer, samples):
    """It makes logits for the trained tokens only, which is as little as plain code can."""
    batch = padded_batch(samples, next(model.parameters()).device)
    ids, trained = batch["input_ids"], batch["mask"].bool()
    rewards = torch.tensor([s["reward"] for s in samples], device=ids.device)
    advantages = ppo.grpo_advantages(rewards, [s["group_index"] for s in samples])
    loss_fn = clipped_loss(advantages.repeat_interleave(trained.sum(1)) / trained.sum())
    pick = model.module.lm_head.register_forward_pre_hook(lambda _, x: x[0][trained.roll(-1, 1)])
    with pick:
        logits = model(input_ids=ids, use_cache=False).logits
    log_probs = -torch.nn.functional.cross_entropy(logits, ids[trained], reduction="none")
    del logits
    loss_fn(slice(None), log_probs, None).sum().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def workloads(vocab, shrink):
    rng = random.Random(0)

    def tokens(count):
        return rng.choices(range(vocab), k=count // shrink)

    def sample(ids, trained):
        reward = rng.random()
        return {
            "tokens": ids,
            "response_length": trained // shrink,
            "reward": reward,
            "group_index": 0,
        }

    opening, turns = tokens(224), []
    for _ in range(4):
        episode = opening
        for _ in range(3):
            turns.append(sample(episode := episode + tokens(32), 32))
            episode = episode + tokens(30)
    return {"answers": [sample(tokens(256), 224) for _ in range(8)], "episodes": turns}


def measure(step, device):
    """Seconds, the peak rise in MiB (of the resident set, on a CPU), and the gradient's norm."""

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    if device == "cpu":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    else:
        torch.cuda.reset_peak_memory_stats()
    before = resident("VmRSS") if device == "cpu" else torch.cuda.memory_allocated()
    start, norm = time.perf_counter(), step()
    seconds = time.perf_counter() - start
    peak = resident("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated()
    return seconds, (peak - before) / 2**20, norm


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--workloads", nargs="+", default=["answers", "episodes"])
    options = parser.parse_args(arguments)
    vocab, width, shrink = (512, 64, 8) if options.quick else (151_936, 256, 1)
    config = Qwen3Config(
        vocab_size=vocab, hidden_size=width, intermediate_size=4 * width, head_dim=width // 4,
        num_hidden_layers=options.layers, num_attention_heads=4, num_key_value_heads=2,
        tie_word_embeddings=True,
    )  # fmt: skip
    torch.manual_seed(0)
    # Calls without a packing still run on the library's own attention.
    model = distribute(AutoModelForCausalLM.from_config(config).to(options.device), trees=True)

    def adamw():
        return torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    print("| workload | step | seconds | as fast | rise in memory | gradient norm |")
    print("| --- " * 6 + "|")
    for name in options.workloads:
        samples = workloads(vocab, shrink)[name]
        steps = {
            "plain": lambda s=samples: plain_step(model, adamw(), s),
            "head": lambda s=samples: grpo_step(model, adamw(), s, 8192),
        }
        if name == "episodes":
            steps["head and trees"] = lambda s=samples: grpo_step(model, adamw(), s, 8192, True)
        best = dict.fromkeys(steps, (math.inf,))
        for _ in range(options.rounds):
            best = {key: min(best[key], measure(steps[key], options.device)) for key in steps}
        for key, (seconds, rise, norm) in best.items():
            ratio = best["plain"][0] / seconds
            print(
                f"| {name} | {key} | {seconds:.2f} | {ratio:.2f}x | {rise:.0f} MiB | {norm:.5f} |"
            )


if __name__ == "__main__":
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    main()
    dist.destroy_process_group()
