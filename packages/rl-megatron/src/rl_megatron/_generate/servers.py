"""Answers from vLLM or SGLang, drawn while the ranks train. Rank 0 sends the weights."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from rl_clients import Client, Probe, ServerError
from rl_envs.support import all_of
from rl_megatron._config import RunConfig
from rl_megatron._data.sample import Sample
from rl_megatron._errors import Halt, RunError
from rl_megatron._families.hf_config import end_tokens
from rl_megatron._families.spec import ModelSpec
from rl_megatron._files import remove_folder
from rl_megatron._generate.interface import Answer, Generator, Request
from rl_megatron._learner.learner import ShardedModel, network_of

T = TypeVar("T")

_BUCKET_BYTES = 512 << 20
_OWN_FOLDER = "server-weights"
_PROBE_TEXT = (
    "A train leaves at 9:40 and covers 120 km in an hour and a half. When does it arrive, and how "
    "fast does it go? It arrives at 11:10, and it goes at 80 km an hour."
)
_PROBE_TOKENS = 48
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15}


class ServersFailed(Halt):
    """No more answers can be had, but the trainer is sound, so the run can still save."""


class Servers(Generator):
    """`main_thread` runs the probe's forward pass, which is collective."""

    overlaps_training = True

    def __init__(
        self,
        config: RunConfig,
        policy: ShardedModel,
        tokenizer: Any,
        longest_episode: int,
        main_thread: Executor,
    ) -> None:
        sampling = config.sampling
        spec = network_of(policy).spec
        self._policy = policy
        self._main_thread = main_thread
        self._ends = sorted(end_tokens(spec, tokenizer.eos_token_id))
        self._probe_tokens = _probe_tokens(tokenizer, spec.vocab_size, spec.context_length)
        self._tolerance = sampling.probe_tolerance or _TOLERANCES[config.dtype]
        own_folder = config.out.expanduser() / _OWN_FOLDER
        if dist.get_rank() == 0:
            remove_folder(own_folder)  # what a killed run left
        folder = (sampling.weights_folder or own_folder).expanduser()
        self._folder = None if sampling.stream_weights else folder
        # The probe asks for one token after its own.
        self._client = _client(config, spec, max(longest_episode, len(self._probe_tokens) + 1))
        self._closing = contextlib.AsyncExitStack()

    async def open(self) -> None:
        await _explained(self._closing.enter_async_context(self._client))

    async def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        probe = await asyncio.wrap_future(self._main_thread.submit(self._probe))
        if dist.get_rank():
            await _explained(self._client.expect_weights(version=version))
            return
        try:
            await _explained(
                self._client.send_weights(
                    _buckets(weights), version=version, probe=probe, folder=self._folder
                )
            )
        except OSError as error:
            raise ServersFailed(f"cannot write the servers' weights: {error}") from None

    async def generate(self, request: Request) -> Sequence[Answer]:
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

        return await _explained(all_of(map(draw, request.seeds)))

    async def close(self) -> None:
        await self._closing.aclose()

    def _probe(self) -> Probe:
        tokens = self._probe_tokens
        sample = Sample.unscored(tokens, len(tokens) - 1)
        log_probs = self._policy.forward([sample], temperature=1.0).tolist()
        if not all(map(math.isfinite, log_probs)):
            raise RunError("the policy's log-probabilities are not finite, so no server gets it")
        return Probe(tokens, log_probs, self._tolerance)


def _client(config: RunConfig, spec: ModelSpec, context_length: int) -> Client:
    sampling: Any = config.sampling
    # Each rank begins with another server, or the first would get every rank's first prompt.
    turn = dist.get_rank() % len(sampling.urls)
    urls = sampling.urls[turn:] + sampling.urls[:turn]
    return Client(
        sampling.engine,
        urls,
        timeout=sampling.timeout,
        patience=sampling.patience,
        experts_per_token=spec.top_k or None,
        context_length=context_length,
        # An adapter's update is so small that rounding the merged weights would undo it.
        require_float32=spec.adapter is not None,
    )


async def _explained(work: Awaitable[T]) -> T:
    try:
        return await work
    except ServerError as error:
        hint = " (see sampling.probe_tolerance)" if "lower precision" in str(error) else ""
        raise ServersFailed(f"{error}{hint}") from None


def _probe_tokens(tokenizer: Any, vocab_size: int, context_length: int) -> list[int]:
    """Plain text, on which rounding matters least, and a few ids from all over the vocabulary."""
    size = min(vocab_size, len(tokenizer))
    text = [token for token in tokenizer.encode(_PROBE_TEXT) if token < size][:_PROBE_TOKENS]
    return (text + [size * part // 9 for part in range(1, 9)])[: max(2, context_length // 2)]


def _buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    bucket, size = {}, 0
    for name, tensor in weights:
        bucket[name] = tensor
        size = size + tensor.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    yield bucket
