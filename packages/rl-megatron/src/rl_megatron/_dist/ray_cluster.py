"""The launcher of ranks and servers on a Ray cluster that is already running."""

import functools
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import ray
import torch.distributed as dist
from ray._private.state import available_resources_per_node  # a developer API, with no other name
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rl_megatron._config import Layout
from rl_megatron._dist import loopback, signals
from rl_megatron._dist.launcher import POLL_SECONDS, NoRoom, RankGroup, RankLost, Report, Starter
from rl_megatron._dist.ray_host import RayHost, RayServer
from rl_megatron._dist.ray_nodes import Bundle, Demand
from rl_megatron._dist.server_plan import ServerPlan
from rl_megatron._dist.world import group_timeout, start_process_group
from rl_megatron._errors import InputError, RunError

# The command's variables that its ranks get. They travel as an argument: Ray shows a runtime
# environment in its dashboard, and some of these are keys.
_PASSED_ON = ("RL_", "NCCL_", "GLOO_", "HF_", "WANDB_", "MLFLOW_")
# After a loss, how long to wait for devices that others hold, before going on with fewer.
_BUSY_SECONDS = 60
_RESERVE_SECONDS = 5
_CLOSE_SECONDS = 10
_LARGE_BYTES = 100 << 10  # from here on, Ray stores an argument anew for each call

_stores: list[dist.Store] = []  # on rank 0, between `_open_store` and `_meet`


