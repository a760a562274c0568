"""A stock transformers decoder with a Packing, beside the same decoder on the library's SDPA.

Forward and backward through four layers with random weights, and no output head.
"""

import copy
from itertools import accumulate

import torch
from attention_bench_tools import Setting, Step, agent_tree, dense_mask, log_normal, run_sections
from torch import Tensor
from transformers import LlamaConfig, LlamaModel

from rl_attention import Packing, use_in_transformers


def decoders(setting: Setting) -> tuple[LlamaModel, LlamaModel]:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=setting.heads * setting.head_dim,
        intermediate_size=6144 if setting.on_gpu else 1536,
        num_hidden_layers=1 if setting.quick else 4,
        num_attention_heads=setting.heads,
        num_key_value_heads=setting.groups,
        use_cache=False,
        attn_implementation="sdpa",
    )
    stock = LlamaModel(config).to(setting.device, setting.dtype)
    ours = copy.deepcopy(stock)
    use_in_transformers(ours)
    return stock, ours


def step(model: LlamaModel, *shapes: tuple[int, int], **options: Tensor | Packing) -> Step:
    batches = [torch.randint(256, shape, device=model.device) for shape in shapes]
    return lambda: [model(x, **options).last_hidden_state.sum().backward() for x in batches]


def on_samples(stock: LlamaModel, lengths: list[int]) -> dict[str, Step]:
    return {
        "stock, a call a sample": step(stock, *((1, length) for length in lengths)),
        "stock, padded": step(stock, (len(lengths), max(lengths))),
    }


def packed(setting: Setting) -> None:
    stock, ours = decoders(setting)
    lengths = log_normal(3, 3.0) if setting.quick else log_normal(12, 4.8)
    row = 1, sum(lengths)
    positions = torch.cat([torch.arange(length) for length in lengths]).to(setting.device)
    steps = {
        "rl-attention": step(ours, row, packing=Packing([0, *accumulate(lengths)])),
        **on_samples(stock, lengths),
        "stock, packed by position ids": step(stock, row, position_ids=positions[None]),
    }
    setting.race(f"{len(lengths)} samples, {row[1]} tokens, longest {max(lengths)}", steps, 3)


def tree(setting: Setting) -> None:
    stock, ours = decoders(setting)
    ends, paths = agent_tree(*((8, 1) if setting.quick else (224, 4)))
    lengths, row = [len(path) for path in paths], (1, len(ends))
    steps = {
        "rl-attention": step(ours, row, packing=Packing([0, len(ends)], subtree_ends=ends)),
        **on_samples(stock, lengths),
        "stock, a dense tree mask": step(
            stock, row, attention_mask=dense_mask(ends, setting.device)
        ),
    }
    setting.race(f"A tree of {len(ends)} tokens, {sum(lengths)} as samples", steps, 3)


if __name__ == "__main__":
    run_sections(__doc__, packed, tree)
