"""Weight updates and probes, on all servers at once."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rl_clients._errors import Unavailable
from rl_clients._messages import Probe
from rl_clients._pool import Pool, ServerAction, raise_refusals
from rl_clients._server import Server, TargetWeights
from rl_clients._weights import Bucket

if TYPE_CHECKING:
    from torch import Tensor


async def load(pool: Pool, weights: TargetWeights, folder: Path) -> None:
    weights.folder = folder
    async with _updating(pool, weights) as on_each:
        await on_each(lambda server: server.load(weights))
    await pool.wait_for_service()


async def stream(
    pool: Pool,
    weights: TargetWeights,
    buckets: "Iterator[Mapping[str, Tensor]]",
    copies: Iterable[Bucket] | None,
) -> None:
    bucket = next(buckets, None)  # First, so that a faulty source leaves the servers as they are.
    async with _updating(pool, weights) as on_each:
        await on_each(lambda server: server.begin_update(weights))
        while bucket is not None:
            await on_each(functools.partial(_send, bucket))
            bucket = next(buckets, None)
        weights.copies = copies  # Only now, as the caller may have been making them.
        await on_each(lambda server: server.finish_update(weights))
    # Without copies, none can catch up later.
    await pool.wait_for(lambda server: server.serving, seconds=0 if copies is None else None)


async def _send(bucket: "Mapping[str, Tensor]", server: Server) -> None:
    await server.engine.receive(bucket)


async def compare(pool: Pool, probe: Probe) -> dict[str, float]:
    gaps: dict[str, float] = {}

    async def measure(server: Server) -> None:
        gaps[server.url] = await server.compare(probe)

    pool.weights.probe = probe
    await pool.wait_for_service()
    serving = [server for server in pool.servers if server.serving]
    await pool.on_each(serving, measure)
    raise_refusals(serving)
    await pool.wait_for_service()
    return gaps


@contextlib.asynccontextmanager
async def _updating(
    pool: Pool, weights: TargetWeights
) -> AsyncIterator[Callable[[ServerAction], Awaitable[None]]]:
    """Yield a function that runs a step on every server. One that fails a step drops out."""
    await pool.wait_for(lambda server: server.reachable)
    pool.expect(weights)
    servers = [server for server in pool.servers if server.reachable]
    for server in servers:
        pool.withdraw(server)
    async with contextlib.AsyncExitStack() as stack:
        for server in servers:
            await stack.enter_async_context(server.changing)
            server.failure = None
            pool.withdraw(server)  # Again, in case it was brought in while we waited.
        try:
            yield lambda step: pool.on_each([s for s in servers if s.failure is None], step)
        except BaseException as error:
            for server in servers:
                server.failure = Unavailable(f"{server.url}'s update broke off: {error!r}")
            raise
        for server in servers:
            if server.failure is None:
                pool.admit(server)
        raise_refusals(servers)
