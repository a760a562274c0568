"""The user's own reward function, in Lockstep's, verl's or TRL's form."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rl_envs._chat.conversation import Response
from rl_envs._errors import InputError, listed
from rl_envs._files.columns import lookup
from rl_envs._prompts.prompt import Prompt
from rl_envs._rewards.base import Attempt, Reward
from rl_envs._user_code import KeywordFunction, row_keywords

_RESPONSE_NAMES = ("response", "solution_str", "completions", "completion_ids", "conversation")
_NO_ATTEMPT = Attempt(Response("", "", ""), [], 1)


class FunctionReward(Reward):
    """Calls a function by the names of its parameters, which also tell whose form it has."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(name)
        self._function = KeywordFunction(function, f"the reward {name!r}")
        names = self._function.names
        self.sees_group = not {"completions", "prompts", "completion_ids"}.isdisjoint(names)
        if not self._function.takes_all and not set(names) & set(_RESPONSE_NAMES):
            raise InputError(
                f"the reward {name!r} never sees the response: it takes {listed(names)}, "
                "and one parameter must be named 'response'"
            )

    def _offered(self, prompt: Prompt, attempt: Attempt) -> dict[str, Any]:
        offered = row_keywords(prompt)
        text = attempt.response.text
        if "conversation" in self._function.names:
            offered["conversation"] = list(attempt.messages)
        if "solution_str" in self._function.names:
            info = offered.setdefault("extra_info", {})
            if isinstance(info, Mapping):  # verl counts the prompt, each response and each reply.
                offered["extra_info"] = {**info, "num_turns": 2 * attempt.turns}
            offered.update(solution_str=text, ground_truth=prompt.label)
        if not self.sees_group:
            return offered | {"response": text}
        is_chat = not isinstance(prompt.content, str)
        return {"response": text} | offered | {
            "label": lookup(prompt.extra, "label", prompt.label),
            "prompts": prompt.content,
            "completions": [{"role": "assistant", "content": text}] if is_chat else text,
            "completion_ids": list(attempt.response.tokens),
        }  # fmt: skip

    def _unmet_need(self, prompt: Prompt) -> str | None:
        # TRL would pass the column, and we would pass the episode.
        wants_column = self.sees_group and "conversation" in self._function.names
        if wants_column and "conversation" in row_keywords(prompt):
            return (
                "'conversation', which could be this row's column or the episode; rename the column"
            )
        return self._function.unmet_need(prompt, self._offered(prompt, _NO_ATTEMPT))

    def _bound(self, prompt: Prompt, attempts: Sequence[Attempt]) -> Callable[[], Any]:
        each = [self._offered(prompt, attempt) for attempt in attempts]
        if not self.sees_group:
            return self._function.bound(prompt, each[0])
        return self._function.bound(prompt, {key: [one[key] for one in each] for key in each[0]})
