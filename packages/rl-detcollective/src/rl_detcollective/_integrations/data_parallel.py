"""The fixed tree for the gradients of torch's DDP and FSDP2."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._collectives.api import Group, collective_of
from .backend import TreeGroup, summing


def ddp_hook(group: Group, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Averages DDP's gradients along the fixed tree, whatever its buckets are.

    `model.register_comm_hook(group, ddp_hook)`, where `group` is DDP's, or None for the world.
    """
    gradients = bucket.buffer()
    inputs, label, combine = summing("all_reduce", [gradients], dist.ReduceOp.AVG)
    collective = collective_of(group, gradients.device)
    work = collective._call("all_reduce", label, combine, inputs, [gradients], async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def use_in_fsdp(model: nn.Module) -> None:
    """Makes every `fully_shard` module in `model` reduce its gradients along the fixed tree.

    Call it after the last `fully_shard`.
    """
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor, Replicate

    modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not modules:
        raise ValueError("the model has no FSDP2 module: call fully_shard first")
    for name, param in model.named_parameters():
        if not isinstance(param, DTensor) or not isinstance(param.placements[0], Replicate):
            continue
        # Two values have only one order.
        if param.device_mesh.size(0) > 2 and not isinstance(
            param.device_mesh.get_group(0), TreeGroup
        ):
            raise ValueError(
                f"{name} is replicated (HSDP), and FSDP has no hook for that all-reduce: "
                'make the mesh on the "detcollective" backend instead'
            )
    for module in modules:
        module.set_custom_reduce_scatter(_TreeReduceScatter())  # type: ignore[arg-type]


class _TreeReduceScatter:
    """FSDP2's `ReduceScatter` interface."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(tuple(size), dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> dist.Work | None:
        inputs, label, combine = summing("reduce_scatter", [input_tensor], op)
        collective = collective_of(group, input_tensor.device)
        work = collective._call("reduce_scatter", label, combine, inputs, [output_tensor], async_op)
        return work if async_op else None
