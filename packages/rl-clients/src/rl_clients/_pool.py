"""Load balancing, retries and health checks over several servers."""

import asyncio
import contextlib
import itertools
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Sequence

from rl_clients._errors import NoServerError, ServerError, Unavailable
from rl_clients._messages import Answer, Request
from rl_clients._server import Server, TargetWeights

log = logging.getLogger("rl_clients")

_FIRST_BACKOFF = 0.05
_LONGEST_BACKOFF = 2.0
_HEARTBEAT_SECONDS = 5.0
_MAX_KEYS = 1 << 16

ServerAction = Callable[[Server], Awaitable[object]]


def _backoff_seconds(failures: int) -> float:
    return min(_FIRST_BACKOFF * 2 ** min(failures, 16), _LONGEST_BACKOFF)


def raise_refusals(servers: Sequence[Server]) -> None:
    if refusals := [str(server.failure) for server in servers if server.refused]:
        raise ServerError("\n".join(refusals))


class Pool:
    """Routes requests to healthy servers. Each has a task that brings it back after a failure."""

    def __init__(self, servers: Sequence[Server], retries: int, patience: float) -> None:
        self.servers = servers
        self._retries = retries
        self._patience = patience
        self.weights = TargetWeights()
        self._server_of_key: OrderedDict[Hashable, Server] = OrderedDict()
        self._choices = itertools.count(1)
        self._changed = asyncio.Event()
        self._is_asleep = False
        self._expects_failures = False
        self._watchers = [asyncio.create_task(self._watch(server)) for server in servers]

    async def open(self, *, all_are_starting: bool) -> None:
        """Return when every server has been tried, and one is there, or else all that started."""
        if all_are_starting:
            self._expects_failures = True
            await self._wait_for_all(lambda server: server.serving, stop_at_refusal=True)
            self._expects_failures = False
        while not all(server.serving or server.failure for server in self.servers):
            await self._changed.wait()
        await self.wait_for(lambda server: server.reachable or server.refused)
        raise_refusals(self.servers)

    async def sleep(self) -> None:
        # One that is still coming back would keep its memory.
        await self._wait_for_all(lambda server: server.serving or server.refused)
        self._is_asleep = True
        serving = [server for server in self.servers if server.serving]
        for server in serving:
            self.withdraw(server)

        async def sleep(server: Server) -> None:
            async with server.changing:
                await server.sleep()

        await self.on_each(serving, sleep)
        raise_refusals(serving)

    async def wake(self) -> None:
        async def wake(server: Server) -> None:
            await server.wake()
            await self._look_for_restart(server)
            self.admit(server)

        try:
            await self.on_each([server for server in self.servers if server.is_asleep], wake)
        finally:
            self._is_asleep = False

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for server in self.servers:  # Requests that are still waiting then fail at once.
            server.failure = ServerError(f"{server.url}: the client was closed")
            self.withdraw(server)
        await asyncio.wait(self._watchers)
        await asyncio.gather(*(server.engine.close() for server in self.servers))

    async def generate(self, request: Request, key: Hashable) -> Answer:
        failures = 0
        while True:
            server = self._choose(key)
            if server is None:
                await self.wait_for_service()
                continue
            server.requests += 1
            try:
                async with server.slots:
                    if server.serving:  # It may have failed while we waited for a slot.
                        return await server.generate(request, self.weights.version)
                continue
            except Unavailable as error:
                if server.serving:
                    self.mark_failed(server, error)
                failures += 1
                if failures >= len(self.servers) + self._retries:
                    message = f"a request failed {failures} times. The last time, {error}"
                    raise NoServerError(message) from None
            finally:
                server.requests -= 1
            if failures >= len(self.servers):  # Until then, another server is tried at once.
                await asyncio.sleep(_backoff_seconds(3 + failures - len(self.servers)))

    def _choose(self, key: Hashable) -> Server | None:
        """Return the server whose prefix cache knows `key`, or else the least busy one."""
        server = self._server_of_key.get(key)
        if server is None or not server.serving:
            serving = (server for server in self.servers if server.serving)
            server = min(serving, key=lambda s: (s.requests, s.last_chosen), default=None)
            if server is None:
                return None
            server.last_chosen = next(self._choices)
        if key is not None:
            self._server_of_key[key] = server
            self._server_of_key.move_to_end(key)
            if len(self._server_of_key) > _MAX_KEYS:
                self._server_of_key.popitem(last=False)
        return server

    def expect(self, weights: TargetWeights) -> None:
        """From now on, accept only servers that hold these weights."""
        self.weights = weights
        self._server_of_key.clear()  # New weights empty the caches, so the load can spread afresh.
        for server in self.servers:
            server.failed_loads = 0
            server.engine.uses_adapter = weights.is_adapter
            if server.refused:
                server.failure = Unavailable(str(server.failure))  # It gets another chance.

    async def wait_for_service(self) -> None:
        await self.wait_for(lambda server: server.serving)

    async def on_each(self, servers: Sequence[Server], step: ServerAction) -> None:
        """Run `step` on all of them at once. One that fails is taken out of service."""

        async def attempt(server: Server) -> None:
            try:
                with server.engine.explain_errors():
                    await step(server)
            except ServerError as error:
                self.mark_failed(server, error)

        await asyncio.gather(*map(attempt, servers))

    def mark_failed(self, server: Server, error: ServerError) -> None:
        is_news = server.failure is None or type(error) is not type(server.failure)
        if is_news and not self._expects_failures:
            log.warning("%s. It gets no work for now.", error)
        server.failure = error
        self.withdraw(server)

    async def _watch(self, server: Server) -> None:
        """Whenever the server is out of service, try to bring it in."""
        failures = 0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    while server.serving:
                        failures = 0
                        await self._changed.wait()
            async with server.changing:
                if self._is_asleep:
                    pass  # It could not answer.
                elif not server.serving:
                    await self.on_each([server], self._restore)
                elif self.weights.is_sender:
                    await self.on_each([server], self._look_for_restart)
            if not server.serving:
                await asyncio.sleep(_backoff_seconds(failures))
                failures += 1

    async def _look_for_restart(self, server: Server) -> None:
        """Notice a restart even with no request of ours: other ranks may wait for the weights."""
        weights = self.weights
        if not server.holds(weights, await server.engine.label()):
            raise Unavailable(f"{server.url} no longer has version {weights.version}")

    async def _restore(self, server: Server) -> None:
        """Check a server, give it the current weights if it lacks them, and put it in service."""
        weights = self.weights
        try:
            await server.wake()  # If that failed when the others woke.
            label = await server.engine.label()
            if server.reachable and (server.refused or server.failed_loads > self._retries):
                return  # Only a restart or other weights can help.
            await server.engine.read_settings()
        except Exception:
            server.reachable = False
            server.failed_loads = 0
            raise
        server.reachable = True
        if server.holds(weights, label):
            await server.verify(weights)
        elif weights.can_be_sent_again:
            server.failed_loads += 1
            await server.load(weights)
        else:
            wanted = "new weights" if weights.version is None else f"version {weights.version}"
            has = server.engine.http.quote(str(label))
            raise Unavailable(f"{server.url} has the weights {has}, and waits for {wanted}")
        if weights is self.weights:  # Else an update began meanwhile, and will admit it.
            self.admit(server)

    def admit(self, server: Server) -> None:
        if server.failure is not None and not self._expects_failures:
            log.warning("%s is in service again.", server.url)
        server.serving = True
        server.failure = None
        server.failed_loads = 0
        self._notify()

    def withdraw(self, server: Server) -> None:
        server.serving = False
        self._notify()

    def _notify(self) -> None:
        """Wake whoever waits for a server's state to change."""
        self._changed.set()
        self._changed.clear()

    async def wait_for(
        self, condition: Callable[[Server], bool], seconds: float | None = None
    ) -> None:
        """Wait until some server meets the condition, or raise with what became of each."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._patience if seconds is None else seconds):
                while not any(map(condition, self.servers)):
                    if all(server.refused for server in self.servers):
                        break
                    await self._changed.wait()
        if not any(map(condition, self.servers)):
            reasons = (
                server.failure or f"{server.url} is being checked" for server in self.servers
            )
            raise NoServerError("no server is left:" + "".join(f"\n  {why}" for why in reasons))

    async def _wait_for_all(
        self, condition: Callable[[Server], bool], *, stop_at_refusal: bool = False
    ) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while not all(map(condition, self.servers)):
                    raise_refusals(self.servers if stop_at_refusal else ())
                    await self._changed.wait()
        if late := [server for server in self.servers if not condition(server)]:
            reasons = "".join(f"\n  {server.failure or server.url}" for server in late)
            raise NoServerError(f"not every server was ready in {self._patience:g} s:{reasons}")
