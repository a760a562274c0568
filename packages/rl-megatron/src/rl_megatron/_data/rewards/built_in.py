"""The three rewards that need no code: exact match, a regular expression, and mathematics."""

import logging
import re
import threading
from collections.abc import Sequence
from decimal import Decimal

from rl_megatron._data.prompts import Prompt
from rl_megatron._data.rewards.base import Reward, no_label
from rl_megatron._errors import InputError, listed, shown

_MATH_SECONDS = 5

_log = logging.getLogger(__name__)


def _equals(answer: str, label: str | float) -> bool:
    answer = answer.strip()
    if isinstance(label, str):
        return answer == label.strip()
    if isinstance(label, bool):
        return answer.lower() == str(label).lower()
    if isinstance(label, int):
        return answer == str(label)
    # A float has lost its spelling: 2.50 and 2.5 were read as the same label.
    is_number = re.fullmatch(r"-?\d*\.?\d+([eE][-+]?\d{1,3})?", answer)
    return bool(is_number) and Decimal(answer) == Decimal(str(label))


class ExactReward(Reward):
    def _unmet_need(self, prompt: Prompt) -> str | None:
        if prompt.label is None:
            return no_label(prompt)
        if not isinstance(prompt.label, str | int | float | Decimal):
            return (
                f"a label that is text or a number, not {shown(prompt.label)}; "
                "a function of your own can take any label"
            )
        return None

    def _score(self, prompt: Prompt, response: str) -> bool:
        return _equals(response, prompt.label)


class RegexReward(ExactReward):
    def __init__(self, pattern: str | None) -> None:
        super().__init__("'regex'")
        if not pattern:
            raise InputError("the reward 'regex' needs a pattern")
        try:
            self._pattern = re.compile(pattern)
        except re.error as error:
            raise InputError(f"the reward's pattern {pattern!r} is not valid: {error}") from None

    def check(self, prompts: Sequence[Prompt]) -> None:
        super().check(prompts)
        # Among labelled prompts, one whose label was forgotten would reward any answer.
        unlabelled = [prompt for prompt in prompts if prompt.label is None]
        if 0 < len(unlabelled) < len(prompts):
            raise InputError(
                f"{unlabelled[0].source}: this prompt has no label but others do; "
                "the reward 'regex' needs a label on every prompt or on none"
            )
        if unlabelled:
            _log.warning(
                "No prompt has a label, so the reward 'regex' scores any match as 1. "
                "If one of the columns (%s) has the answers, name it with label_key under [data].",
                listed(unlabelled[0].extra),
            )

    def _unmet_need(self, prompt: Prompt) -> str | None:
        return None if prompt.label is None else super()._unmet_need(prompt)

    def _score(self, prompt: Prompt, response: str) -> bool:
        matches = list(self._pattern.finditer(response))
        if prompt.label is None or not matches:
            return bool(matches)
        # A pattern such as `\d*` also matches nothing at the very end.
        last = next((match for match in reversed(matches) if match[0]), matches[-1])
        groups = [group for group in last.groups() if group is not None]
        return _equals(groups[-1] if groups else last[0], prompt.label)


class MathReward(ExactReward):
    def __init__(self) -> None:
        super().__init__("'math'")
        try:
            import math_verify  # noqa: F401
        except ImportError as error:
            raise InputError(
                f"the reward 'math' needs math-verify ({error}); install rl-megatron's "
                "`math` extra, or run `pip install math-verify`"
            ) from None

    def _score(self, prompt: Prompt, response: str) -> bool:
        from math_verify import parse, verify

        # math-verify keeps time with a signal, which only the main thread can do.
        seconds = _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None
        expected = parse(_as_latex(prompt.label), parsing_timeout=seconds)
        if not expected:
            raise ValueError(f"the label {shown(prompt.label)} holds no mathematics")
        return verify(expected, parse(response, parsing_timeout=seconds), timeout_seconds=seconds)


def _as_latex(label: str | float) -> str:
    """Mark a bare label as mathematics; unmarked, `2\\sqrt{3}` would be read as 2."""
    text = format(Decimal(str(label)), "f") if isinstance(label, float) else str(label)
    text = text.rpartition("####")[2].strip()  # GSM8K's answers follow their working.
    is_marked = re.search(r"\\boxed|(?<!\\)\$.+\$|(?<!\\)\\[(\[]", text, re.DOTALL)
    return text if is_marked else f"\\boxed{{{text}}}"
