"""A Llama's forward and backward pass under DDP and FSDP2, with and without the fixed tree.

The model has SmolLM2-135M's widths and vocabulary, so its tensors have from 576 to 28 million
elements. The batch is short, so that the exchanges are a large part of the time.
"""

import argparse
import functools

import torch
import torch.distributed as dist
from detcollective_bench_tools import best_times_of_ranks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

from rl_detcollective import ddp_hook, use_in_fsdp
from rl_testing import run_ranks

SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
TOY = {"vocab_size": 64, "hidden_size": 36, "intermediate_size": 64}


def replicated(model, is_fixed):
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if is_fixed:
        model.register_comm_hook(None, ddp_hook)
    return model


def sharded(model, is_fixed):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    if is_fixed:
        use_in_fsdp(model)
    return model


def step(model, ids):
    model.zero_grad()
    model(ids, labels=ids).loss.backward()


def measure(wrap, config, tokens, rounds):
    torch.manual_seed(dist.get_rank())
    ids = torch.randint(config.vocab_size, (1, tokens))
    models = [wrap(LlamaForCausalLM(config), is_fixed) for is_fixed in (False, True)]
    steps = [functools.partial(step, model, ids) for model in models]
    return best_times_of_ranks(steps, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=32, help="of each rank")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    options = parser.parse_args()
    config = LlamaConfig(
        **TOY if options.quick else SMOLLM2,
        num_hidden_layers=options.layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    preload = ["torch.distributed.fsdp", LlamaForCausalLM.__module__]
    print("| wrapper | stock | with the tree | speed-up |\n| --- | --- | --- | --- |")
    for name, wrap in ("DDP", replicated), ("FSDP2", sharded):
        arguments = wrap, config, options.tokens, options.rounds
        stock, ours = run_ranks(
            measure, options.ranks, args=arguments, timeout=600, preload=preload
        )[0]
        print(f"| {name} | {stock * 1e3:.0f} ms | {ours * 1e3:.0f} ms | {stock / ours:.2f}x |")


if __name__ == "__main__":
    main()
