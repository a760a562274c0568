"""Requests, answers, and the two interfaces through which `train` draws them."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

StopReason = Literal["end", "stop", "length"]


@dataclass(frozen=True)
class Request:
    """Asks for answers to a prompt's token ids, one for each seed.

    Attributes:
        temperature: 0 is greedy.
        top_p, top_k: Draw only from the likeliest ids: first the `top_k`, then as many of those as
            reach the share `top_p` of their probability.
        stop: Strings that end an answer, which keeps the token that completes one.
    """

    prompt: Sequence[int]
    seeds: Sequence[int]
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int | None = None
    stop: Sequence[str] = ()


@dataclass(frozen=True)
class Answer:
    """One response that was drawn for a `Request`.

    Attributes:
        tokens: Its token ids, with the end-of-text token if it reached one.
        log_probs: Each token's log-probability under the distribution it was drawn from.
        kept_ids: With top-p or top-k, the ids that each token was drawn from.
        stop_reason: `"end"` for an end-of-text token, `"length"` for `max_new_tokens`, and
            `"stop"` for anything else, such as a stop string.
        version: The number of updates behind the weights that drew it.
        vocab_size: Only ids below this could be drawn: a `Sample`'s `rollout_vocab_size`.
        routed_experts: The experts of every token of prompt and answer but the last, as an array
            in the shape of a `Sample`'s `rollout_routed_experts`.
    """

    tokens: Sequence[int]
    log_probs: Sequence[float] | None = None
    kept_ids: Sequence[Sequence[int]] | None = None
    stop_reason: StopReason | None = None
    version: int | None = None
    vocab_size: int | None = None
    routed_experts: Any = None


class Generator(Protocol):
    """Draws answers while the caller does other things. Each rank has one."""

    def serving(self, version: int) -> AbstractAsyncContextManager[None]:
        """Answer from the policy's current weights until the block ends. All ranks enter it."""

    async def generate(self, request: Request) -> Sequence[Answer]:
        """One answer for each seed, each with its `stop_reason` and `version`."""


class Sampler(Protocol):
    """Your own source of answers for `train`, such as a client of an inference server.

    Each rank has one, and asks it for that rank's share of the prompts.
    """

    def load_weights(self, weights: "Iterable[tuple[str, Tensor]]") -> None:
        """Take the policy's current tensors, under Hugging Face's names."""

    def sample(self, requests: Sequence[Request]) -> Sequence[Sequence[Answer]]:
        """For each request, one answer per seed."""
