# It runs in the server's own environment.
# mypy: ignore-errors
"""Plain-torch versions of the compiled CPU ops that vLLM's CUDA wheel lacks.

`serve` names this module in --worker-cls, so the engine imports it before the model.
"""

import torch
from vllm.v1.worker.block_table import BlockTable
from vllm.v1.worker.cpu_worker import CPUWorker

__all__ = ["CPUWorker"]


def op(function):
    setattr(torch.ops._C, function.__name__, function)
    return function


def fill_slots(table, requests, starts, positions):
    request = torch.repeat_interleave(starts[: requests + 1].diff().long())
    position, size = positions[: len(request)], table.block_size
    block = table.block_table.gpu[request, position // size]
    table.slot_mapping.gpu[: len(request)] = block * size + position % size


# Replaced above the op: vLLM 0.32.0 hands its own CPU fallback the wrong arguments.
BlockTable.compute_slot_mapping = fill_slots


@op
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_):
    block_size = key_cache.shape[2]  # A cache is [block, head, slot, channel].
    token = (slots >= 0).nonzero().flatten()
    block, slot = slots[token] // block_size, slots[token] % block_size
    key_cache[block, :, slot] = key[token]
    value_cache[block, :, slot] = value[token]


@op
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, starts, lengths, scale, causal,
    alibi, window, block_table, softcap, _plan, sinks, *_,
):  # fmt: skip
    if not causal or softcap or alibi is not None or sinks is not None:
        raise NotImplementedError("only causal attention without ALiBi, soft cap or sinks")
    block_size, starts = key_cache.shape[2], starts.tolist()
    for blocks, length, start, end in zip(
        block_table, lengths.tolist(), starts, starts[1:], strict=False
    ):
        position = torch.arange(length)
        block, slot = blocks[position // block_size], position % block_size
        distance = position[length - (end - start) :, None] - position
        visible = (distance >= 0) & (distance < (window if window > 0 else length))
        heads = query[start:end], key_cache[block, :, slot], value_cache[block, :, slot]
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in heads), visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


@op
def greedy_argmax(logits):
    return logits.argmax(-1)


@op
def fused_gumbel_argmax(logits, seeds):
    generators = (torch.Generator().manual_seed(seed) for seed in seeds.tolist())
    rows = zip(logits.softmax(-1), generators, strict=False)
    return torch.cat([torch.multinomial(row, 1, generator=generator) for row, generator in rows])


# Memory placement and the kernel's work plan mean nothing here.
torch.ops._C.init_cpu_memory_env = torch.ops._C.get_scheduler_metadata = lambda *_: None
# Looked up when a layer is built, but never called.
torch.ops._C.silu_and_mul = None
