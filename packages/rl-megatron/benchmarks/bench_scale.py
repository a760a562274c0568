"""What one rank of a large job spends on a step's samples, before the model runs.

Rank 0 is measured, as one of 64 data-parallel ranks. A second process stands for the other 63: it
sends their samples, and the kept ids that rank 0 is to train on. The baseline sends the same
samples as lists, and only checks them.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch.distributed as dist
import transformers

from rl_megatron import Layout, Sample, TrainerConfig
from rl_megatron._algorithm.rollouts import Rollouts
from rl_megatron._batch.plan import plan_batch
from rl_megatron._batch.token_batch import accept
from rl_megatron._data.checks import check_samples
from rl_megatron._data.rank_local import kept_on_rank
from rl_megatron._data.sample import plain
from rl_megatron._dist.agree import from_all
from rl_megatron._dist.large_values import from_all_large
from rl_megatron._dist.ranks import join
from rl_megatron._families.find import find_model
from rl_testing import run_ranks

RANKS, GROUP, PROMPT, RESPONSE, VOCAB, KEPT = 64, 8, 512, 7680, 150_000, 16
EXPERTS = {"num_local_experts": 64, "num_experts_per_tok": 4, "num_hidden_layers": 4}
CASES = {
    "lists": "lists",
    "arrays": "arrays",
    "top-p": f"arrays, {KEPT} kept ids a token",
    "routed": "arrays, routed in 4 layers",
    "columns": "arrays, advantages and weights",
}


def own_samples(tokens, case):
    rng, samples, large = np.random.default_rng(dist.get_rank()), [], {}
    if case == "top-p":
        large["rollout_top_p_token_ids"] = rng.integers(0, VOCAB, RESPONSE * KEPT, np.int32)
        large["rollout_top_p_token_offsets"] = np.arange(0, RESPONSE * KEPT + 1, KEPT, np.int32)
    if case == "routed":
        firsts = rng.integers(0, 60, (PROMPT + RESPONSE - 1, 4, 1))
        large["rollout_routed_experts"] = (firsts + np.arange(4)).astype(np.uint8)
    for group in range(max(2, round(tokens / (GROUP * (PROMPT + RESPONSE))))):
        if bool(group % RANKS) != bool(dist.get_rank()):
            continue
        prompt = rng.integers(0, VOCAB, PROMPT, np.int32)
        for _ in range(GROUP):
            ids = np.concatenate([prompt, rng.integers(0, VOCAB, RESPONSE, np.int32)])
            # The stand-in would have to hold 63 ranks' large fields, so its samples share theirs.
            fields = {name: x if dist.get_rank() else x.copy() for name, x in large.items()}
            fields["rollout_log_probs"] = -rng.random(RESPONSE, np.float32)
            sample = Sample(ids, RESPONSE, rng.random(), group, **fields)
            samples.append(
                Sample(*map(plain, vars(sample).values())) if case == "lists" else sample
            )
    return samples


def peak_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def measure(model, tokens, case):
    """CPU microseconds and peak bytes for each token of the whole batch."""
    ranks = join(Layout(dp=2))
    config = TrainerConfig(model=model, layout=Layout(dp=RANKS, max_tokens=16384))
    spec = find_model(model, "--model", config)

    def receive(own):
        if case == "lists":
            samples = [sample for some in from_all(own) for sample in some]
            check_samples(samples, vocab_size=VOCAB, max_length=spec.context_length)
            return samples
        own = [kept_on_rank(dist.get_rank(), sample) for sample in own]
        batch = accept([sample for some in from_all_large(own) for sample in some], spec)
        plan_batch(batch, spec, config, ranks)
        if case == "columns" and dist.get_rank() == 0:
            rollouts = Rollouts(batch)
            columns = [*rollouts.advantages(config.algorithm, None), batch.sampler_log_probs()]
            columns.append(rollouts.token_weights(config.algorithm, range(len(batch))))
        return batch

    receive([Sample([1, 2, 3, 4], 2, 0.0, 0)])  # imports, and first calls
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before, own = psutil.Process().memory_info().rss, own_samples(tokens, case)
    dist.barrier()
    started = time.process_time()
    samples = receive(own)
    seconds, total = time.process_time() - started, sum(len(one.tokens) for one in samples)
    return total, 1e6 * seconds / total, (peak_bytes() - before) / total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    sizes = [2e5] if parser.parse_args().quick else [6.5e6, 65e6]
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    shape |= {"num_hidden_layers": 1, "vocab_size": VOCAB, "max_position_embeddings": 8192}
    options = {"preload": ["rl_megatron._commands.preload"], "timeout": 280}
    with tempfile.TemporaryDirectory() as model:
        config = transformers.MixtralConfig(**shape | EXPERTS)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
        print(f"{'tokens':>12}  {'held as':<32}{'µs a token':>12}{'peak bytes a token':>20}")
        for case, name in CASES.items():
            for tokens in sizes[:1] if case == "lists" else sizes:
                total, micros, size = run_ranks(measure, 2, args=(model, tokens, case), **options)[
                    0
                ]
                print(f"{total:>12,}  {name:<32}{micros:>12.3f}{size:>20.1f}", flush=True)


if __name__ == "__main__":
    main()
