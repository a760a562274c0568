"""Answers from vLLM or SGLang. Every rank has a client, and rank 0's sends the weights."""

import contextlib
from collections.abc import Awaitable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from rl_clients import Client, ServerError
from rl_envs.support import all_of, escaped
from rl_megatron._config import RunConfig
from rl_megatron._dist.server_plan import log_file
from rl_megatron._families.hf_config import end_tokens
from rl_megatron._families.spec import ModelSpec
from rl_megatron._generate.interface import Answer, Generator, Request
from rl_megatron._generate.server_weights import ServersFailed, ServerWeights, StagedWeights

T = TypeVar("T")

_LOG_BYTES, _LOG_LINES = 4096, 12  # of a failed server's log, in the message


class Servers(Generator):
    """`connect` comes before `open`, and `load` takes the place of `load_weights`."""

    overlaps_training = True
    client: Client

    def __init__(
        self,
        config: RunConfig,
        spec: ModelSpec,
        weights: ServerWeights,
        tokenizer: Any,
        longest_episode: int,
    ) -> None:
        self._config = config
        self._spec = spec
        self._weights = weights
        self._ends = sorted(end_tokens(spec, tokenizer.eos_token_id))
        # The probe asks for one token after its own.
        self._context_length = max(longest_episode, len(weights.probe_tokens) + 1)
        self._logs: dict[str, Path] = {}
        self._closing = contextlib.AsyncExitStack()

    def connect(self, urls: Sequence[str], key: str | None) -> None:
        """The run's own servers come with their `key`."""
        sampling: Any = self._config.sampling
        is_own = key is not None
        if is_own:
            out = self._config.out.expanduser()
            self._logs = {url: log_file(out, index) for index, url in enumerate(urls)}
        # Each rank begins with another server, or the first would get every rank's first prompt.
        turn = dist.get_rank() % len(urls)
        self.client = Client(
            sampling.engine,
            [*urls[turn:], *urls[:turn]],
            timeout=sampling.timeout,
            # Our own say so when they are given up. Until then they are starting, which is slow.
            patience=max(sampling.patience, sampling.timeout) if is_own else sampling.patience,
            experts_per_token=self._spec.top_k or None,
            context_length=self._context_length,
            # An adapter's update is so small that rounding the merged weights would undo it.
            require_float32=self._spec.adapter is not None,
            key=key,
            wait_for_all=is_own,
        )

    async def open(self) -> None:
        await self._explained(self._closing.enter_async_context(self.client))

    async def nccl_mismatch(self) -> str | None:
        return await self._explained(self.client.nccl_mismatch())

    async def load(self, staged: StagedWeights, stream: Iterable[tuple[str, Tensor]] = ()) -> None:
        """`stream` has the policy's tensors, if `staged` has no folder."""
        client = self.client
        weights = self._weights
        which: dict[str, Any] = {"version": staged.version, "probe": staged.probe}
        if dist.get_rank():
            update = client.expect_weights(version=staged.version, adapter=staged.is_adapter)
        elif staged.name is None:
            buckets = weights.copied_buckets(stream)
            update = client.send_weights(buckets, copies=weights.copies, **which)
        elif staged.is_adapter:
            update = client.load_adapter(weights.folder / staged.name, **which)
        elif weights.streams:  # a lost draw's, which the servers may not see
            stored = weights.stored_buckets(staged.name)
            update = client.send_weights(stored, copies=stored, **which)
        else:
            update = client.load_weights(weights.folder / staged.name, **which)
        await self._explained(update)

    async def sleep(self) -> None:
        if dist.get_rank() == 0:
            await self._explained(self.client.sleep())

    async def wake(self) -> None:
        if dist.get_rank() == 0:
            await self._explained(self.client.wake())

    async def generate(self, request: Request) -> Sequence[Answer]:
        async def draw(seed: int) -> Answer:
            got = await self.client.generate(
                request.prompt,
                seed=seed,
                max_new_tokens=request.max_new_tokens,
                temperature=request.temperature,
                top_p=request.top_p,
                top_k=request.top_k,
                stop=request.stop,
                end_ids=self._ends,
                key=request.affinity,
            )
            return Answer(
                got.tokens,
                got.log_probs,
                got.kept_ids,
                got.stop_reason,
                got.version,
                None,
                got.routed_experts,
            )

        return await self._explained(all_of(map(draw, request.seeds)))

    async def close(self) -> None:
        await self._closing.aclose()

    async def _explained(self, work: Awaitable[T]) -> T:
        try:
            return await work
        except ServerError as error:
            message = str(error)
        if "lower precision" in message:
            message += " (see sampling.probe_tolerance)"
        if log := next((log for url, log in self._logs.items() if f"{url} " in message), None):
            message += f"\nIts log is {log}, and ends with:{_last_lines(log)}"
        raise ServersFailed(message)


def _last_lines(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_BYTES))
            lines = file.read(_LOG_BYTES).decode(errors="replace").splitlines()
    except OSError as error:
        lines = [f"(it cannot be read: {error.strerror})"]
    return "".join(f"\n  {escaped(line)}" for line in lines[-_LOG_LINES:])
