"""Where a run's servers go, on the hosts of its ranks, unless a launcher has placed them."""

import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist

from rl_megatron._config import RunConfig
from rl_megatron._dist import loopback
from rl_megatron._dist.agree import from_all, on_first_rank, together
from rl_megatron._dist.server_plan import KEY_VARIABLE, URLS_VARIABLE, server_plan
from rl_megatron._dist.server_process import ServerProcess
from rl_megatron._errors import InputError
from rl_megatron._families.spec import ModelSpec


@dataclass(frozen=True)
class RankPlace:
    """Devices are named as in `CUDA_VISIBLE_DEVICES`. A host without GPUs has none."""

    host: str
    device: str | None
    visible: Sequence[str]


@dataclass(frozen=True)
class StartedServers:
    """`processes` are those that this rank looks after."""

    urls: list[str]
    key: str
    processes: list[ServerProcess]


def start_servers(config: RunConfig, spec: ModelSpec, cleanup: ExitStack) -> StartedServers:
    """All ranks call it. It returns before the servers are ready, so they load side by side."""
    if URLS_VARIABLE in os.environ:
        return StartedServers(os.environ[URLS_VARIABLE].split(), os.environ[KEY_VARIABLE], [])
    ranks = from_all(_own_place())
    plan = on_first_rank(lambda: server_plan(config, spec, has_gpus=bool(ranks[0].visible)))
    shares = config.sampling.share_devices
    processes: dict[int, ServerProcess] = {}

    def start() -> None:
        host = loopback.ADDRESS if len({rank.host for rank in ranks}) == 1 else _own_address()
        for index, (rank, devices) in enumerate(place(ranks, plan.count, plan.gpus, shares=shares)):
            if rank == dist.get_rank():
                processes[index] = plan.start(index, host, devices or None)
                cleanup.callback(processes[index].close)

    together(start)
    own = [(index, process.url) for index, process in processes.items()]
    urls = [url for _, url in sorted(pair for some in from_all(own) for pair in some)]
    return StartedServers(urls, plan.command.key, list(processes.values()))


def place(
    ranks: Sequence[RankPlace], count: int, gpus: int, *, shares: bool
) -> list[tuple[int, list[str]]]:
    """For each server, the rank that starts it and its devices. The hosts take turns."""
    slots = []
    hosts = dict.fromkeys(rank.host for rank in ranks)
    for host in hosts:
        here = [rank for rank in ranks if rank.host == host]
        taken = [rank.device for rank in here if rank.device is not None]
        free = taken if shares else [device for device in here[0].visible if device not in taken]
        room = len(free) // gpus if taken else count
        first = ranks.index(here[0])
        slots += [(turn, first, free[turn * gpus : (turn + 1) * gpus]) for turn in range(room)]
    if len(slots) < count:
        whose = "the ranks' GPUs" if shares else "the GPUs that the ranks leave free"
        remedies = "Lower either" + ("" if shares else ", use fewer ranks, or set share_devices")
        raise InputError(
            f"sampling.servers is {count} and server_tp is {gpus}, but {whose} on {len(hosts)} "
            f"host(s) have room for {len(slots)} such server(s). {remedies}"
        )
    return [(rank, devices) for _, rank, devices in sorted(slots)[:count]]


def _own_place() -> RankPlace:
    if not torch.cuda.is_available():
        return RankPlace(socket.gethostname(), None, ())
    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = named.split(",")[:count] if named else list(map(str, range(count)))
    return RankPlace(socket.gethostname(), visible[torch.cuda.current_device()], visible)


def _own_address() -> str:
    """The one by which this host reaches the job's first. Its own name may resolve to loopback."""
    with suppress(KeyError, OSError), socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((os.environ["MASTER_ADDR"], 1))  # sends nothing
        return route.getsockname()[0]
    return socket.gethostbyname(socket.gethostname())
