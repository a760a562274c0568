"""What a generator returns, and what an episode leaves for the trainer."""

import hashlib
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from rl_envs._errors import InputError, shown
from rl_envs._image import Image
from rl_envs._prompts.messages import Message
from rl_envs._prompts.prompt import Prompt

Ending = Literal["done", "max_turns", "context_full", "long_observation", "error"]
_ENDINGS: tuple[Ending, ...] = ("done", "max_turns", "context_full", "long_observation", "error")


@dataclass(frozen=True)
class Answer:
    """One turn's sampled ids. Any object with these attributes will do, and is kept as it is.

    Attributes:
        tokens: The ids, with the end-of-text token if the model reached one.
        log_probs: Each id's log-probability under the distribution that it was drawn from.
        kept_ids: With top-p or top-k, the ids that each token was drawn from.
        stop_reason: An end token, a stop string, or the limit of new tokens.
        version: Which weights drew it.
        routed_experts: For a mixture of experts, an array with a row for every token of the
            context and the answer but the last.
    """

    tokens: Sequence[int]
    log_probs: Sequence[float] | None = None
    kept_ids: Sequence[Sequence[int]] | None = None
    stop_reason: Literal["end", "stop", "length"] | None = None
    version: int | None = None
    routed_experts: Any = field(default=None, kw_only=True)


class Generate(Protocol):
    """An async function that continues `tokens` with one `Answer`.

    If it has a parameter `stop`, that gets an agent's stop strings, so that it can end there.
    Where the tokens have room for images, it gets those as `images`, in order.
    """

    def __call__(self, tokens: list[int], seed: int, max_new_tokens: int, /) -> Awaitable[Any]: ...


@dataclass(frozen=True)
class Segment:
    """Ids that the model saw as one sequence: a training sample.

    The response runs from the first sampled id to the end, and the per-token lists cover it.

    Attributes:
        tokens: The context, then answers and observations in turn, ending with an answer.
        answers: The generator's own objects, each after its position in `tokens`.
        images: Those that `tokens` has room for, in order.
    """

    tokens: list[int]
    answers: list[tuple[int, Any]]
    images: list[Image] = field(default_factory=list)

    @property
    def response_length(self) -> int:
        return len(self.tokens) - self.answers[0][0]

    @property
    def loss_mask(self) -> list[int]:
        """1 for a sampled id, and 0 for an observation's or the template's."""
        return self.spread(lambda answer: [1] * len(answer.tokens), 0) or []

    @property
    def log_probs(self) -> list[float] | None:
        """0 where masked. `None` if the generator gave none."""
        return self.spread(lambda answer: answer.log_probs, 0.0)

    @property
    def kept_ids(self) -> list[Sequence[int]] | None:
        """Empty where masked. `None` if the generator gave none."""
        return self.spread(lambda answer: getattr(answer, "kept_ids", None), ())

    @property
    def routed_experts(self) -> Any:
        """An array with a row for each of `tokens` but the last. `None` if the generator gave none.

        A token's row is from the first turn that read it, as a later one may route it otherwise.
        """
        import numpy

        parts = []
        covered = 0
        for _, answer in self.answers:
            if (rows := getattr(answer, "routed_experts", None)) is not None:
                parts.append(rows[covered:])
                covered = len(rows)
        if not parts or covered != len(self.tokens) - 1:
            return None
        return numpy.concatenate([part for part in parts if len(part)] or parts)

    def spread(self, of_answer: Callable[[Any], Iterable[Any] | None], masked: Any) -> Any:
        """Lay out any per-token values of the answers over the response, or give `None`."""
        values: list[Any] = []
        for start, answer in self.answers:
            own = of_answer(answer)
            if own is None and len(answer.tokens):
                return None
            values += [masked] * (start - self.answers[0][0] - len(values))
            values.extend(() if own is None else own)
        return values


