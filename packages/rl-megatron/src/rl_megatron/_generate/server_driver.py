"""A draw on servers: starting them, sending the weights, and taking turns on shared GPUs."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

from rl_megatron._config import RunConfig
from rl_megatron._dist.agree import from_all, is_shared, on_first_rank, together
from rl_megatron._dist.notices import warn_once
from rl_megatron._dist.server_places import start_servers
from rl_megatron._dist.server_plan import (
    check_takes_whole_weights,
    may_send_adapter,
)
from rl_megatron._dist.server_process import ServerProcess
from rl_megatron._dist.watch import now_doing
from rl_megatron._families.hf_config import end_tokens
from rl_megatron._generate.driver import GeneratorDriver
from rl_megatron._generate.event_loop import BackgroundLoop
from rl_megatron._generate.server_weights import ServersFailed, ServerWeights, StagedWeights
from rl_megatron._generate.servers import Servers
from rl_megatron._learner.learner import ShardedModel, network_of
from rl_megatron._learner.offload import networks_on_host

T = TypeVar("T")


def server_driver(
    config: RunConfig, policy: ShardedModel, tokenizer: Any, longest_episode: int
) -> GeneratorDriver:
    kind = _SharingDriver if config.sampling.share_devices else _ServerDriver
    return kind(config, policy, tokenizer, longest_episode)


def _uses_nccl(policy: ShardedModel) -> bool:
    return network_of(policy).ranks.device.type == "cuda"


class _ServerDriver(GeneratorDriver):
    """For servers with devices of their own, which draw while the ranks train."""

    def __init__(
        self, config: RunConfig, policy: ShardedModel, tokenizer: Any, longest_episode: int
    ) -> None:
        self._config = config
        self._spec = spec = network_of(policy).spec
        self._weights = ServerWeights(config, policy, tokenizer)
        self._servers = Servers(config, spec, self._weights, tokenizer, longest_episode)
        super().__init__(self._servers, policy, end_tokens(spec, tokenizer.eos_token_id))
        self._cleanup = ExitStack()
        self._processes: list[ServerProcess] = []
        self._sends_adapter = False
        self._staged: StagedWeights | None = None
        self._has_redrawn = False

    def recall_weights(self, version: int) -> bool:
        lost = self._weights.lost
        if lost is None or lost.version != version:
            return False
        self._staged = lost
        return True

    def start(self, version: int, work: Callable[[], Awaitable[T]]) -> Callable[[], T]:
        wait = super().start(version, work)
        staged = self._stage(version)

        def finish() -> T:
            try:
                result = wait()
            except ServersFailed:
                if self._config.sampling.lag and self.runs_beside_training:
                    self._weights.keep_as_lost(staged)
                    self._has_redrawn = False
                raise
            self._has_redrawn |= staged == self._weights.lost
            return result

        return finish

    def close(self) -> None:
        with self._cleanup:
            super().close()
        self._weights.remove_others(None)
        if self._has_redrawn:
            self._weights.forget_lost()

    def _open(self) -> None:
        sampling = self._config.sampling
        if sampling.servers:
            now_doing("waiting for the servers to start")
            started = start_servers(self._config, self._spec, self._cleanup)
            self._processes = started.processes
            self._servers.connect(started.urls, started.key)
        else:
            self._servers.connect(sampling.urls, None)
        together(lambda: self._wait(self._servers.open()))
        if may_send_adapter(self._spec, sampling):
            self._sends_adapter = on_first_rank(lambda: self._servers.client.takes_adapters)
        if not self._sends_adapter:
            # `train` checks this too, but cannot know whether the servers take adapters.
            check_takes_whole_weights(self._config, self._spec)
            if self._weights.streams and _uses_nccl(self._policy):
                self._check_nccl()

    def _check_nccl(self) -> None:
        """The folder gives the servers the same weights, so the run need not stop."""
        if mismatch := on_first_rank(lambda: self._wait(self._servers.nccl_mismatch())):
            self._weights.streams = False
            warn_once(
                "sampling.stream_weights is turned off, as %s. The weights go through %s, which "
                "the servers must see at the same path",
                mismatch,
                self._weights.folder,
            )

    def _stage(self, version: int) -> StagedWeights:
        if self._staged is None or self._staged.version != version:
            self._staged = self._weights.stage(version, as_adapter=self._sends_adapter)
        return self._staged

    def _send_weights(self, version: int) -> None:
        staged = self._stage(version)

        def send() -> None:
            if staged.name is None:
                self._stream(lambda weights: self._servers.load(staged, weights))
            else:
                self._wait(self._servers.load(staged))

        together(send)
        self._weights.remove_others(staged)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        """A server may take minutes to start, so a signal to stop ends the wait."""
        events = cast(BackgroundLoop, self._events)
        return events.wait(events.start(work))


class _SharingDriver(_ServerDriver):
    """For servers on the ranks' devices. Each side gives up its memory while the other works."""

    @property
    def runs_beside_training(self) -> bool:
        return False

    def start(self, version: int, work: Callable[[], Awaitable[T]]) -> Callable[[], T]:
        self._ensure_open()
        self._stage(version)  # while the trainer still has its weights
        with self._servers_turn():
            together(lambda: self._wait(self._servers.wake()))
            result = super().start(version, work)()
        return lambda: result

    def _open(self) -> None:
        with self._servers_turn():  # a server sizes its cache by the memory that it finds free
            super()._open()

    @contextmanager
    def _servers_turn(self) -> Iterator[None]:
        with ExitStack() as stack:
            # No rank goes on until all have made room.
            together(lambda: stack.enter_context(networks_on_host()))
            try:
                self._let_servers_start(True)
                yield
                together(lambda: self._wait(self._servers.sleep()))
                self._let_servers_start(False)
            except BaseException as error:
                # The run is over, and needs its memory back to save.
                self._cleanup.close()
                if is_shared(error):
                    from_all(None)  # another rank may be ending the server on this one's device
                raise

    def _let_servers_start(self, may_start: bool) -> None:
        for process in self._processes:
            process.may_start = may_start
