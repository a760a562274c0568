"""What every reward does around its score: check the prompt, and name the row on a fault."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from rl_envs._calls import Caller, CallSite
from rl_envs._chat.conversation import Response
from rl_envs._errors import InputError, shown
from rl_envs._prompts.messages import Message
from rl_envs._prompts.prompt import Prompt

_FLOAT32_MAX = 3.4028234663852886e38


@dataclass(frozen=True)
class Attempt:
    """What a reward judges: an episode's last response, and how it got there."""

    response: Response
    messages: Sequence[Message]
    turns: int


class Reward(ABC):
    """Scores the attempts at a prompt, one at a time unless it `sees_group`."""

    sees_group = False

    def __init__(self, name: str) -> None:
        self.name = name

    async def verdicts(
        self, prompt: Prompt, attempts: Sequence[Attempt], caller: Caller
    ) -> list[float | None]:
        others = f" and {len(attempts) - 1} more" if len(attempts) > 1 else ""
        site = CallSite(
            f"{prompt.source}: the reward {self.name!r}",
            f", for the response {shown(attempts[0].response.text)}{others}",
        )
        result = _plain(await caller.reward(self._bound(prompt, attempts), site))
        is_list = self.sees_group and isinstance(result, list | tuple)
        scores = result if is_list else [result]
        if len(scores) != len(attempts):
            raise site.fault(f"returned {shown(result)}, not a list of {len(attempts)} scores")
        return [as_verdict(score, site) for score in scores]

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Raise `InputError` for the first prompt that could not be scored. Scores nothing."""
        for prompt in prompts:
            self.check_one(prompt)

    def check_one(self, prompt: Prompt) -> None:
        if need := self._unmet_need(prompt):
            raise InputError(f"{prompt.source}: the reward {self.name!r} needs {need}")

    @abstractmethod
    def _unmet_need(self, prompt: Prompt) -> str | None: ...

    @abstractmethod
    def _bound(self, prompt: Prompt, attempts: Sequence[Attempt]) -> Callable[[], Any]:
        """The call that gives the score, or with `sees_group` the scores."""


class BuiltInReward(Reward):
    """A reward of ours, which looks at one response."""

    def _bound(self, prompt: Prompt, attempts: Sequence[Attempt]) -> Callable[[], Any]:
        return lambda: self._score(prompt, attempts[0].response)

    @abstractmethod
    def _score(self, prompt: Prompt, response: Response) -> float: ...


def as_verdict(score: Any, site: CallSite) -> float | None:
    """A number that stays finite in float32, or `None` for no verdict."""
    score = _plain(score.get("score", score) if isinstance(score, Mapping) else score)
    if score is not None and not (isinstance(score, Real) and _fits(score)):
        raise site.fault(f"returned {shown(score)}, not a finite number")
    return None if score is None else float(score)


def _fits(number: Any) -> bool:
    return abs(number) <= _FLOAT32_MAX


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
