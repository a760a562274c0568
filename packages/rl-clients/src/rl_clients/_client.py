"""The public client, which orders requests and weight updates."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import AsyncIterator, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Literal, Self

from rl_clients._engine import Engine, Requirements
from rl_clients._errors import Unavailable
from rl_clients._http import Endpoint, base_urls, new_session
from rl_clients._messages import Answer, Probe, Request, integer, positive
from rl_clients._pool import Pool
from rl_clients._server import Server, TargetWeights
from rl_clients._sglang import SGLang
from rl_clients._updates import compare, load, stream
from rl_clients._vllm import VLLM
from rl_clients._weights import (
    Bucket,
    checked_adapter,
    checked_buckets,
    checked_folder,
    write_buckets,
)

_ENGINES: dict[str, type[Engine]] = {"vllm": VLLM, "sglang": SGLang}


class Client:
    """Samples from vLLM or SGLang servers, and keeps the trainer's weights on them.

    Use it in `async with`, on one event loop. Entering checks each server's settings. Calls take
    effect in the order in which they start: an update waits for earlier requests, and later
    ones wait for it. Keys are read from RL_CLIENTS_API_KEY and RL_CLIENTS_ADMIN_KEY.

    Args:
        urls: Each server's own address, such as "http://node1:8000".
        timeout: Seconds for one call to a server, be it a whole answer or a load of weights.
        retries: A failed request is tried as often as there are servers, plus this.
        patience: Seconds to wait for a server when none is in service.
        max_concurrency: Requests at a time on each server. The rest wait here.
        experts_per_token: For a mixture of experts, give this to get each answer's routing.
        context_length: The most tokens, of prompt and answer together, that you will ask for.
            A server with a shorter context is refused, since it would cut answers short.
        require_float32: Refuse a server that holds its weights in a narrower type, which would
            round away small updates such as a merged LoRA adapter's. One that takes adapters is
            refused only if it is sent whole weights.
        key: For all calls, in place of those in the environment.
        wait_for_all: For servers that you have just started. Entering then waits for every one,
            for up to `patience` seconds.
    """

    def __init__(
        self,
        engine: Literal["vllm", "sglang"],
        urls: Sequence[str] | str,
        *,
        timeout: float = 1200.0,
        retries: int = 2,
        patience: float = 120.0,
        max_concurrency: int = 256,
        experts_per_token: int | None = None,
        context_length: int | None = None,
        require_float32: bool = False,
        key: str | None = None,
        wait_for_all: bool = False,
    ) -> None:
        if engine not in _ENGINES:
            # Not quoted: with the arguments swapped it is a URL, which may hold a password.
            raise ValueError("engine must be 'vllm' or 'sglang'")
        self._engine = _ENGINES[engine]
        self._urls = base_urls(urls)
        self._timeout = positive("timeout", timeout)
        self._patience = positive("patience", patience)
        self._retries = integer("retries", retries, least=0)
        self._max_concurrency = integer("max_concurrency", max_concurrency, least=1)
        if experts_per_token is not None:
            experts_per_token = integer("experts_per_token", experts_per_token, least=1)
        if context_length is not None:
            context_length = integer("context_length", context_length, least=2)
        self._required = Requirements(experts_per_token, context_length, require_float32)
        self._key = key
        self._wait_for_all = wait_for_all
        self._pool: Pool | None = None

    async def __aenter__(self) -> Self:
        if self._pool is not None:
            raise RuntimeError("this client is already open")
        # asyncio's lock is first come, first served, so the order of calls decides the version.
        self._order_lock = asyncio.Lock()
        self._idle = asyncio.Event()
        self._running = 0
        self._written: list[Path] = []
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._remove_written)
            session = await stack.enter_async_context(new_session())
            endpoints = (Endpoint(url, session, self._timeout, self._key) for url in self._urls)
            engines = (self._engine(http, self._required) for http in endpoints)
            servers = [Server(engine, self._max_concurrency) for engine in engines]
            pool = Pool(servers, self._retries, self._patience)
            stack.push_async_callback(pool.close)
            await pool.open(all_are_starting=self._wait_for_all)
            self._pool = pool
            self._cleanup = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._pool = None
        await self._cleanup.aclose()

    async def generate(
        self,
        prompt: Sequence[int],
        *,
        seed: int,
        max_new_tokens: int,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        stop: Sequence[str] = (),
        end_ids: Sequence[int] = (),
        key: Hashable = None,
    ) -> Answer:
        """Sample one answer to a prompt's token ids.

        Args:
            temperature: 0 is greedy, with the log-probabilities of temperature 1.
            top_p: Below 1 it needs `top_k`, or the servers do not say which ids they kept.
            stop: Strings that end the answer. The server needs its tokenizer for these.
            end_ids: Tokens that end the answer, besides the model's own end-of-text tokens.
            key: Requests with one key go to one server, whose cache holds their shared prefix.

        Raises:
            ServerError: The server refused the request, cut the answer short, or computed NaN.
            NoServerError: No server could answer it.
        """
        request = Request(prompt, seed, max_new_tokens, temperature, top_p, top_k, stop, end_ids)
        pool = self._open_pool()
        async with self._order_lock:  # Held only to queue behind an earlier update.
            self._running += 1
        try:
            return await pool.generate(request, key)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def load_weights(
        self, folder: str | os.PathLike[str], *, version: int, probe: Probe | None = None
    ) -> None:
        """Make every server load a folder of safetensors, which they must see at the same path.

        Keep the folder until the next update, for a server that restarts in between.

        Raises:
            ServerError: A server refused the weights or failed the probe. It gets no more work.
        """
        weights = _weights(version, probe, is_sender=True)
        async with self._exclusive() as pool:
            await self._load(pool, weights, checked_folder(folder))

    @property
    def takes_adapters(self) -> bool:
        """Whether any server that has been reached was started with LoRA."""
        return any(server.engine.takes_adapters for server in self._open_pool().servers)

    async def load_adapter(
        self, folder: str | os.PathLike[str], *, version: int, probe: Probe | None = None
    ) -> None:
        """Like `load_weights`, for the folder of a LoRA adapter in PEFT's format.

        The servers keep the weights that they have, and later requests go through the adapter.
        """
        weights = _weights(version, probe, is_sender=True)
        weights.is_adapter = True
        async with self._exclusive() as pool:
            await self._load(pool, weights, checked_adapter(folder))

    async def send_weights(
        self,
        buckets: Iterable[Bucket],
        *,
        version: int,
        probe: Probe | None = None,
        folder: str | os.PathLike[str] | None = None,
        copies: Iterable[Bucket] | None = None,
    ) -> None:
        """Like `load_weights`, from tensors under Hugging Face's names, a bucket at a time.

        Args:
            buckets: Each is a dict of tensors, or (name, tensor) pairs. They are drawn on the
                loop's thread, and to their end even if this fails, since other ranks may be
                helping to gather them. A bucket's memory may be reused for the next.
            folder: A shared folder, in which the client writes the buckets and later removes
                them. Without one they are broadcast over a process group.
            copies: The same buckets on the host, such as a list that drawing them fills. A server
                that restarts after a broadcast is sent these, and else waits for the next update.
        """
        source = iter(buckets)
        try:
            weights = _weights(version, probe, is_sender=True)
            async with self._exclusive() as pool:
                if folder is None:
                    await self._wait_until_idle()
                    await stream(pool, weights, checked_buckets(source), copies)
                else:  # Earlier requests go on while the files are written.
                    self._written.append(
                        await write_buckets(checked_buckets(source), folder, version)
                    )
                    await self._load(pool, weights, self._written[-1])
        except Exception:
            for _ in source:  # Other ranks wait in the gathers that make each bucket.
                pass
            raise

    async def nccl_mismatch(self) -> str | None:
        """Why CUDA tensors could not be broadcast to some server that is in reach, or None.

        NCCL needs one version and one NCCL_CUMEM_ENABLE on both sides.
        """
        for server in self._open_pool().servers:
            # One that is away now is checked before its first broadcast.
            with contextlib.suppress(Unavailable):
                if server.reachable and (mismatch := await server.engine.nccl_mismatch()):
                    return mismatch
        return None

    async def expect_weights(self, *, version: int, adapter: bool = False) -> None:
        """Accept only this version from now on, where another process's client sends it."""
        weights = _weights(version, None, is_sender=False)
        weights.is_adapter = adapter
        async with self._exclusive() as pool:
            await self._wait_until_idle()
            pool.expect(weights)

    async def check(self, probe: Probe) -> dict[str, float]:
        """Compare the servers with the trainer now, and any that comes back before it serves.

        Returns:
            The mean absolute difference in log-probability, for each address in service.

        Raises:
            ServerError: A server failed the probe. It gets no more work.
        """
        _check_probe(probe)
        async with self._exclusive() as pool:
            return await compare(pool, probe)

    async def sleep(self) -> None:
        """Make the servers give up their GPUs' memory, for a trainer on the same ones.

        It waits for earlier requests, and for any server that is coming back. Ask for nothing
        else before `wake`.
        """
        async with self._exclusive() as pool:
            await self._wait_until_idle()
            await pool.sleep()

    async def wake(self) -> None:
        """Put the servers back in service, with the weights that they had."""
        async with self._exclusive() as pool:
            await pool.wake()

    def _open_pool(self) -> Pool:
        if self._pool is None:
            raise RuntimeError("this client is not open: use it inside `async with`")
        return self._pool

    @contextlib.asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[Pool]:
        """Wait for earlier updates, and hold back every later call until the block ends."""
        pool = self._open_pool()
        async with self._order_lock:
            try:
                yield pool
            finally:
                self._remove_written(keep=pool.weights.folder)

    async def _wait_until_idle(self) -> None:
        if self._running:
            self._idle.clear()
            await self._idle.wait()

    async def _load(self, pool: Pool, weights: TargetWeights, folder: Path) -> None:
        await self._wait_until_idle()
        await load(pool, weights, folder)

    def _remove_written(self, keep: Path | None = None) -> None:
        for folder in set(self._written) - {keep}:
            self._written.remove(folder)
            shutil.rmtree(folder, ignore_errors=True)


def _weights(version: int, probe: Probe | None, is_sender: bool) -> TargetWeights:
    if probe is not None:
        _check_probe(probe)
    return TargetWeights(integer("version", version, least=0), is_sender, probe=probe)


def _check_probe(probe: object) -> None:
    if not isinstance(probe, Probe):
        raise TypeError(f"probe must be a Probe, not {type(probe).__name__}")