class RayLauncher(Starter):
    """It finds the cluster as `ray.init("auto")` does, unless the caller is connected already."""

    is_remote = True

    def __init__(self, servers: ServerPlan | None = None) -> None:
        _connect()
        self._servers = servers
        # Chosen once, so that a run which loses its last GPU does not go on on the head's CPUs.
        self._kind = "GPU" if ray.cluster_resources().get("GPU") else "CPU"
        self._patience = group_timeout().total_seconds()

    def after_loss(self, layout: Layout, lost: RankLost) -> None:
        self._patience = _BUSY_SECONDS

    @contextmanager
    def start(self, layout: Layout) -> Iterator[RankGroup]:
        demand = self._demand(layout)
        environment = {k: v for k, v in os.environ.items() if k.startswith(_PASSED_ON)}
        with ExitStack() as cleanup:
            group, of_ranks, of_servers = self._reserve(demand, cleanup)
            actors: list[Any] = []
            cleanup.callback(_close, actors)

            def new_actor(kind: type, bundle: Bundle, *arguments: Any) -> Any:
                """Each takes the group's next bundle."""
                options = {"num_cpus": 0, f"num_{self._kind.lower()}s": bundle.devices}
                place = PlacementGroupSchedulingStrategy(group, len(actors))
                maker = ray.remote(kind).options(**options, scheduling_strategy=place)
                actors.append(maker.remote(*arguments))
                return actors[-1]

            nodes = {node["NodeID"]: node for node in ray.nodes()}

            def listens_on(bundle: Bundle) -> str:
                """Only what a rank on another node must reach goes on the network."""
                is_local = all(other.node == bundle.node for other in of_ranks)
                return loopback.ADDRESS if is_local else nodes[bundle.node]["NodeManagerAddress"]

            servers = [new_actor(RayServer, bundle) for bundle in of_servers]
            if self._servers is not None:
                places = list(zip(servers, map(listens_on, of_servers), strict=True))
                environment |= _start_servers(self._servers, places, environment)
            hosts: list[_Host] = []
            for bundle in of_ranks:
                node = nodes[bundle.node]
                first = hosts[-1].ranks.stop if hosts else 0
                own = range(first, first + bundle.devices // demand.per_rank)
                cores_a_device = node["Resources"].get("CPU", 0) / node["Resources"][self._kind]
                threads = max(1, int(cores_a_device * demand.per_rank))
                actor = new_actor(RayHost, bundle, own, threads, environment, listens_on(bundle))
                hosts.append(_Host(actor, own, node["NodeManagerAddress"]))
            yield _joined(hosts, servers, listens_on(of_ranks[0]))

    def _demand(self, layout: Layout) -> Demand:
        on_cpus = self._kind == "CPU"
        threads = os.environ.get("OMP_NUM_THREADS", "")
        per_rank = max(1, int(threads)) if on_cpus and threads.isdecimal() else 1
        if (plan := self._servers) is None:
            return Demand(self._kind, layout, per_rank)
        return Demand(self._kind, layout, per_rank, plan.count, 1 if on_cpus else plan.gpus)

    def _reserve(
        self, demand: Demand, cleanup: ExitStack
    ) -> tuple[PlacementGroup, list[Bundle], list[Bundle]]:
        """All devices or none, so that two jobs cannot each hold half and wait for the other.

        It asks again and again, because Ray goes on listing a dead node for some seconds.
        """
        began = time.monotonic()
        has_told = False
        while True:
            alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
            demand.place(self._devices(alive))
            waited = time.monotonic() - began
            try:
                ranks, servers = demand.place(
                    self._devices(available_resources_per_node()), " free"
                )
            except NoRoom as busy:
                if waited > self._patience:
                    raise
                if waited > _RESERVE_SECONDS and not has_told:
                    has_told = True
                    print(f"rl-megatron: {busy}; waiting", file=sys.stderr, flush=True)
                time.sleep(POLL_SECONDS)
                continue
            group = placement_group(
                [{self._kind: bundle.devices} for bundle in servers + ranks],
                bundle_label_selector=[{"ray.io/node-id": x.node} for x in servers + ranks],
            )
            with ExitStack() as attempt:
                attempt.callback(remove_placement_group, group)
                if group.wait(_RESERVE_SECONDS):
                    cleanup.enter_context(attempt.pop_all())
                    return group, ranks, servers
            if waited > group_timeout().total_seconds():
                raise RunError("Ray lists enough free devices, but does not hand them out")

    def _devices(self, nodes: dict[str, dict[str, float]]) -> dict[str, int]:
        return {node: int(resources.get(self._kind, 0)) for node, resources in nodes.items()}


def _connect() -> None:
    """The connection stays until Python ends, as other launchers of this script may share it."""
    if ray.is_initialized():
        return
    # Ray would replace our handler with one that exits at once, without a save.
    with signals.handling((signal.SIGTERM,), signal.getsignal(signal.SIGTERM)):
        try:
            ray.init("auto", log_to_driver=False, logging_level=logging.ERROR)
        except ConnectionError as error:
            raise InputError(
                f"--launcher ray: no running cluster was found; name one in RAY_ADDRESS ({error})"
            ) from None


def _start_servers(
    plan: ServerPlan, servers: list[tuple[Any, str]], environment: dict[str, str]
) -> dict[str, str]:
    """From their actors and addresses. Returns the variables that lead ranks to them."""
    starts = [
        actor.start.remote(plan, index, environment, address)
        for index, (actor, address) in enumerate(servers)
    ]
    try:
        urls = ray.get(starts)
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise _failure(error, "a server was lost") from None
    return plan.rank_environment(urls)


def _failure(error: RayError, what: str) -> RunError:
    if getattr(error, "actor_init_failed", False):  # as when a node lacks this package
        return RunError(f"cannot start on a node of the Ray cluster: {error}")
    lost = RankLost(f"{what}: {str(error).strip().splitlines()[-1]}")
    lost.was_killed = True
    return lost


def _close(actors: list[Any]) -> None:
    """The placement group's end kills them. This frees their devices before Ray hands those on."""
    closings = [actor.close.remote() for actor in actors]
    if closings:
        ray.wait(closings, num_returns=len(closings), timeout=_CLOSE_SECONDS)


@dataclass
class _Host:
    """The command's handle on a `RayHost`. `busy` are its ranks that are still in a call."""

    actor: Any
    ranks: range
    address: str
    busy: set[int] = field(default_factory=set)


class _RayRanks(RankGroup):
    # The victims of a lost node report sooner than Ray does.
    grace = 3.0

    def __init__(self, hosts: list[_Host], servers: list[Any]) -> None:
        super().__init__(hosts[-1].ranks.stop)
        self._hosts = hosts
        self._asked: dict[Any, _Host] = {}
        self._pings = {server.is_there.remote(): server for server in servers}
        self._lost_server: RunError | None = None

    def call_packed(self, messages: Sequence[bytes]) -> Any:
        try:
            return super().call_packed(messages)
        except RunError:
            if self._lost_server is None or signals.received():
                raise
            raise self._lost_server from None

    def send(self, messages: Sequence[bytes]) -> None:
        is_common = len(messages) == 1
        common: Any = (
            ray.put(messages) if is_common and len(messages[0]) > _LARGE_BYTES else messages
        )
        for host in self._hosts:
            host.busy = set(host.ranks)
            own = common if is_common else messages[host.ranks.start : host.ranks.stop]
            self._asked[host.actor.exchange.remote(own)] = host

    def receive(self) -> dict[int, Report]:
        self._check_servers()
        reports: dict[int, Report] = {}
        for answer in ray.wait(list(self._asked), timeout=POLL_SECONDS)[0]:
            host = self._asked.pop(answer)
            reports |= self._news(host, answer)
            host.busy -= reports.keys()
            if host.busy:
                self._asked[host.actor.exchange.remote()] = host
        return reports

    def signal(self, number: int) -> None:
        for host in self._hosts:
            host.actor.signal.remote(number)

    def _check_servers(self) -> None:
        """The ranks would wait long for a server whose node is gone. Being sound, they can save."""
        if self._lost_server is not None or not self._pings:
            return
        for answer in ray.wait(list(self._pings), timeout=0)[0]:
            server = self._pings.pop(answer)
            try:
                ray.get(answer)
                self._pings[server.is_there.remote()] = server
            except RayError as error:
                self._lost_server = _failure(error, "a server was lost with its node")
                self.signal(signal.SIGUSR1)

    def _news(self, host: _Host, answer: Any) -> dict[int, Report]:
        try:
            reports, stdout, stderr = ray.get(answer)
        except RayTaskError:
            raise
        except RayError as error:
            first, last = host.ranks[0], host.ranks[-1]
            who = f"rank {first} was" if first == last else f"ranks {first} to {last} were"
            lost = _failure(error, f"{who} lost on the node {host.address}")
            return dict.fromkeys(host.busy, Report(time.time(), error=lost, has_died=True))
        for stream, text in ((sys.stdout, stdout), (sys.stderr, stderr)):
            if text:
                print(text, end="", file=stream, flush=True)
        return reports


def _joined(hosts: list[_Host], servers: list[Any], address: str) -> RankGroup:
    """The hosts' ranks, once they have their process group. They meet at `address`."""
    ranks = _RayRanks(hosts, servers)
    port = ranks.call([functools.partial(_open_store, address, x) for x in range(ranks.size)])
    meet = functools.partial(_meet, address, port, ranks.size)
    ranks.call([functools.partial(meet, rank, x.ranks) for x in hosts for rank in x.ranks])
    return ranks


def _open_store(address: str, rank: int) -> int:
    """On a free port of that address. By itself the store would listen on all of the node's."""
    if rank:
        return 0
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    _stores.append(dist.TCPStore(address, port, is_master=True, **options))
    return port


def _meet(address: str, port: int, size: int, rank: int, neighbours: range) -> None:
    store = _stores.pop() if rank == 0 else dist.TCPStore(address, port, timeout=group_timeout())
    start_process_group(store, rank, size, device=neighbours.index(rank))
