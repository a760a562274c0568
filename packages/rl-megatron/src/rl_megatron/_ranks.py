"""This rank's place in the job. The only module that reads Megatron's global parallel state."""

import atexit
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rl_megatron import _cpu
from rl_megatron._config import Layout
from rl_megatron._errors import InputError, RunError
from rl_megatron._launch import check_world_size, group_timeout, start_process_group
from rl_megatron._megatron import parallel_state, tensor_parallel
from rl_megatron._quiet import without_stdout
from rl_megatron._torchrun import launched_size

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    dp: dist.ProcessGroup
    tp: dist.ProcessGroup
    cp: dist.ProcessGroup
    pp: dist.ProcessGroup
    replicas: dist.ProcessGroup  # DP × CP: the ranks that hold the same weights
    embedding: dist.ProcessGroup | None  # the first and last stage, on those two

    @property
    def holds_results(self) -> bool:
        """Whether this rank speaks for its tokens: TP ranks repeat them, and only one counts."""
        return self.tp.rank() == 0 and self.pp.rank() == self.pp.size() - 1


def connect() -> None:
    """Start this process's default group, alone or with the ranks that `torchrun` started."""
    start_process_group()
    if launched_size() and dist.get_backend() == "gloo":
        atexit.register(_end_gloo_threads)


def join(layout: Layout) -> Ranks:
    """Use the job's process groups, and make those that do not exist yet."""
    if not dist.is_initialized():
        check_world_size(layout, launched_size() or 1)
        connect()
    check_world_size(layout, dist.get_world_size())
    _cpu.adapt_megatron()
    _cpu.keep_freed_memory()
    if not parallel_state.model_parallel_is_initialized():
        with without_stdout():
            parallel_state.initialize_model_parallel(
                tensor_model_parallel_size=layout.tp,
                pipeline_model_parallel_size=layout.pp,
                virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
                context_parallel_size=layout.cp,
                distributed_timeout_minutes=int(group_timeout().total_seconds()) // 60,
            )
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    on_gpu = torch.cuda.is_available()
    ranks = Ranks(
        device=torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu"),
        dp=parallel_state.get_data_parallel_group(),
        tp=parallel_state.get_tensor_model_parallel_group(),
        cp=parallel_state.get_context_parallel_group(),
        pp=parallel_state.get_pipeline_model_parallel_group(),
        replicas=parallel_state.get_data_parallel_group(with_context_parallel=True),
        embedding=parallel_state.get_embedding_group(check_initialized=False),
    )
    found = {name: getattr(ranks, name).size() for name in ("tp", "cp", "pp")}
    found["vpp"] = parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1
    for name, size in found.items():
        if size != getattr(layout, name):
            raise InputError(
                f"layout.{name} is {getattr(layout, name)}, but Megatron's process groups in this "
                f"job were made with {size}"
            )
    return ranks


def leave() -> None:
    if dist.is_initialized():
        parallel_state.destroy_model_parallel()
        for name, value in list(vars(parallel_state).items()):
            if isinstance(value, dist.ProcessGroup):  # Megatron forgets some
                setattr(parallel_state, name, None)
        dist.destroy_process_group()


def _end_gloo_threads() -> None:
    """One that frees its last tensor while Python shuts down aborts the process."""
    leave()
    gc.collect()  # the threads end with the last reference to their group


def together(work: Callable[[], T]) -> T:
    """Run `work` on every rank and return this rank's result. If one rank fails, all raise."""
    try:
        result = work()
    except Exception as error:
        expected = isinstance(error, InputError | RunError)
        told = RunError(f"rank {dist.get_rank()} failed: {type(error).__name__}: {error}")
        from_all(error if expected else told)
        raise
    for failure in from_all(None):
        if failure is not None:
            raise failure
    return result


def from_all(value: Any) -> list[Any]:
    """Every rank's value, in rank order."""
    values = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def on_first_rank(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone; every rank gets its result or its error."""
    return from_all(together(lambda: work() if dist.get_rank() == 0 else None))[0]


def merge_disjoint(values: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """Merge float32 tensors in place, where all ranks but one hold zero in each position."""
    dist.all_reduce(values.view(torch.int32), group=group)  # as integers, -0.0 survives
    return values
