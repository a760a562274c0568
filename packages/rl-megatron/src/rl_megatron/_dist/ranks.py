"""This rank's place in the job. The only module that reads Megatron's global parallel state."""

import atexit
import gc
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from rl_megatron._config import Layout
from rl_megatron._dist import cpu, heap, loopback
from rl_megatron._dist.agree import from_all
from rl_megatron._dist.compiling import watch_compiler
from rl_megatron._dist.megatron import parallel_state, tensor_parallel
from rl_megatron._dist.quiet import without_notices, without_stdout
from rl_megatron._dist.startup import imports_are_done
from rl_megatron._dist.torchrun import launched_size
from rl_megatron._dist.world import check_world_size, group_timeout, start_process_group
from rl_megatron._errors import InputError


@dataclass(frozen=True)
class Ranks:
    """This rank's device, and the process groups that it belongs to."""

    device: torch.device
    dp: dist.ProcessGroup
    tp: dist.ProcessGroup
    cp: dist.ProcessGroup
    pp: dist.ProcessGroup
    replicas: dist.ProcessGroup  # DP × CP: the ranks that hold the same weights
    model: dist.ProcessGroup  # TP × PP: the ranks that hold one copy of the model between them
    embedding: dist.ProcessGroup | None  # the first and last stage, on those two
    ep: dist.ProcessGroup  # EP × ETP: the ranks that hold one copy of a stage's experts together
    etp: dist.ProcessGroup  # neighbours among those, which share the same experts
    expert_replicas: dist.ProcessGroup  # the ranks that hold the same experts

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
    if layout.tp % layout.etp:
        raise InputError(f"layout.etp is {layout.etp}, and must divide tp = {layout.tp}")
    if (stage := layout.world_size // layout.pp // layout.etp) % layout.ep:
        raise InputError(f"layout.ep is {layout.ep}, and must divide dp × tp × cp / etp = {stage}")
    cpu.adapt_megatron()
    heap.keep_freed_memory()
    imports_are_done()
    watch_compiler()
    on_gpu = torch.cuda.is_available()
    if not parallel_state.model_parallel_is_initialized():
        with without_stdout(), without_notices(), loopback.making_groups(layout.world_size):
            parallel_state.initialize_model_parallel(
                tensor_model_parallel_size=layout.tp,
                pipeline_model_parallel_size=layout.pp,
                virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
                context_parallel_size=layout.cp,
                expert_model_parallel_size=layout.ep,
                expert_tensor_parallel_size=layout.etp,
                distributed_timeout_minutes=group_timeout().total_seconds() / 60,
            )
        # Megatron's own generators need a seed, and giving it would reseed the caller's too.
        with torch.random.fork_rng([torch.cuda.current_device()] if on_gpu else []):
            tensor_parallel.model_parallel_cuda_manual_seed(0)
    ranks = Ranks(
        device=torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu"),
        dp=parallel_state.get_data_parallel_group(),
        tp=parallel_state.get_tensor_model_parallel_group(),
        cp=parallel_state.get_context_parallel_group(),
        pp=parallel_state.get_pipeline_model_parallel_group(),
        replicas=parallel_state.get_data_parallel_group(with_context_parallel=True),
        model=parallel_state.get_model_parallel_group(),
        embedding=parallel_state.get_embedding_group(check_initialized=False),
        ep=parallel_state.get_expert_tensor_and_model_parallel_group(),
        etp=parallel_state.get_expert_tensor_parallel_group(),
        expert_replicas=parallel_state.get_expert_data_parallel_group(),
    )
    # The caller may have made Megatron's groups before us, with other sizes.
    found = {name: getattr(ranks, name).size() for name in ("tp", "cp", "pp")}
    found["ep"] = ranks.ep.size() // ranks.etp.size()
    found["vpp"] = parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1
    for name, size in found.items():
        if size != getattr(layout, name):
            raise InputError(
                f"layout.{name} is {getattr(layout, name)}, but Megatron's process groups in this "
                f"job were made with {size}"
            )
    return ranks


def message_group(group: Any) -> dist.ProcessGroup:
    """The same ranks, for values on the host. Over NCCL, each would wait for the device."""
    if not torch.cuda.is_available() or dist.get_world_size() == 1:
        return group
    # Every rank must take part in making every group, its own or not, and in the same order.
    groups = sorted(set(from_all(tuple(dist.get_process_group_ranks(group)))))
    with without_stdout():
        mine, _ = dist.new_subgroups_by_enumeration(groups, group_timeout(), "gloo")
    return mine


def leave() -> None:
    """Destroy all process groups, Megatron's too."""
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