@dataclass
class Episode:
    """One attempt at a prompt, from the first turn to its reward.

    Attributes:
        messages: The whole conversation, for reading. Train on `segments`. An observation that the
            model never saw is cut short.
        response: The text of the model's last turn.
        segments: One, or one for each turn at which the chat template rewrote history. An
            agent has one for each branch of its calls.
        reward: The weighted sum of `rewards`. `None` leaves the episode out of training.
        rewards: Each reward by name, unweighted. `env` is the sum over the environment's turns.
        ended: Why there was no further turn.
        tool_errors: Calls that were malformed, named no tool, or raised.
        error: With `on_error="skip"`, the fault that left the episode without a reward.
        timed_out: Whether that fault was a time-out, which another run may not repeat.
        ignored: The parameters that an agent set, and that sampling did not follow.
    """

    prompt: Prompt
    messages: list[Message] = field(default_factory=list)
    response: str = ""
    segments: list[Segment] = field(default_factory=list)
    reward: float | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)
    ended: Ending = "done"
    tool_calls: int = 0
    tool_errors: int = 0
    error: str | None = None
    timed_out: bool = False
    ignored: list[str] = field(default_factory=list)

    @property
    def answers(self) -> list[Any]:
        """The generator's object for each turn."""
        return [answer for segment in self.segments for _, answer in segment.answers]

    @property
    def turns(self) -> int:
        return len(self.answers)


def summarize(episodes: Sequence[Episode]) -> dict[str, float]:
    """Metrics to log: means for each episode, the share of each ending, and counts of faults."""
    total = max(1, len(episodes))
    scored = [episode for episode in episodes if episode.reward is not None]
    verdicts: dict[str, list[float]] = {}
    for episode in scored:
        for name, value in episode.rewards.items():
            if value is not None:
                verdicts.setdefault(name, []).append(value)
    calls = sum(episode.tool_calls for episode in episodes)
    failed_calls = sum(episode.tool_errors for episode in episodes)
    endings = Counter(episode.ended for episode in episodes)
    errors = sum(episode.error is not None for episode in episodes)
    return {
        **{f"reward/{name}": math.fsum(values) / len(values) for name, values in verdicts.items()},
        "turns": sum(episode.turns for episode in episodes) / total,
        "tool_calls": calls / total,
        "tool_errors": failed_calls / total,
        "tool_calls_total": calls,
        "tool_calls_failed": failed_calls,
        **{f"ended/{ending}": endings[ending] / total for ending in _ENDINGS},
        "no_verdict": len(episodes) - len(scored) - errors,
        "errors": errors,
        "timeouts": sum(episode.timed_out for episode in episodes),
    }


def seed_of(*path: int) -> int:
    """A seed that depends on a place in the run, and not on the order in which work is done."""
    return int.from_bytes(hashlib.sha256(repr(tuple(map(int, path))).encode()).digest()[:7])


def env_seeds(place: tuple[int, ...]) -> dict[str, int]:
    """For an environment or an agent. NumPy and others take seeds of 32 bits at most."""
    return {"seed": seed_of(*place) % 2**31, "group_seed": seed_of(*place[:-1]) % 2**31}


def check_answer(answer: Any, context: int, where: str) -> None:
    for name in ("log_probs", "kept_ids"):
        values = getattr(answer, name, None)
        if values is not None and len(values) != len(answer.tokens):
            raise InputError(
                f"{where}: the sampler gave {len(answer.tokens)} tokens, but {len(values)} {name}"
            )
    log_probs = getattr(answer, "log_probs", None)
    if log_probs is not None and not all(map(_is_finite, log_probs)):
        at = list(map(_is_finite, log_probs)).index(False)
        raise InputError(
            f"{where}: the sampler gave its token {at + 1} the log-probability "
            f"{shown(log_probs[at])}, which is not finite"
        )
    routed = getattr(answer, "routed_experts", None)
    rows = context + len(answer.tokens) - 1
    if routed is not None and len(routed) != rows:
        raise InputError(
            f"{where}: the sampler gave {len(routed)} rows of routed_experts, but the context and "
            f"the answer need {rows}: one for each token but the last"
        )


def _is_finite(value: Any) -> bool:
    return value is not None and math.isfinite(value)
