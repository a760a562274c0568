"""A chat template with its keywords, and what it writes between two of the model's turns."""

import datetime
import functools
import json
import string
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rl_envs._chat import call_forms
from rl_envs._chat.losses import Outline, first_lost, outline, stand_in
from rl_envs._chat.reasoning import opens_reasoning
from rl_envs._errors import InputError, escaped
from rl_envs._prompts.images import as_parts
from rl_envs._prompts.messages import Message

A_QUESTION = {"role": "user", "content": "?"}
A_REPLY = {"role": "assistant", "content": "?"}
A_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "trial_tool",
        "description": "?",
        "parameters": {
            "type": "object",
            "properties": {"value": {"type": "string", "description": "?"}},
            "required": ["value"],
        },
    },
}

_PROBE_TURNS = 12
_PLAIN_KEYS = {"role", "content", "name", "tool_call_id"}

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
    """Renders conversations, and learns by trials what the template does with them.

    `trials` is this template with `A_TOOL` for its tools. Trials run on it, so that rows which
    each bring their own tools share the results. `of_vision_model` says that it may take a
    message's content only as a list of parts.
    """

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        options: Mapping[str, Any],
        trials: "Template | None" = None,
        *,
        of_vision_model: bool = False,
    ) -> None:
        self.source = source
        self.tools: Sequence[Mapping[str, Any]] = options.get("tools") or ()
        self._tokenizer = tokenizer
        self._options = options
        self._needs_calls = call_forms.needs_calls(source)
        self._needs_parts = of_vision_model and not self._writes_plain_text()
        self._fault: Callable[[tuple[Outline, ...]], str | None]
        self._appends: Callable[[tuple[Outline, ...], tuple[Outline, ...]], bool]
        self._fault = trials._fault if trials else functools.lru_cache(4096)(self._find_fault)
        self._appends = trials._appends if trials else functools.lru_cache(4096)(self._only_appends)

    def render(self, messages: Sequence[Message], *, reply: bool = True, **changes: Any) -> str:
        """The conversation as text, which with `reply` ends where the model is to write."""
        if self._needs_calls:
            messages = call_forms.with_structured_calls(messages)
        if len(messages) > 1 and self._reasoning_opening:
            messages = list(map(self._with_opened_reasoning, messages))
        if self._needs_parts or any("images" in message for message in messages):
            messages = [
                as_parts(message, lambda _: {"type": "image"})
                if self._needs_parts or "images" in message
                else message
                for message in messages
            ]
        is_plain = all(key in _PLAIN_KEYS and type(m[key]) is str for m in messages for key in m)
        has_tools = changes.get("tools", self._options.get("tools")) is not None
        if is_plain and not has_tools and self._compiled is not None:
            with suppress(Exception):  # The slow way will say what is wrong.
                return self._compiled(messages=messages, add_generation_prompt=reply)
        return self._render_slowly(messages, reply, changes)

    @functools.cached_property
    def _reasoning_opening(self) -> str:
        """The tag with which the template begins the model's reasoning, if it does."""
        text = self.shortest
        return text[text.rfind("<think>") :] if text.rstrip().endswith("<think>") else ""

    def _with_opened_reasoning(self, message: Message) -> Message:
        """A response lacks that tag, and not every template puts it back in a past turn."""
        before, close, _ = message["content"].partition("</think>")
        if message["role"] != "assistant" or not close or "<think>" in before:
            return message
        return {**message, "content": self._reasoning_opening + message["content"]}

    def _writes_plain_text(self) -> bool:
        trial = {"role": "user", "content": "Some text."}
        try:
            return trial["content"] in self._render_slowly([trial], True, {"tools": None})
        except InputError:
            return False

    def _render_slowly(self, messages: Sequence[Message], reply: bool, changes: Any) -> str:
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
        return self.render([A_QUESTION], tools=None)

    @functools.cached_property
    def reply_opening(self) -> str:
        """What the template writes to have the model reply."""
        return self.shortest.removeprefix(self.render([A_QUESTION], reply=False, tools=None))

    @functools.cached_property
    def lists_tools(self) -> bool:
        """Whether the template itself tells the model of tools."""
        try:
            return A_TOOL["function"]["name"] in self.render([A_QUESTION], tools=[A_TOOL])
        except InputError:
            return False

    @functools.cached_property
    def write_calls(self) -> call_forms.CallWriter:
        """Writes calls as the text of a turn, for a template that will not."""
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        return call_forms.call_writer(self.source, set(added))

    def keeps(self, messages: Sequence[Message]) -> bool:
        """Whether `check` would pass."""
        return self._fault(outline(messages)) is None

    def check(self, messages: Sequence[Message]) -> None:
        """Raise `InputError` if the template refuses such messages, or loses any part of them."""
        if fault := self._fault(outline(messages)):
            raise InputError(fault)

    def _find_fault(self, outlines: Sequence[Outline]) -> str | None:
        render = functools.partial(self.render, reply=outlines[-1].role != "assistant")
        try:
            lost = first_lost(render, outlines)
        except InputError as error:
            return str(error)
        return lost and f"the chat template leaves out {lost}"

    def text_after(
        self, opening: Sequence[Message], response: str, observation: Sequence[Message]
    ) -> str | None:
        """What follows a response, up to the next. `None` if the template rewrites history.

        Only this turn is rendered, so the cost does not grow with the conversation.
        """
        self.check([*opening, A_REPLY, *observation])
        if self._needs_calls and observation and observation[0]["role"] == "tool":
            return self._text_after_calls(response, observation)
        if not self._appends(outline(opening), outline(observation)):
            return None
        return self._text_after(response, observation)

    def _text_after_calls(self, response: str, observation: Sequence[Message]) -> str | None:
        """The template spells the calls in its own way, so only what follows them is taken."""
        turn = [A_QUESTION, {"role": "assistant", "content": response}, *observation]
        turn = call_forms.with_structured_calls(turn)
        calls = self.render(turn[:2], reply=False, tools=None)
        text = self.render(turn, tools=None)
        # The last token of the calls is the one at which sampling stops.
        return text[calls.rfind("<") :] if text.startswith(calls) else None

    def _text_after(self, response: str, observation: Sequence[Message]) -> str | None:
        turn = [A_QUESTION, {"role": "assistant", "content": response}, *observation]
        text = self.render(turn, tools=None)
        if not text.startswith(self.shortest):
            return None
        rest = text[len(self.shortest) :]
        # A template may trim the response. The model saw what it wrote, so that is kept.
        for spelling in (response, response.strip(), response.lstrip(), response.rstrip()):
            if rest.startswith(spelling):
                return rest[len(spelling) :]
        return None

    @functools.cached_property
    def _compiled(self) -> Callable[..., str] | None:
        """The template less transformers' costly tidying, which no public call leaves out."""
        from transformers.utils import chat_template_utils

        compiler: Any = getattr(chat_template_utils, "_compile_jinja_template", None)
        names = {**self._tokenizer.special_tokens_map, "documents": None, **self._options}
        trial = [A_QUESTION, A_REPLY, A_QUESTION]
        with suppress(Exception):  # Another release may lack the function, or call it otherwise.
            jinja = compiler(self.source)
            names = {**jinja.globals, **names, "tools": None}

            def compiled(**given: Any) -> str:
                # `render` would merge in the globals each time, which takes as long as the rest.
                return "".join(jinja.root_render_func(jinja.new_context(names | given, True)))

            expected = self._render_slowly(trial, True, {"tools": None})
            if compiled(messages=trial, add_generation_prompt=True) == expected:
                return compiled
        return None

    def _only_appends(self, opening: Sequence[Outline], observation: Sequence[Outline]) -> bool:
        """Whether a long conversation of these roles, with reasoning, is its turns end to end."""
        messages = [stand_in(one, "Start.") for one in opening]
        text = self.render(messages)
        for turn in range(_PROBE_TURNS):
            response = f"Reason {turn}.\n</think>\n\nReply {turn}."
            response = response if opens_reasoning(text) else f"<think>\n{response}"
            seen = [stand_in(one, f"Seen {turn}.") for one in observation]
            if (after := self._text_after(response, seen)) is None:
                return False
            messages += [{"role": "assistant", "content": response}, *seen]
            text += response + after
        return text == self.render(messages)
