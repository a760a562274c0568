"""The job's default process group, and whether a layout fits it."""

import math
import os
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

from rl_megatron._config import Layout
from rl_megatron._dist import loopback
from rl_megatron._dist.quiet import without_stdout
from rl_megatron._dist.shared_gpu import copy_for_gloo
from rl_megatron._dist.torchrun import launched_size
from rl_megatron._errors import InputError, RunError

TIMEOUT_VARIABLE = "RL_MEGATRON_TIMEOUT_MINUTES"


def group_timeout() -> timedelta:
    """How long a rank waits for the others. NCCL's ten minutes are less than sampling can take."""
    text = os.environ.get(TIMEOUT_VARIABLE, "120")
    try:
        minutes = float(text)
    except ValueError:
        minutes = math.nan
    if not 0 < minutes < 10**6:
        raise InputError(f"{TIMEOUT_VARIABLE} must be a positive number of minutes, not {text!r}")
    return timedelta(minutes=minutes)


def check_world_size(layout: Layout, world_size: int) -> None:
    if layout.world_size != world_size:
        raise InputError(
            f"{_describe(layout)} needs {layout.world_size} ranks, but the job has {world_size}"
        )


def check_gpus(layout: Layout) -> None:
    """There must be none, or one for each rank."""
    gpus = torch.cuda.device_count()
    if 0 < gpus < layout.world_size:
        raise InputError(
            f"{_describe(layout)} needs {layout.world_size} GPUs and this host has {gpus}. Choose "
            f"sizes whose product is at most {gpus}, or span hosts with torchrun or Ray"
        )


@without_stdout()
def start_process_group(
    store: dist.Store | None = None,
    rank: int = 0,
    world_size: int = 1,
    device: int | None = None,
    shares_gpu: bool = False,
) -> None:
    """Through a launcher's store, `torchrun`'s, or alone. NCCL needs a GPU for each rank."""
    backend = "gloo"
    if shares_gpu:
        copy_for_gloo()
    if torch.cuda.is_available():
        backend = "gloo" if shares_gpu else "nccl"
        # Before any collective, or NCCL would put every rank of a host on its first GPU.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) if device is None else device)
    if store is None and launched_size():
        store, rank, world_size = next(dist.rendezvous("env://", timeout=group_timeout()))
        store = dist.PrefixStore(_name_this_attempt(store, rank, world_size), store)
    elif store is None:
        store = dist.HashStore()
    store.set_timeout(group_timeout())  # a file store would give up after its own five minutes
    with loopback.making_groups(world_size):
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=group_timeout()
        )


def _name_this_attempt(store: dist.Store, rank: int, world_size: int) -> str:
    """A prefix that no earlier start has used.

    `torchrun --max-restarts` keeps its store, in which new ranks would find dead ones' addresses.
    Its count of restarts can differ between hosts, so rank 0 answers a ticket of each rank.
    """
    tickets = "rl-megatron/tickets"
    if rank:
        name = store.get(f"{tickets}/{store.add(tickets, 1)}").decode()
        store.add(name, 1)
        return name
    name = f"rl-megatron/{uuid.uuid4().hex}"
    answered = 0
    deadline = time.monotonic() + group_timeout().total_seconds()
    while (joined := 1 + store.add(name, 0)) < world_size:
        if time.monotonic() > deadline:
            raise RunError(f"only {joined} of {world_size} ranks started ({TIMEOUT_VARIABLE})")
        # Dead ranks' tickets are answered too. Only live ones then add themselves to `name`.
        for _ in range(store.add(tickets, 0) - answered):
            store.set(f"{tickets}/{(answered := answered + 1)}", name)
        time.sleep(0.01)
    return name


def _describe(layout: Layout) -> str:
    return f"--dp {layout.dp} --tp {layout.tp} --cp {layout.cp} --pp {layout.pp}"
