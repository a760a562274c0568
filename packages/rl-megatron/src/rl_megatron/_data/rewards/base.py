"""What every reward does around its score: check the prompt, and name the row on a fault."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from rl_megatron._data.prompts import Prompt
from rl_megatron._data.sample import is_finite, plain
from rl_megatron._data.user_code import described
from rl_megatron._errors import InputError, listed, shown


class Reward(ABC):
    """Scores one response to one prompt."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, prompt: Prompt, response: str) -> float:
        self._check_prompt(prompt)
        try:
            score = plain(self._score(prompt, response))
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{prompt.source}: the reward {self.name} raised {described(error)} "
                f"on the response {shown(response)}"
            ) from error
        if not is_finite(score):
            raise InputError(
                f"{prompt.source}: the reward {self.name} returned "
                f"{'None' if score is None else shown(score)}, not a finite number, "
                f"for the response {shown(response)}"
            )
        return float(score)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Raise `InputError` for the first prompt that could not be scored. Scores nothing."""
        for prompt in prompts:
            self._check_prompt(prompt)

    def _check_prompt(self, prompt: Prompt) -> None:
        if need := self._unmet_need(prompt):
            raise InputError(f"{prompt.source}: the reward {self.name} needs {need}")

    @abstractmethod
    def _unmet_need(self, prompt: Prompt) -> str | None: ...

    @abstractmethod
    def _score(self, prompt: Prompt, response: str) -> Any: ...


def no_label(prompt: Prompt) -> str:
    return (
        f"a label, and this prompt has none (its other columns: {listed(prompt.extra)}); "
        "fill it in, or name the column with label_key under [data]"
    )
