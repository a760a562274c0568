"""Find the tool calls in a response, in the model's own format. They are only ever read as data."""

import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rl_envs._chat.chat import Codec
from rl_envs._chat.conversation import Response
from rl_envs._chat.template import Template
from rl_envs._errors import InputError, shown
from rl_envs._prompts.messages import Message, as_messages

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?(?:</parameter>|\Z)", re.DOTALL)
_PYTHON_TAG = "<|python_tag|>"
_DECODER = json.JSONDecoder(strict=False)  # Models put real line breaks in code.
_INSTRUCTIONS = (
    "You can call these tools:\n{}\n\nTo call one, write\n"
    '<tool_call>{{"name": "NAME", "arguments": {{"PARAMETER": VALUE}}}}</tool_call>'
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


Found = list[Call | str]
"""Each call, or what is wrong with it."""


class ToolFormat:
    """How a model is told of tools, and how it calls them."""

    def __init__(self, codec: Codec, schemas: list[dict[str, Any]]) -> None:
        self._tokenizer, self._schemas, self._instructions = codec.tokenizer, schemas, None
        if (template := codec.template({"tools": schemas})) is None:
            raise codec.needs_template("tools")
        self.parse: Callable[[Response], Found] = self._tagged
        if template.render(as_messages("?")) == template.shortest:
            self._instructions = _INSTRUCTIONS.format(
                "\n".join(json.dumps(one["function"], ensure_ascii=False) for one in schemas)
            )
        elif "<|start_header_id|>" in template.source and "ipython" in template.source:
            self.parse = _bare_json
        elif "<tool_call>" not in template.source or "<arg_key>" in template.source:
            if not getattr(self._tokenizer, "response_template", None):
                raise InputError(
                    "this model's format for tool calls is unknown: it is not Qwen's or Llama 3's, "
                    "and its tokenizer has no response_template. Parse them in an env instead"
                )
            self.parse = self._by_tokenizer
        self._has_tool_role = _shows_tool_messages(template)

    def as_observation(self, replies: list[Message]) -> str | list[Message]:
        """The replies, as a user's message if the template knows no other kind."""
        if self._has_tool_role or not replies:
            return replies
        return "\n".join(f"<tool_response>{one['content']}</tool_response>" for one in replies)

    def warn(self) -> None:
        if self._instructions is not None:
            _log.warning(
                "The chat template has no place for tools, so a system message describes them, "
                "and asks for calls in <tool_call> tags."
            )

    def introduced(self, content: str | list[Message]) -> str | list[Message]:
        """The opening, with the tools described if the template will not do that."""
        if self._instructions is None:
            return content
        first, *others = as_messages(content)
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{self._instructions}"}, *others]
        return [{"role": "system", "content": self._instructions}, first, *others]

    def _tagged(self, response: Response) -> Found:
        """Qwen's and Hermes': JSON in tags. Qwen3-Coder's: more tags in those tags."""
        found: Found = []
        for body in _TAGGED.findall(response.final):
            if function := _FUNCTION.fullmatch(body):
                found.append(self._from_tags(*function.groups()))
            else:
                found += _json_calls(body.strip()) or ["the call is empty"]
        return found

    def _from_tags(self, name: str, body: str) -> Call:
        arguments = dict(_PARAMETER.findall(body))
        for schema in self._schemas:
            if schema["function"]["name"] == name:
                for key, kind in schema["function"]["parameters"]["properties"].items():
                    if key in arguments and kind.get("type") != "string":
                        with suppress(ValueError, RecursionError):
                            arguments[key] = json.loads(arguments[key])
        return Call(name, arguments)

    def _by_tokenizer(self, response: Response) -> Found:
        try:
            message = self._tokenizer.parse_response(response.final, prefix="", tools=self._schemas)
        except Exception as error:  # Its parsers raise several types on a malformed call.
            return [str(error)]
        return [_call(call) for call in message.get("tool_calls") or ()]


def _shows_tool_messages(template: Template) -> bool:
    turn = [
        {"role": "assistant", "content": "?"},
        {"role": "tool", "name": "f", "content": "Seen."},
    ]
    try:
        return "Seen." in template.render([*as_messages("?"), *turn])
    except InputError:
        return False


def _bare_json(response: Response) -> Found:
    """Llama 3's: the whole response is JSON. JSON without a name is an answer."""
    _, tag, text = response.final.rpartition(_PYTHON_TAG)
    is_call = tag or (text.lstrip().startswith("{") and re.search('"(parameters|arguments)"', text))
    return (_json_calls(text.strip()) or ["the call is empty"]) if is_call else []


def _json_calls(text: str) -> Found:
    found: Found = []
    while text := text.lstrip("; \t\n"):
        try:
            value, end = _DECODER.raw_decode(text)
        except (ValueError, RecursionError) as error:
            return [*found, f"it is not valid JSON ({getattr(error, 'msg', 'too large')})"]
        found.append(_call(value))
        text = text[end:]
    return found


def _call(value: Any) -> Call | str:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return 'it must be a JSON object with a "name"'
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):  # As OpenAI's API has them.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        return f"its arguments must be a JSON object, not {shown(arguments)}"
    return Call(value["name"], arguments)
