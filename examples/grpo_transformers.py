"""One GRPO step on a `transformers` model, under DDP or FSDP2, without ever holding its logits.

    torchrun --nproc-per-node 2 examples/grpo_transformers.py \\
        HuggingFaceTB/SmolLM2-135M-Instruct examples/rollouts.jsonl [--fsdp] [--trees]

rl-ppo-fused gives the head and the loss, and rl-dpsched the micro-batches. With `--trees`,
rl-attention computes once whatever several samples begin with.
"""

import argparse
import contextlib
import json
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import rl_ppo_fused as ppo
from rl_attention import Packing, use_in_transformers
from rl_dpsched import Layout, PrefixTrees, plan


def padded_batch(samples, device):
    """Padding on the right needs no attention mask, as no real token sees it."""
    ids = [torch.tensor(s["tokens"], device=device) for s in samples]
    masks = [torch.zeros_like(row) for row in ids]
    for mask, sample in zip(masks, samples, strict=True):
        mask[len(mask) - sample["response_length"] :] = 1
    return {"input_ids": pad_sequence(ids, True), "mask": pad_sequence(masks, True)}


def tree_batch(samples, forest, device):
    """`forest.paths[n]` says where each token of sample `n` lies in the one packed row."""
    starts = [len(s["tokens"]) - s["response_length"] for s in samples]
    paths = [path[start - 1 :] for path, start in zip(forest.paths, starts, strict=True)]
    tokens = torch.tensor(forest.tokens, device=device)
    return {
        "input_ids": tokens[None],
        "packing": Packing([0, len(tokens)], subtree_ends=forest.subtree_ends),
        "rows": torch.tensor(np.concatenate([path[:-1] for path in paths]), device=device),
        "targets": tokens[np.concatenate([path[1:] for path in paths])],
    }


def clipped_loss(advantages):
    """With one update for each batch of rollouts, the old policy is the current one."""
    return lambda rows, new, _: ppo.ppo_loss(new, new.detach(), advantages[rows]).loss


def grpo_step(model, optimizer, samples, max_tokens=4096, trees=False):
    """Every rank passes all the samples, and trains on its share."""
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), next(model.parameters()).device
    rewards = torch.tensor([s["reward"] for s in samples], device=device)
    lengths = torch.tensor([s["response_length"] for s in samples], device=device)
    # A mean over all trained tokens. DDP and FSDP divide by the number of ranks.
    advantages = ppo.grpo_advantages(rewards, [s["group_index"] for s in samples])
    advantages *= ranks / lengths.sum()

    tokens = [s["tokens"] for s in samples]
    work = PrefixTrees(tokens) if trees else [len(row) for row in tokens]
    layout = Layout(dp=ranks, max_tokens_per_gpu=max_tokens, pad_to=None if trees else "longest")
    batches = plan(work, layout, allow_empty=False).steps[0].ranks[rank]
    for number, batch in enumerate(map(list, batches), start=1):
        own = [samples[i] for i in batch]
        inputs = tree_batch(own, work.forest(batch), device) if trees else padded_batch(own, device)
        loss_fn = clipped_loss(advantages[batch].repeat_interleave(lengths[batch]))
        more_to_come = number < len(batches) and isinstance(model, DistributedDataParallel)
        with model.no_sync() if more_to_come else contextlib.nullcontext():
            ppo.model_loss(model, loss_fn=loss_fn, **inputs).loss.backward()

    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def distribute(model, fsdp=False, trees=False):
    if trees:
        use_in_transformers(model)
    if not fsdp:
        return DistributedDataParallel(model)
    for layer in model.get_decoder().layers:
        fully_shard(layer)
    return fully_shard(model)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("rollouts", type=Path)
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--trees", action="store_true")
    parser.add_argument("--max-tokens", type=int, default=4096)
    options = parser.parse_args(arguments)

    samples = [json.loads(line) for line in options.rollouts.read_bytes().splitlines() if line]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = distribute(model.to(device()), options.fsdp, options.trees)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    norm = grpo_step(model, optimizer, samples, options.max_tokens, options.trees)
    if dist.get_rank() == 0:
        print(f"gradient norm {norm:.6f}")
    return norm


def device():
    return f"cuda:{os.environ['LOCAL_RANK']}" if dist.get_backend() == "nccl" else "cpu"


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    main()
    dist.destroy_process_group()
