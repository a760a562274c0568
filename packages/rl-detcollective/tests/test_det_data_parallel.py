"""torch's DDP and FSDP2 with our reductions, against the tree over each rank's own gradient."""

import pytest
import torch
import torch.distributed as dist
from det_reference import assert_same, backends, device, leaves, tree
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from rl_detcollective import ddp_hook, use_in_fsdp
from rl_testing import run_ranks


def new_model():
    torch.manual_seed(0)
    layers = (torch.nn.Linear(*sizes) for sizes in ((9, 70), (70, 33), (33, 2)))
    return torch.nn.Sequential(*layers).to(device())


def gradients(model, x):
    model.zero_grad()
    model(x).square().sum().backward()
    found = [param.grad for param in model.parameters()]
    return torch.cat([getattr(grad, "full_tensor", grad.clone)().flatten() for grad in found]).cpu()


def every_wrapping_gives_the_tree():
    ranks, batches = dist.get_world_size(), leaves(4, (5, 9))
    x = batches[dist.get_rank()]
    expected = tree([gradients(new_model(), batch) for batch in batches]) / ranks
    assert not torch.equal(gradients(DistributedDataParallel(new_model()), x), expected)
    for megabytes, as_view in ((25, False), (0.001, True)):
        model = DistributedDataParallel(
            new_model(), bucket_cap_mb=megabytes, gradient_as_bucket_view=as_view
        )
        model.register_comm_hook(None, ddp_hook)
        for _ in range(2):  # DDP makes new buckets after its first step
            assert_same(gradients(model, x), expected, megabytes)

    mesh = init_device_mesh(device().type, (ranks,))
    for by_layer in (False, True):
        model = new_model()
        for module in [*model, model] if by_layer else [model]:
            fully_shard(module, mesh=mesh)
        use_in_fsdp(model)
        assert_same(gradients(model, x), expected, by_layer)

    with pytest.raises(ValueError, match="call fully_shard first"):
        use_in_fsdp(new_model())
    replicated = init_device_mesh(device().type, (ranks, 1), mesh_dim_names=("copies", "shards"))
    with pytest.raises(ValueError, match=r"0\.weight is replicated"):
        use_in_fsdp(fully_shard(new_model(), mesh=replicated))


@backends(4)
def test_bits_depend_on_neither_buckets_nor_wrapping(backend):
    run_ranks(every_wrapping_gives_the_tree, 4, backend=backend, preload=["torch.distributed.fsdp"])
