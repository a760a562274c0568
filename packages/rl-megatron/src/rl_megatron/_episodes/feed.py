"""What the training loop asks of its data, whether that is sampled or read from a file."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from rl_megatron._episodes.evaluation import Evaluation
from rl_megatron._store.ahead import StepData
from rl_megatron._store.progress import Progress


class Feed(ABC):
    """All ranks make the same calls, for one step after another. No clock decides what is drawn."""

    has_held_out: bool

    @abstractmethod
    def draw(self, version: int, step: int, progress: Progress) -> Callable[[], StepData]:
        """Begin a step's data with the present weights. Call the result to wait for it."""

    @abstractmethod
    def evaluate(self, step: int) -> Evaluation:
        """Score the held-out prompts."""

    def recall_weights(self, version: int) -> bool:
        """Whether the next `draw` can be given this earlier version, which it then must be."""
        return False

    def take_idle(self) -> float:
        """The seconds between one draw's end and the next one's start, since the last call."""
        return 0.0

    def close(self) -> None:
        return None
