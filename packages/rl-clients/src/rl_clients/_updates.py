"""What all servers do together: take new weights, and be compared with the trainer."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rl_clients._errors import Unavailable
from rl_clients._messages import Probe
from rl_clients._pool import Pool, Step, raise_refusals
from rl_clients._server import Server, Weights

if TYPE_CHECKING:
    from torch import Tensor


async def load(pool: Pool, weights: Weights, folder: Path) -> None:
    weights.folder = folder
    async with _updating(pool, weights) as on_each:
        await on_each(lambda server: server.load(weights, folder))
    await pool.wait_for_service()


async def stream(pool: Pool, weights: Weights, buckets: "Iterator[Mapping[str, Tensor]]") -> None:
    bucket = next(buckets, None)  # First, so that a faulty source leaves the servers as they are.
    async with _updating(pool, weights) as on_each:
        await on_each(Server.begin_update)
        while bucket is not None:
            await on_each(functools.partial(_send, bucket))
            bucket = next(buckets, None)
        await on_each(lambda server: server.finish_update(weights))
    await pool.wait_for(lambda server: server.serving, seconds=0)  # None can catch up later.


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
    pool: Pool, weights: Weights
) -> AsyncIterator[Callable[[Step], Awaitable[None]]]:
    """Give a way to take the servers through the same steps. One that fails a step drops out."""
    await pool.wait_for(lambda server: server.reachable)
    pool.expect(weights)
    servers = [server for server in pool.servers if server.reachable]
    for server in servers:
        pool.withdraw(server)
    async with contextlib.AsyncExitStack() as stack:
        for server in servers:
            await stack.enter_async_context(server.changing)
            server.trouble = None
            pool.withdraw(server)  # Again, in case it was brought in while we waited.
        try:
            yield lambda step: pool.on_each([s for s in servers if s.trouble is None], step)
        except BaseException as error:
            for server in servers:
                server.trouble = Unavailable(f"{server.url}'s update broke off: {error!r}")
            raise
        for server in servers:
            if server.trouble is None:
                pool.admit(server)
        raise_refusals(servers)
