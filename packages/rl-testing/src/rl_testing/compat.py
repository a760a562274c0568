"""The helpers of slime's context-parallel tests, under their own names.

Importing this module installs a stand-in for `megatron.core.mpu` at CP 1, unless Megatron is
already imported.
"""

import os
import socket

import torch
import torch.distributed as dist

from rl_testing import _stand_in
from rl_testing._launch import LOOPBACK_INTERFACE

__all__ = [
    "FOUR_ROLLOUT_EXPECTED_REPORT",
    "FOUR_ROLLOUT_RESPONSE_LENGTHS",
    "FOUR_ROLLOUT_TOTAL_LENGTHS",
    "FOUR_ROLLOUT_X_VALUES",
    "cp_chunk_response_tensor",
    "free_port",
    "init_worker_process_group",
    "stub_megatron_in_worker",
]

FOUR_ROLLOUT_TOTAL_LENGTHS = [12, 12, 12, 12]
FOUR_ROLLOUT_RESPONSE_LENGTHS = [8, 8, 8, 8]
FOUR_ROLLOUT_X_VALUES = [[scale * n for n in range(1, 9)] for scale in (1.0, 10.0, 100.0, 1000.0)]
FOUR_ROLLOUT_EXPECTED_REPORT = 1249.875

_LOOPBACK = "127.0.0.1"

_stand_in.install_permanently()


def stub_megatron_in_worker(cp_size: int, cp_rank: int) -> None:
    """Make `megatron.core.mpu` report this CP size and rank. The module is changed in place."""
    getters = _stand_in.cp_getters(cp_size, cp_rank)
    mpu = _stand_in.current_mpu()
    for name, getter in getters.items():
        setattr(mpu, name, getter)


def free_port() -> int:
    """Return a TCP port that is unused at this moment."""
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return probe.getsockname()[1]


def init_worker_process_group(rank: int, world_size: int, master_port: int) -> dist.ProcessGroup:
    """Start gloo on loopback and return the DP×CP group, which is the whole world."""
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}")
    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
        # Left to itself, the store would listen on every interface.
        fd = socket.create_server((_LOOPBACK, master_port)).detach() if rank == 0 else None
        store = dist.TCPStore(_LOOPBACK, master_port, world_size, rank == 0, master_listen_fd=fd)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    elif (dist.get_rank(), dist.get_world_size()) != (rank, world_size):
        raise RuntimeError(
            f"this process is already rank {dist.get_rank()} of {dist.get_world_size()}, "
            f"so it cannot become rank {rank} of {world_size}"
        )
    return dist.distributed_c10d._get_default_group()


def cp_chunk_response_tensor(
    x: torch.Tensor, total_length: int, response_length: int
) -> torch.Tensor:
    """Return the entries of `x`, one per response token, that the current CP rank scores."""
    if not 0 <= response_length <= total_length:
        raise ValueError(
            f"response_length must be from 0 to total_length ({total_length}), "
            f"not {response_length}"
        )
    if len(x) != response_length:
        raise ValueError(f"x has {len(x)} entries, but response_length is {response_length}")
    mpu = _stand_in.current_mpu()
    cp_size, cp_rank = mpu.get_context_parallel_world_size(), mpu.get_context_parallel_rank()
    if cp_size < 1:
        raise RuntimeError(
            "Megatron is imported but has no CP size; call stub_megatron_in_worker first"
        )
    if cp_size == 1 or response_length == 0:
        return x
    # Token by token, with no span arithmetic, so that it can check code that uses spans.
    chunk_count = 2 * cp_size
    chunk_size = -(-total_length // chunk_count)
    scoring_position = torch.arange(total_length - response_length, total_length) - 1
    chunk = scoring_position // chunk_size
    return x[(chunk == cp_rank) | (chunk == chunk_count - 1 - cp_rank)]
