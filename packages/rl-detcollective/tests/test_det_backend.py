import importlib.util
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from det_reference import assert_same, bits, leaves, tree
from torch.distributed import _functional_collectives

from rl_detcollective import DeterministicCollective
from rl_detcollective._integrations.backend import _average
from rl_testing import run_ranks

RANKS = 4
devices = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda(RANKS))]
)


def launch(check, device, tmp_path, **options):
    def main():
        rank = int(os.environ["RANK"])
        if device == "cuda":
            torch.cuda.set_device(rank)
        store, limit = f"file://{tmp_path}/store", timedelta(seconds=60)
        dist.init_process_group("detcollective", store, limit, world_size=RANKS, rank=rank)
        check(rank, device)
        dist.barrier()
        dist.destroy_process_group()

    run_ranks(main, RANKS, backend=None, **options)


def torch_calls(rank, device):
    values = leaves(RANKS, (8, 257)).to(device)
    total, own = tree(values), values[rank]
    part = total.chunk(RANKS)[rank]

    def after(call, x=own, **options):
        x = x.clone()
        if work := call(x, **options):
            work.wait()
        return x

    assert dist.get_backend() == "detcollective"
    assert bits(after(dist.all_reduce, own.cpu(), group=dist.new_group(backend="gloo"))) != bits(
        total
    )
    for async_op in (False, True):
        assert_same(after(dist.all_reduce, async_op=async_op), total)
        assert_same(after(dist.reduce, dst=2, async_op=async_op), total if rank == 2 else own)
    assert_same(after(dist.all_reduce, op=dist.ReduceOp.AVG), total / 4)
    assert_same(after(dist.all_reduce, op=dist._make_nccl_premul_sum(0.3)), tree(values * 0.3))
    assert_same(after(dist.all_reduce, op=dist.ReduceOp.MAX), values.amax(0))
    assert_same(after(dist.all_reduce, own > 0).view(torch.uint8) > 0, (values > 0).any(0))
    world = dist.group.WORLD
    assert_same(after(world.allreduce), total)
    assert_same(after(world.allreduce, op=dist.ReduceOp.MIN), values.amin(0))
    assert_same(after(world.reduce, root=1), total if rank == 1 else own)
    assert_same(_functional_collectives.all_reduce(own, "sum", dist.group.WORLD) * 1, total)

    empty = torch.empty_like(own[:2])
    assert_same(after(dist.reduce_scatter_tensor, empty, input=own), part)
    assert_same(after(dist.reduce_scatter_tensor, empty, input=own.view(4, 2, 257)), part)
    assert_same(after(dist.reduce_scatter, empty, input_list=list(own.chunk(RANKS))), part)
    uneven = list(own.split([1, 3, 0, 4]))
    found = after(dist.reduce_scatter, uneven[rank], input_list=uneven)
    assert_same(found, total.split([1, 3, 0, 4])[rank])
    copies = [own.clone(), own[:3].clone()]
    with dist._coalescing_manager(async_ops=True) as pending:
        for copy in copies:
            dist.all_reduce(copy)
    pending.wait()
    assert_same(torch.cat(copies), torch.cat([total, total[:3]]))

    assert_same(after(dist.broadcast, src=1), values[1])
    gathered = after(dist.all_gather_into_tensor, own.repeat(4, 1), input_tensor=own)
    assert_same(gathered, values.flatten(0, 1))
    received = torch.empty_like(own)
    swap = [dist.P2POp(dist.isend, own, rank ^ 1), dist.P2POp(dist.irecv, received, rank ^ 1)]
    for work in dist.batch_isend_irecv(swap[::-1] if rank % 2 else swap):
        work.wait()
    assert_same(received, values[rank ^ 1])
    names = [None] * RANKS
    dist.all_gather_object(names, rank)
    assert names == [0, 1, 2, 3]

    three = dist.new_group([1, 2, 3])
    if rank:
        assert_same(after(dist.all_reduce, group=three), tree(values[1:]))
    with DeterministicCollective(device=device, shared_memory=False) as collective:
        assert_same(collective.all_reduce(own), total)
    with pytest.raises(ValueError, match="different calls"):
        dist.all_reduce(own[: rank + 1].clone())


@devices
def test_torch_distributed_calls(device, tmp_path):
    launch(torch_calls, device, tmp_path)


def model_and_batches(device):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(40, 50), torch.nn.Tanh(), torch.nn.Linear(50, 30)]
    return torch.nn.Sequential(*layers).to(device), torch.randn(RANKS, 5, 40).to(device)


def mean_gradients(model, batches):
    each = [torch.autograd.grad(model(x).square().sum(), model.parameters()) for x in batches]
    return [tree(g / RANKS for g in gradients) for gradients in zip(*each, strict=True)]


def torch_ddp(rank, device):
    for bucket_mib in (25, 0.001):
        model, batches = model_and_batches(device)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket_mib)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            expected = mean_gradients(model, batches)
            optimizer.zero_grad()
            wrapped(batches[rank]).square().sum().backward()
            for parameter, gradient in zip(model.parameters(), expected, strict=True):
                assert_same(parameter.grad, gradient)
            optimizer.step()


@devices
def test_ddp_gradients_follow_the_tree_at_any_bucket_size(device, tmp_path):
    launch(torch_ddp, device, tmp_path)


def megatron(rank, device):
    from megatron.core import distributed, parallel_state, tensor_parallel
    from megatron.core.transformer import TransformerConfig

    if device == "cpu":
        torch.cuda.current_device = lambda: torch.device("cpu")

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=RANKS)
    values = leaves(RANKS, (8, 257)).to(device)
    summed = tensor_parallel.reduce_from_tensor_model_parallel_region(values[rank].clone())
    assert_same(summed, tree(values))
    part = tensor_parallel.reduce_scatter_to_sequence_parallel_region(values[rank])
    assert_same(part, tree(values).chunk(RANKS)[rank])
    parallel_state.destroy_model_parallel()

    parallel_state.initialize_model_parallel()
    for sharded in (False, True):
        model, batches = model_and_batches(device)
        expected = mean_gradients(model, batches)
        options = distributed.DistributedDataParallelConfig(
            use_distributed_optimizer=sharded, overlap_grad_reduce=True, bucket_size=1000
        )
        config = TransformerConfig(num_layers=1, num_attention_heads=1, hidden_size=8)
        wrapped = distributed.DistributedDataParallel(config, options, model)
        for _ in range(2):
            wrapped.zero_grad_buffer()
            wrapped(batches[rank]).square().sum().backward()
            wrapped.finish_grad_sync()
            (buffer,) = wrapped.buffers
            found = buffer.grad_data.clone()
            for parameter, gradient in zip(model.parameters(), expected, strict=True):
                parameter.main_grad.copy_(gradient)
            for bucket in buffer.buckets:
                pair = [found[bucket.offset :][: bucket.grad_data.numel()], bucket.grad_data]
                assert_same(*(t.chunk(RANKS)[rank] if sharded else t for t in pair))


@devices
@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
def test_megatron_sums_follow_the_tree(device, tmp_path):
    launch(megatron, device, tmp_path, preload=["megatron.core"])


@pytest.mark.cuda
def test_averaging_a_piece_on_a_gpu_divides_as_the_cpu_does_and_does_not_wait():
    values = leaves(3, (257,)).cuda()
    out = torch.empty_like(values[0])
    _average(list(values), out)  # compiles the kernel
    torch.cuda.set_sync_debug_mode("error")
    try:
        _average(list(values), out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(out, tree(values) / 3)
