"""A `transformers` model that pads, fed by our sampler and by those that come with it.

One process plays each DP rank in turn, and a step takes as long as its slowest rank. Every sampler
keeps a micro-batch within the same tokens, so the others' batch size is set by the longest sample.
"""

import argparse
import random
import time
from collections import defaultdict

import torch
from torch.utils.data import BatchSampler as FixedSize
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.trainer_pt_utils import LengthGroupedSampler

from rl_dpsched import BatchSampler, CostModel, Layout


def dealt(order, size, dp):
    """Each rank's micro-batches, as Accelerate deals a sampler's."""
    batches = list(FixedSize(order, size, drop_last=False))
    return [batches[rank::dp] for rank in range(dp)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    args = parser.parse_args()
    dp, size, longest, count = (2, 2, 64, 8) if args.quick else (4, 4, 1024, 64)
    rng = random.Random(0)
    lengths = [
        min(longest, int(longest / 5 * rng.lognormvariate(0, 0.8)) + 1) for _ in range(count)
    ]
    config = LlamaConfig(
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=2,
        vocab_size=512,
    )
    model = LlamaForCausalLM(config).to(args.device)

    def seconds(batch):
        own = torch.tensor([lengths[i] for i in batch], device=args.device)
        mask = torch.arange(int(own.max()), device=args.device) < own[:, None]
        start = time.perf_counter()
        # Padding on the right is never seen by a causal model, so it needs no attention mask.
        loss = model(mask.long(), labels=mask.long().masked_fill(~mask, -100)).loss
        loss.backward()
        model.lm_head.weight.grad[0, 0].item()
        return time.perf_counter() - start

    layout = Layout(dp=dp, max_tokens_per_gpu=size * longest, pad_to="longest")
    cost = CostModel.from_hf_config(config)
    grouped = LengthGroupedSampler(count, lengths=lengths, generator=torch.manual_seed(0))
    samplers = {
        "rl-dpsched": [list(BatchSampler(lengths, layout, rank=r, cost=cost)) for r in range(dp)],
        "group_by_length": dealt(list(grouped), size, dp),
        "shuffled": dealt(range(count), size, dp),
    }
    times = defaultdict(list)
    for _ in range(3):
        for name, ranks in samplers.items():
            for rank, batches in enumerate(ranks):
                times[name, rank].append(sum(map(seconds, batches)))
    steps = {name: max(min(times[name, rank]) for rank in range(dp)) for name in samplers}
    for name, ranks in samplers.items():
        held = sum(len(batch) * max(lengths[i] for i in batch) for rank in ranks for batch in rank)
        print(
            f"{name:16} {len(ranks[0])} micro-batches, {1 - sum(lengths) / held:.0%} padding, "
            f"{steps[name]:.3f} s, {steps[name] / steps['rl-dpsched']:.2f}× ours"
        )


if __name__ == "__main__":
    main()
