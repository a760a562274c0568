"""What goes to a server and what comes back, in one form for both engines."""

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from numpy import int32
    from numpy.typing import NDArray

StopReason = Literal["end", "stop", "length"]

_LOWEST_TEMPERATURE = 0.01  # vLLM raises a lower one to this, and tells only its own log.


@dataclass(frozen=True)
class Answer:
    """The tokens that a server sampled for one prompt, all with one version of the weights.

    Attributes:
        tokens: The sampled ids, with the end-of-text token or the tokens of the stop string.
        log_probs: Each token's log-probability after temperature, normalised over its `kept_ids`
            if there are any, and else over the server's whole vocabulary.
        kept_ids: With top-k or top-p, the ids that each token was drawn from.
        stop_reason: "end" for an end-of-text token, "stop" for a stop string, and "length" for
            `max_new_tokens` or a full context.
        version: That of the weights. None for those that the server started with.
        routed_experts: If the client asks for them, the experts of every token of prompt and
            answer but the last, shaped (tokens - 1, layers, experts per token).
    """

    tokens: list[int]
    log_probs: list[float]
    kept_ids: list[list[int]] | None
    stop_reason: StopReason
    version: int | None
    routed_experts: "NDArray[int32] | None" = None


@dataclass(frozen=True)
class Probe:
    """A short text as the trainer scores it, to tell whether a server has the same model.

    Attributes:
        tokens: Any two or more ids. A few dozen are enough.
        log_probs: The trainer's for `tokens[1:]`, at temperature 1 over the whole vocabulary.
        tolerance: The largest mean absolute difference that passes.
    """

    tokens: Sequence[int]
    log_probs: Sequence[float]
    tolerance: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", token_ids("a probe's tokens", self.tokens))
        object.__setattr__(self, "log_probs", list(map(float, self.log_probs)))
        if not 1 <= len(self.log_probs) == len(self.tokens) - 1:
            raise ValueError(
                "a probe needs two or more tokens, and a log-probability for each but the first; "
                f"it has {len(self.tokens)} and {len(self.log_probs)}"
            )
        if not all(map(math.isfinite, self.log_probs)):
            raise ValueError("the trainer's log-probabilities for the probe are not all finite")
        positive("a probe's tolerance", self.tolerance)


@dataclass
class Request:
    """The arguments of `Client.generate`, checked and made plain."""

    prompt: Sequence[int]
    seed: int
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int | None
    stop: Sequence[str]
    end_ids: Sequence[int]

    def __post_init__(self) -> None:
        self.prompt = token_ids("prompt", self.prompt)
        if not self.prompt:
            raise ValueError("prompt has no token")
        # Both servers take a signed 64-bit seed, and to vLLM -1 means none.
        self.seed = integer("seed", self.seed) % 2**63
        self.max_new_tokens = integer("max_new_tokens", self.max_new_tokens, least=1)
        self.end_ids = token_ids("end_ids", self.end_ids)
        self.stop = [self.stop] if isinstance(self.stop, str) else list(self.stop)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"stop must hold strings that are not empty, not {self.stop!r}")
        self._check_distribution()

    def _check_distribution(self) -> None:
        self.top_p = positive("top_p", self.top_p)
        if self.top_p > 1:
            raise ValueError(f"top_p must be at most 1, not {self.top_p}")
        if self.top_k is not None:
            self.top_k = integer("top_k", self.top_k, least=1)
        if self.temperature == 0:
            self.temperature, self.top_p, self.top_k = 0.0, 1.0, None
            return
        self.temperature = positive("temperature", self.temperature)
        if self.temperature < _LOWEST_TEMPERATURE:
            raise ValueError(
                f"temperature must be 0 or at least {_LOWEST_TEMPERATURE}, not {self.temperature}"
            )
        if self.top_p < 1 and self.top_k is None:
            raise ValueError(
                "top_p needs a top_k too, such as 1024: without one, neither vLLM nor SGLang "
                "returns the ids that it kept, so training could not use the same distribution"
            )


def token_ids(name: str, values: Iterable[int]) -> list[int]:
    try:
        ids = list(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of token ids, which are integers") from None
    if ids and min(ids) < 0:
        raise ValueError(f"{name} has the negative id {min(ids)}")
    return ids


def integer(name: str, value: int, least: int | None = None) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


def positive(name: str, value: float) -> float:
    if not isinstance(value, float | numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)
