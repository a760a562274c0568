"""Requests, answers, and the interface through which `train` draws them."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from rl_envs import Image

StopReason = Literal["end", "stop", "length"]


@dataclass(frozen=True)
class Request:
    """Asks for answers to a prompt's token ids, one for each seed.

    Attributes:
        temperature: 0 is greedy.
        top_p, top_k: Draw only from the likeliest ids: first the `top_k`, then as many of those as
            reach the share `top_p` of their probability.
        stop: Strings that end an answer, which keeps the token that completes one.
        affinity: Equal for requests that share a prefix, so that they can go to one cache.
        images: Those that the prompt's placeholder ids stand for, in order.
    """

    prompt: Sequence[int]
    seeds: Sequence[int]
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int | None = None
    stop: Sequence[str] = ()
    affinity: Hashable = field(default=None, repr=False, compare=False)
    images: "Sequence[Image]" = ()


@dataclass(frozen=True)
class Answer:
    """One response that was drawn for a `Request`.

    Attributes:
        tokens: Its token ids, with the end-of-text token if it reached one.
        log_probs: Each token's log-probability under the distribution it was drawn from.
        kept_ids: With top-p or top-k, the ids that each token was drawn from.
        stop_reason: `"end"` for an end-of-text token, `"length"` for `max_new_tokens`, and
            `"stop"` for anything else, such as a stop string.
        version: The number of updates behind the weights that drew its first token.
        vocab_size: Only ids below this could be drawn: a `Sample`'s `rollout_vocab_size`.
        routed_experts: The experts of every token of prompt and answer but the last, as an array
            in the shape of a `Sample`'s `rollout_routed_experts`.
        versions: Each token's version, where partial rollouts have drawn the answer in pieces. A
            generator leaves it out, since the weights never change during one of its calls.
    """

    tokens: Sequence[int]
    log_probs: Sequence[float] | None = None
    kept_ids: Sequence[Sequence[int]] | None = None
    stop_reason: StopReason | None = None
    version: int | None = None
    vocab_size: int | None = None
    routed_experts: Any = None
    versions: Sequence[int] | None = None


class Generator(ABC):
    """A source of answers: the built-in engine, servers, or an engine of your own.

    Give `train` a `make_generator`. Each rank builds one, and awaits many `generate` calls at once
    for its share of the prompts. All calls are made on one event loop.

    Attributes:
        needs_weights: Whether `load_weights` is called. Gathering them takes time.
        overlaps_training: Whether it needs none of the trainer's devices. Its event loop then has a
            thread of its own, and with `sampling.lag` it draws while the ranks train.
    """

    needs_weights = True
    overlaps_training = False

    async def open(self) -> None:
        """Called once on every rank, before any goes on to the other methods."""
        return None

    async def load_weights(self, weights: "Iterable[tuple[str, Tensor]]", version: int) -> None:
        """Take the policy after `version` updates, under Hugging Face's names.

        No answer is under way meanwhile, so all the tokens of one call have one version.
        """
        raise NotImplementedError("define load_weights, or set needs_weights to False")

    def serving(self, version: int) -> AbstractAsyncContextManager[None]:
        """A block that all ranks enter, around the `generate` calls of one batch of episodes."""
        return nullcontext()

    @abstractmethod
    async def generate(self, request: Request) -> Sequence[Answer]:
        """One answer for each seed. A `stop_reason` or `version` that is missing is filled in."""

    async def close(self) -> None:
        """Called once, however the run ends."""
        return None


class Sampler(Protocol):
    """The plain form of a `Generator`, for `train`'s `make_sampler`: it needs no async code.

    Each rank has one, and asks it for that rank's share of the prompts.
    """

    def load_weights(self, weights: "Iterable[tuple[str, Tensor]]") -> None:
        """Take the policy's current tensors, under Hugging Face's names."""

    def sample(self, requests: Sequence[Request]) -> Sequence[Sequence[Answer]]:
        """For each request, one answer per seed."""
