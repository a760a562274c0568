"""The user's own reward function, in Lockstep's, verl's or TRL's form."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from rl_megatron._data.columns import canonical
from rl_megatron._data.prompts import Prompt
from rl_megatron._data.rewards.base import Reward, no_label
from rl_megatron._data.sample import plain
from rl_megatron._errors import InputError, listed, suggestion

_RESPONSE_NAMES = ("response", "solution_str", "completions")
_LABEL_NAMES = ("label", "ground_truth", "answer", "solution")


class FunctionReward(Reward):
    """Calls a function by the names of its parameters, which also tell whose form it has."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(name)
        try:
            every = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise InputError(f"the reward {name} has no signature; wrap it in a function") from None
        self._function = function
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in every)
        self._parameters = [p for p in every if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        names = [parameter.name for parameter in self._parameters]
        self._is_trl = "completions" in names or "prompts" in names
        self._is_verl = "solution_str" in names
        if not self._takes_all and not set(names) & set(_RESPONSE_NAMES):
            raise InputError(
                f"the reward {name} never sees the response: it takes {listed(names)}, "
                "and one parameter must be named 'response'"
            )

    def _offered(self, prompt: Prompt, response: str) -> dict[str, Any]:
        offered = {canonical(name): value for name, value in prompt.extra.items()}
        for name in ("metadata", "extra_info"):
            if name in offered and offered[name] is None:
                offered[name] = {}
        offered["label"] = prompt.label
        if self._is_verl:
            offered.setdefault("extra_info", {})
            offered.update(solution_str=response, ground_truth=prompt.label)
        if self._is_trl:
            is_chat = not isinstance(prompt.content, str)
            completion = [{"role": "assistant", "content": response}] if is_chat else response
            offered.update(prompts=prompt.content, completions=completion)
        offered.update(prompt=prompt.content, response=response)
        return offered

    def _unmet_need(self, prompt: Prompt) -> str | None:
        offered = self._offered(prompt, "")
        for parameter in self._parameters:
            name = canonical(parameter.name)
            if parameter.default is not parameter.empty:
                continue
            if name not in offered:
                return (
                    f"{parameter.name!r}{suggestion(name, offered)}, which is not a column "
                    f"of this row; it can take {listed(offered)}"
                )
            if name in _LABEL_NAMES and prompt.label is None:
                return no_label(prompt)
        return None

    def _score(self, prompt: Prompt, response: str) -> Any:
        offered = self._offered(prompt, response)

        def argument(name: str) -> Any:
            # A copy, since a function that edits its arguments would change later epochs.
            value = copy.deepcopy(offered[canonical(name)])
            return [value] if self._is_trl else value

        names = {p.name for p in self._parameters if canonical(p.name) in offered}
        if self._takes_all:
            names.update(offered, prompt.extra)
        keywords = {name: argument(name) for name in sorted(names)}
        positional = [
            keywords.pop(p.name, p.default) for p in self._parameters if p.kind is p.POSITIONAL_ONLY
        ]
        result = self._function(*positional, **keywords)
        if inspect.isawaitable(result):
            result = _wait_for(result)
        result = plain(result)
        if self._is_trl and isinstance(result, list | tuple) and len(result) == 1:
            result = result[0]
        return result.get("score", result) if isinstance(result, Mapping) else result


def _wait_for(result: Awaitable[Any]) -> Any:
    import asyncio

    async def awaited() -> Any:
        return await result

    return asyncio.run(awaited())
