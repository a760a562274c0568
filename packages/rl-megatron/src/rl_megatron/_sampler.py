"""What `train` asks of a sampler. A client of an inference server can fill this too."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Request:
    """A prompt's token ids, and one seed for each answer wanted. Temperature 0 is greedy."""

    prompt: Sequence[int]
    seeds: Sequence[int]
    max_new_tokens: int
    temperature: float
    top_p: float


@dataclass(frozen=True)
class Answer:
    """A response's token ids, its end-of-text token included if it reached one.

    Attributes:
        log_probs: Each token's log-probability under the distribution it was drawn from.
        kept_ids: With top-p, the ids that each token was drawn from.
    """

    tokens: Sequence[int]
    log_probs: Sequence[float] | None = None
    kept_ids: Sequence[Sequence[int]] | None = None


class Sampler(Protocol):
    """Each rank has one, and asks it for that rank's share of the prompts."""

    def load_weights(self, weights: "Iterable[tuple[str, Tensor]]") -> None:
        """Take the policy's current tensors, under Hugging Face's names."""

    def sample(self, requests: Sequence[Request]) -> Sequence[Sequence[Answer]]:
        """For each request, one answer per seed."""
