"""A chat template with its keywords, and what it writes between two of the model's turns."""

import datetime
import functools
import json
import string
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rl_envs._chat.reasoning import opens_reasoning
from rl_envs._errors import InputError, escaped
from rl_envs._prompts.messages import Message

_STAND_IN = [{"role": "user", "content": "?"}]
_PROBE_TURNS = 12
_PLAIN_KEYS = {"role", "content", "name"}

# transformers hands templates no function of ours, so the date is a macro over a table.
_STRFTIME = (
    "{%- macro strftime_now(format) -%}{%- for run in format.split('%%') -%}"
    "{{ '' if loop.first else '%' }}{%- for part in run.split('%') -%}"
    "{%- set size = 2 if part[:1] == '-' else 1 -%}"
    "{{ part if loop.first else TABLE.get(part[:size], '') ~ part[size:] }}"
    "{%- endfor -%}{%- endfor -%}{%- endmacro %}\n"
)


@functools.lru_cache(maxsize=16)
def with_date(source: str, date: datetime.date) -> str:
    """The template, with its clock stopped at the start of that day."""
    if "strftime_now" not in source:
        return source
    codes = [flag + letter for flag in ("", "-") for letter in string.ascii_letters]
    table = json.dumps({code: date.strftime(f"%{code}") for code in codes})
    return _STRFTIME.replace("TABLE", table) + source


class Template:
    def __init__(self, tokenizer: Any, source: str, options: Mapping[str, Any]) -> None:
        self._tokenizer, self.source, self._options = tokenizer, source, options
        self._appends: dict[tuple[tuple[str, ...], ...], bool] = {}

    def render(self, messages: Sequence[Message], *, reply: bool = True, **changes: Any) -> str:
        """The conversation as text, which with `reply` ends where the model is to write."""
        options = {"chat_template": self.source, **self._options, **changes}
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=reply, **options
            )
        except Exception as error:  # A template may raise anything.
            raise InputError(f"the chat template refuses it: {escaped(str(error))}") from None

    @functools.cached_property
    def shortest(self) -> str:
        """The text of the shortest conversation."""
        return self.render(_STAND_IN, tools=None)

    @functools.cached_property
    def reply_opening(self) -> str:
        """What the template writes to have the model reply."""
        return self.shortest.removeprefix(self.render(_STAND_IN, reply=False, tools=None))

    def text_after(
        self, opening: Sequence[Message], response: str, observation: Sequence[Message]
    ) -> str | None:
        """What follows a response, up to the next. `None` if the template rewrites history.

        Only this turn is rendered, so the cost does not grow with the conversation.
        """
        roles = (_roles(opening), _roles(observation))
        if roles not in self._appends:
            self._appends[roles] = self._only_appends(*roles)
        return self._text_after(response, observation) if self._appends[roles] else None

    def _text_after(self, response: str, observation: Sequence[Message]) -> str | None:
        turn = [*_STAND_IN, {"role": "assistant", "content": response}, *observation]
        text = self._render_turn(turn)
        if not text.startswith(self.shortest):
            return None
        rest = text[len(self.shortest) :]
        # A template may trim the response. The model saw what it wrote, so that is kept.
        for spelling in (response, response.strip(), response.lstrip(), response.rstrip()):
            if rest.startswith(spelling):
                return rest[len(spelling) :]
        return None

    def _render_turn(self, messages: Sequence[Message]) -> str:
        """As `render`, less its costly tidying. `_only_appends` checks that the two agree."""
        is_plain = all(key in _PLAIN_KEYS and type(m[key]) is str for m in messages for key in m)
        if is_plain and self._compiled is not None:
            with suppress(Exception):  # `render` will say what is wrong.
                return self._compiled(messages=messages)
        return self.render(messages, tools=None)

    @functools.cached_property
    def _compiled(self) -> Callable[..., str] | None:
        from transformers.utils import chat_template_utils

        if compiler := getattr(chat_template_utils, "_compile_jinja_template", None):
            names = {**self._tokenizer.special_tokens_map, "documents": None, **self._options}
            names |= {"tools": None, "add_generation_prompt": True}
            return functools.partial(compiler(self.source).render, names)
        return None

    def _only_appends(self, opening: Sequence[str], observation: Sequence[str]) -> bool:
        """Whether a long conversation of these roles, with reasoning, is its turns end to end."""
        messages = [{"role": role, "content": "Start."} for role in opening]
        text = self.render(messages)
        for turn in range(_PROBE_TURNS):
            response = f"Reason {turn}.\n</think>\n\nReply {turn}."
            response = response if opens_reasoning(text) else f"<think>\n{response}"
            seen = [{"role": role, "content": f"Seen {turn}."} for role in observation]
            if (after := self._text_after(response, seen)) is None:
                return False
            if after.count(f"Seen {turn}.") < len(seen):
                raise InputError(f"the chat template drops a message among the roles {observation}")
            messages += [{"role": "assistant", "content": response}, *seen]
            text += response + after
        return text == self.render(messages)


def _roles(messages: Sequence[Message]) -> tuple[str, ...]:
    return tuple(message["role"] for message in messages)
