"""reasoning-gym's tasks, as a file of prompts and a reward. It needs the `reasoning-gym` extra."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

from rl_envs._chat.conversation import Response
from rl_envs._errors import InputError, shown, suggestion
from rl_envs._files.columns import lookup
from rl_envs._prompts.prompt import Prompt
from rl_envs._rewards.base import BuiltInReward

__all__ = ["Score", "ScoreWithEval", "write_prompts"]

# The first four pass the model's answer to eval, and the others to SymPy's parser, which does.
_EVALUATING = (
    "binary_matrix",
    "n_queens",
    "spiral_matrix",
    "string_insertion",
    "countdown",
    "intermediate_integration",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
)


def write_prompts(
    path: str | os.PathLike[str], task: str, *, size: int, seed: int, **config: Any
) -> None:
    """Write a task's entries as JSON Lines. Entry `i` comes from `seed + i`."""
    try:
        dataset = _gym().create_dataset(task, size=size, seed=seed, **config)
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"reasoning-gym: {error}{suggestion(task, _tasks() - {task})}") from None
    with open(path, "w", encoding="utf-8") as file:
        for entry in dataset:
            file.write(json.dumps(entry, default=str) + "\n")


class Score(BuiltInReward):
    """The task's own score of the last `<answer>`, or of all that follows the reasoning.

    A task whose scoring would run the model's text as Python is refused.
    """

    _allows_eval = False

    def __init__(self) -> None:
        super().__init__("reasoning_gym")
        _gym()

    def _unmet_need(self, prompt: Prompt) -> str | None:
        task = _metadata(prompt).get("source_dataset")
        if not isinstance(task, str) or task not in _tasks() - {"composite"}:
            return f"one of reasoning-gym's tasks in metadata.source_dataset, not {shown(task)}"
        if task in _EVALUATING and not self._allows_eval:
            return (
                f"your consent: the task {task!r} runs the model's answer as Python. Inside a "
                "sandbox, allow that with the reward 'rl_envs.reasoning_gym:ScoreWithEval'"
            )
        return None

    def _score(self, prompt: Prompt, response: Response) -> float:
        metadata = _metadata(prompt)
        tagged = _gym().utils.extract_answer(response.final)
        label = lookup(prompt.extra, "answer", prompt.label)
        entry = {"question": prompt.content, "answer": label, "metadata": metadata}
        answer = response.plain_final.strip() if tagged is None else tagged
        if metadata["source_dataset"] in ("arc_agi", "rearc"):  # They compare grids as tuples.
            metadata["output"] = tuple(map(tuple, metadata["output"]))
        score = _scorer(metadata["source_dataset"])
        try:
            return score(answer, entry)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            # Some tasks raise for an answer of another form, which is only a wrong answer.
            score(label, entry)  # If the right one raises too, the row is at fault.
            return 0.0


class ScoreWithEval(Score):
    """As `Score`, for every task. The model's text may then run as Python in this process."""

    _allows_eval = True


def _gym() -> Any:
    try:
        import reasoning_gym
        import reasoning_gym.utils
    except ImportError as error:
        raise InputError(f"install rl-envs with its `reasoning-gym` extra ({error})") from None
    return reasoning_gym


def _tasks() -> set[str]:
    return set(_gym().factory.DATASETS)


@functools.cache
def _scorer(task: str) -> Callable[..., float]:
    return _gym().get_score_answer_fn(task)


def _metadata(prompt: Prompt) -> dict[str, Any]:
    """A copy, from an object or from its JSON."""
    metadata = lookup(prompt.extra, "metadata")
    try:
        metadata = json.loads(metadata if isinstance(metadata, str) else json.dumps(metadata))
    except (TypeError, ValueError):
        return {}
    return metadata if isinstance(metadata, dict) else {}
