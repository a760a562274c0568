"""A GRPO gradient on a stock Megatron `GPTModel`, with no Transformer Engine and no rl-megatron.

    torchrun --nproc-per-node 2 examples/grpo_megatron.py examples/rollouts.jsonl [--tp 2]

rl-dpsched packs the micro-batches, rl-attention is the core attention, and rl-ppo-fused takes the
output layer's place. The model is small and random: load your own checkpoint into it.
"""

import argparse
import contextlib
import itertools
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import mpu, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig

import rl_ppo_fused as ppo
from rl_attention import Packing, attention
from rl_dpsched import Layout, plan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class CoreAttention(torch.nn.Module):
    def __init__(self, softmax_scale=None, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, _mask, *, packed_seq_params, **_):
        return attention(query, key, value, packed_seq_params.packing, scale=self.scale)


def build_model(vocab, stock=False):
    """With `stock`, it keeps Megatron's own attention and output layer."""
    config = TransformerConfig(
        num_layers=2, hidden_size=64, num_attention_heads=4, num_query_groups=2,
        hidden_dropout=0.0, attention_dropout=0.0, use_cpu_initialization=True,
        tensor_model_parallel_size=mpu.get_tensor_model_parallel_world_size(),
    )  # fmt: skip
    layer = get_gpt_layer_local_spec()
    if not stock:
        layer.submodules.self_attention.submodules.core_attention = CoreAttention
    torch.manual_seed(0)
    model = GPTModel(
        config, layer, vocab, max_sequence_length=4096, position_embedding_type="rope",
        share_embeddings_and_output_weights=True,
    )  # fmt: skip
    if not stock:
        model.output_layer.forward = lambda hidden, **_: (hidden, None)
    return DistributedDataParallel(config, DistributedDataParallelConfig(), model.to(DEVICE))


def micro_batch_loss(model, samples, advantages):
    lengths = [len(s["tokens"]) for s in samples]
    edges = [0, *itertools.accumulate(lengths)]
    cu_seqlens = torch.tensor(edges, dtype=torch.int32, device=DEVICE)
    packed = PackedSeqParams(
        qkv_format="thd", cu_seqlens_q=cu_seqlens, cu_seqlens_kv=cu_seqlens,
        max_seqlen_q=max(lengths), max_seqlen_kv=max(lengths),
    )  # fmt: skip
    packed.packing = Packing(edges)
    tokens = torch.tensor([token for s in samples for token in s["tokens"]], device=DEVICE)
    hidden = model(tokens[None], None, None, packed_seq_params=packed)[0]

    counts = [s["response_length"] for s in samples]
    trained = torch.cat(
        [torch.arange(end - n, end) for end, n in zip(edges[1:], counts, strict=True)]
    )
    advantages = advantages.repeat_interleave(torch.tensor(counts)).to(DEVICE)
    return ppo.linear_loss(
        hidden[trained - 1],
        model.module.shared_embedding_or_output_weight(),  # its gradient goes to its main_grad
        tokens[trained],
        lambda rows, new, _: ppo.ppo_loss(new, new.detach(), advantages[rows]).loss,
        group=mpu.get_tensor_model_parallel_group(),
        grad_scale=1.0,
    ).loss


def grpo_gradient(model, samples, max_tokens=4096):
    """Leaves the gradient in each parameter's `main_grad`, where Megatron's optimizer reads it."""
    ranks = mpu.get_data_parallel_world_size()
    rewards = torch.tensor([s["reward"] for s in samples])
    # A mean over all trained tokens. Megatron's DDP divides by the number of its ranks.
    advantages = ppo.grpo_advantages(rewards, [s["group_index"] for s in samples])
    advantages *= ranks / sum(s["response_length"] for s in samples)

    layout = Layout(dp=ranks, max_tokens_per_gpu=max_tokens)
    step = plan([len(s["tokens"]) for s in samples], layout, allow_empty=False).steps[0]
    model.zero_grad_buffer()
    for batch in map(list, step.ranks[mpu.get_data_parallel_rank()]):
        micro_batch_loss(model, [samples[i] for i in batch], advantages[batch]).backward()
    model.finish_grad_sync()


@contextlib.contextmanager
def megatron_state(tp):
    if DEVICE == "cpu":
        torch.cuda.current_device = lambda: "cpu"  # where Megatron puts its buffers
        torch.compiler.set_stance("force_eager")  # compiling its small fusions takes a minute
    mpu.initialize_model_parallel(tensor_model_parallel_size=tp)
    if DEVICE == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    yield
    mpu.destroy_model_parallel()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rollouts", type=Path)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--vocab", type=int, default=49_152)
    parser.add_argument("--max-tokens", type=int, default=4096)
    options = parser.parse_args(arguments)

    samples = [json.loads(line) for line in options.rollouts.read_bytes().splitlines() if line]
    with megatron_state(options.tp):
        model = build_model(options.vocab)
        grpo_gradient(model, samples, options.max_tokens)
    gradients = [parameter.main_grad for parameter in model.parameters()]
    print(f"rank {dist.get_rank()}: gradient norm {torch.nn.utils.get_total_norm(gradients):.6f}")
    return gradients


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    main()
    dist.destroy_process_group()
