"""The rewards that compare text: an exact match, and a regular expression."""

import re
from collections.abc import Sequence
from decimal import Decimal

from rl_envs._chat.conversation import Response
from rl_envs._chat.reasoning import final_part
from rl_envs._errors import InputError, listed, shown
from rl_envs._prompts.prompt import Prompt
from rl_envs._rewards.base import BuiltInReward
from rl_envs._user_code import no_label

_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212])?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:(?:[/^]|[eE]\+?)-?\d+)?"
)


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


def unusable(label: object, prompt: Prompt) -> str | None:
    """What the label lacks for a built-in reward, if anything."""
    if label is None:
        return no_label(prompt)
    if not isinstance(label, str | int | float | Decimal):
        return (
            f"a label that is text or a number, not {shown(label)}; "
            "a function of your own can take any label"
        )
    return None


class ExactReward(BuiltInReward):
    """Whether the whole response is the label."""

    def _unmet_need(self, prompt: Prompt) -> str | None:
        return unusable(prompt.label, prompt)

    def _score(self, prompt: Prompt, response: Response) -> bool:
        return _equals(response.text, prompt.label)


class RegexReward(ExactReward):
    """Whether what a pattern extracts is the label, or without labels whether it matches."""

    def __init__(self, pattern: str | None) -> None:
        super().__init__("regex")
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
        for prompt in unlabelled[:1]:
            if columns := [name for name, value in prompt.extra.items() if self._may_label(value)]:
                raise InputError(
                    f"{prompt.source}: no prompt has a label, so the reward 'regex' would score "
                    f"any match as 1. If one of the columns {listed(columns)} has the answers, "
                    "name it with label_key. To score the format alone, write the pattern's "
                    "groups as (?:...), or use a function of your own"
                )

    def _may_label(self, value: object) -> bool:
        """Whether a column under an unusual name may hold what the pattern is meant to extract."""
        is_scalar = isinstance(value, str | int | float | Decimal)
        return is_scalar and bool(self._pattern.groups or self._pattern.fullmatch(str(value)))

    def _unmet_need(self, prompt: Prompt) -> str | None:
        return None if prompt.label is None else super()._unmet_need(prompt)

    def _score(self, prompt: Prompt, response: Response) -> bool:
        text = response.text
        matches = list(self._pattern.finditer(text))
        if prompt.label is None or not matches:
            return bool(matches)
        # A pattern such as `\d*` also matches nothing at the very end.
        last = next((match for match in reversed(matches) if match[0]), matches[-1])
        group = max(at for at in range(self._pattern.groups + 1) if last[at] is not None)
        end = last.end(group)
        if not response.final or end <= len(text) - len(final_part(text)):
            return False  # What is said while reasoning is no answer.
        if _NUMBER.fullmatch(last[group]):
            # `\d+` finds a 5 in -5, 2.5, 1/5 and 5,000. The answer is then that whole number,
            # unless the pattern spells out the rest, as `(\d+)/10` does.
            whole = next((one for one in _NUMBER.finditer(text) if one.end() >= end), last)
            if whole.start() < last.start() or whole.end() > last.end():
                plain = re.sub(r",|\.0+$", "", whole[0]).replace("\u2212", "-")
                return _equals(plain, prompt.label)
        return _equals(last[group], prompt.label)
