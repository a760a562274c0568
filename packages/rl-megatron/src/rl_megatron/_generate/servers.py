"""Answers from vLLM or SGLang, drawn while the ranks train. Rank 0 sends the weights."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from rl_clients import Client, Probe, ServerError
from rl_envs.support import all_of
from rl_megatron._config import RunConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import together
from rl_megatron._errors import RunError
from rl_megatron._families.hf_config import end_tokens
from rl_megatron._files import remove_folder
from rl_megatron._generate.event_loop import BackgroundLoop
from rl_megatron._generate.interface import Answer, Request
from rl_megatron._generate.sources import SourceFailed
from rl_megatron._learner.learner import Learner, network_of

T = TypeVar("T")

_BUCKET_BYTES = 512 << 20
_OWN_FOLDER = "server-weights"
_PROBE_TEXT = (
    "A train leaves at 9:40 and covers 120 km in an hour and a half. When does it arrive, and how "
    "fast does it go? It arrives at 11:10, and it goes at 80 km an hour."
)
_PROBE_TOKENS = 48
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15}


class Servers:
    def __init__(self, config: RunConfig, policy: Learner, tokenizer: Any) -> None:
        sampling, spec, rank = config.sampling, network_of(policy).spec, dist.get_rank()
        self._policy, self._version = policy, -1
        self._ends = sorted(end_tokens(spec, tokenizer.eos_token_id))
        self._probe_tokens = _probe_tokens(tokenizer, spec.vocab_size, spec.context_length)
        self._tolerance = sampling.probe_tolerance or _TOLERANCES[config.dtype]
        own_folder = config.out.expanduser() / _OWN_FOLDER
        if rank == 0:
            remove_folder(own_folder)  # what a killed run left
        folder = (sampling.weights_folder or own_folder).expanduser()
        self._folder = None if sampling.stream_weights else folder
        self._client = _client(config, rank, spec.top_k)
        self._events, self._closing = BackgroundLoop(), contextlib.AsyncExitStack()
        self.main_thread: Executor | None = self._events

    def start(self, version: int, play: Callable[[], Awaitable[T]]) -> Callable[[], T]:
        if self._version != version:
            self._update(version)
        playing = self._events.start(_explained(play()))
        return lambda: together(lambda: self._events.wait(playing))

    async def generate(self, request: Request, key: Hashable) -> Sequence[Answer]:
        async def draw(seed: int) -> Answer:
            got = await self._client.generate(
                request.prompt,
                seed=seed,
                max_new_tokens=request.max_new_tokens,
                temperature=request.temperature,
                top_p=request.top_p,
                top_k=request.top_k,
                stop=request.stop,
                end_ids=self._ends,
                key=key,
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

        return await all_of(map(draw, request.seeds))

    def close(self) -> None:
        self._events.close(self._closing.aclose)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return together(lambda: self._events.run(_explained(work)))

    def _update(self, version: int) -> None:
        if self._version < 0:
            self._run(self._closing.enter_async_context(self._client))
        probe, buckets = self._probe(), _buckets(self._policy.weights())
        # Gathering takes every rank's main thread, so the loop has that fetch each bucket.
        fetched = iter(lambda: self._events.submit(next, buckets, None).result(), None)

        async def send() -> None:
            if dist.get_rank():
                for bucket in fetched:
                    bucket.clear()
                await self._client.expect_weights(version=version)
                return
            try:
                await self._client.send_weights(
                    fetched, version=version, probe=probe, folder=self._folder
                )
            except OSError as error:
                raise SourceFailed(f"cannot write the servers' weights: {error}") from None

        self._run(send())
        self._version = version

    def _probe(self) -> Probe:
        tokens = self._probe_tokens
        sample = Sample.unscored(tokens, len(tokens) - 1)
        log_probs = self._policy.forward([sample], temperature=1.0).tolist()
        if not all(map(math.isfinite, log_probs)):
            raise RunError("the policy's log-probabilities are not finite, so no server gets it")
        return Probe(tokens, log_probs, self._tolerance)


def _client(config: RunConfig, rank: int, top_k: int) -> Client:
    sampling: Any = config.sampling
    # Each rank begins with another server, or the first would get every rank's first prompt.
    turn = rank % len(sampling.urls)
    urls = sampling.urls[turn:] + sampling.urls[:turn]
    return Client(
        sampling.engine,
        urls,
        timeout=sampling.timeout,
        patience=sampling.patience,
        experts_per_token=top_k or None,
    )


async def _explained(work: Awaitable[T]) -> T:
    try:
        return await work
    except ServerError as error:
        hint = " (see sampling.probe_tolerance)" if "lower precision" in str(error) else ""
        raise SourceFailed(f"{error}{hint}") from None


def _probe_tokens(tokenizer: Any, vocab_size: int, context_length: int) -> list[int]:
    """Plain text, on which rounding matters least, and a few ids from all over the vocabulary."""
    size = min(vocab_size, len(tokenizer))
    text = [token for token in tokenizer.encode(_PROBE_TEXT) if token < size][:_PROBE_TOKENS]
    return (text + [size * part // 9 for part in range(1, 9)])[: max(2, context_length // 2)]


def _buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    bucket, size = {}, 0
    for name, tensor in weights:
        bucket[name], size = tensor, size + tensor.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    yield bucket
