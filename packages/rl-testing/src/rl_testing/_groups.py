"""Process groups for a layout: our own, or Megatron's."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from rl_testing._job import MegatronMode
from rl_testing._layout import Layout, Rank
from rl_testing._stand_in import stand_in_for_rank

_SLOWEST_FIRST = ("pp", "dp", "cp", "tp")
_GROUP_AXES = {"dp": ["dp"], "tp": ["tp"], "cp": ["cp"], "pp": ["pp"], "dp_cp": ["dp", "cp"]}


@contextlib.contextmanager
def join_layout(layout: Layout, megatron: MegatronMode | None) -> Iterator[Rank]:
    """Create the groups, which every rank must do together."""
    me = dist.get_rank()
    grid = torch.arange(layout.world_size).view([getattr(layout, a) for a in _SLOWEST_FIRST])
    pp_rank, dp_rank, cp_rank, tp_rank = (grid == me).nonzero()[0].tolist()
    groups = _megatron_groups(layout) if megatron == "real" else _own_groups(grid)
    rank = Rank(
        layout=layout,
        global_rank=me,
        device=torch.device("cuda", me) if dist.get_backend() == "nccl" else torch.device("cpu"),
        dp_rank=dp_rank,
        tp_rank=tp_rank,
        cp_rank=cp_rank,
        pp_rank=pp_rank,
        **groups,
    )
    with stand_in_for_rank(rank) if megatron == "stand-in" else contextlib.nullcontext():
        yield rank


def _own_groups(grid: torch.Tensor) -> dict[str, Any]:
    groups = {}
    for name, axes in _GROUP_AXES.items():
        dims = [_SLOWEST_FIRST.index(axis) for axis in axes]
        size = math.prod(grid.shape[dim] for dim in dims)
        members = grid.movedim(dims, list(range(-len(dims), 0))).reshape(-1, size)
        # Every rank must create every group, in one order, even those that it is not in.
        groups[f"{name}_group"], _ = dist.new_subgroups_by_enumeration(members.tolist())
    return groups


def _megatron_groups(layout: Layout) -> dict[str, Any]:
    from megatron.core import mpu

    mpu.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
    )
    return {
        "dp_group": mpu.get_data_parallel_group(),
        "tp_group": mpu.get_tensor_model_parallel_group(),
        "cp_group": mpu.get_context_parallel_group(),
        "pp_group": mpu.get_pipeline_model_parallel_group(),
        "dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True),
    }
