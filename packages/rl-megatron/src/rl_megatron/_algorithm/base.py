"""The base class of every algorithm. It imports no torch, since the settings load it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rl_envs import Chat, Prompt
from rl_megatron._config import Algorithm
from rl_megatron._config.needs import Needs
from rl_megatron._data.sample import Sample

if TYPE_CHECKING:
    from rl_megatron._algorithm.learner import Learner
    from rl_megatron._algorithm.update import Update


class BaseAlgorithm(ABC):
    """An algorithm: what it needs from a run, and how it makes an update.

    Name your subclass in `algorithm.name`, as `file.py:Name`. Every rank builds one, and must make
    the same calls on it.

        class Reinforce(BaseAlgorithm):
            def update(self, update):
                advantages, _ = update.advantages()
                update.train_policy(advantages)

    Attributes:
        unused: Keys of `[algorithm]` that it would ignore, and which are therefore refused.
        settings: The `[algorithm]` table, with the keys of `Settings`.
        policy: The `Learner` that the run samples from and saves.
        critic: With `advantage = "gae"`, a `Learner` of values.
        frozen: A frozen `Learner` for each name in `Needs.frozen`.
        state: What it remembers between updates, as JSON values. Checkpoints hold this, the policy
            and the critic, so a resumed run has lost whatever is kept elsewhere.
    """

    class Settings:
        """Its own keys under `[algorithm]`, each with a type and a default.

        For a key that all algorithms have, this changes only the default.
        """

    unused: tuple[str, ...] = ()

    def __init__(
        self,
        settings: Algorithm,
        policy: Learner,
        critic: Learner | None,
        frozen: Mapping[str, Learner],
        chat: Callable[[], Chat],
    ) -> None:
        self.settings = settings
        self.policy = policy
        self.critic = critic
        self.frozen = frozen
        self.state: dict[str, Any] = {}
        self._chat = chat

    @classmethod
    def needs(cls, settings: Algorithm) -> Needs:
        """The data and frozen networks that it works with. By default, episodes with rewards."""
        return Needs()

    @abstractmethod
    def update(self, update: Update) -> Mapping[str, float] | None:
        """Train on `update.samples`, and return any metrics of your own."""

    def evaluate(self, samples: Sequence[Sample]) -> Mapping[str, float]:
        """Metrics of a held-out file's samples, logged with `eval_` before their names.

        By default, the mean negative log-probability of their trained tokens. Held-out episodes are
        scored by their rewards instead.
        """
        total = math.fsum(self.policy.forward(samples).tolist())
        return {"loss": -total / sum(sample.trained_tokens for sample in samples)}

    def encode(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        """The ids of a text or of chat messages, as the run would prompt the policy with them."""
        return self._chat().encode(Prompt(prompt))
