"""Find the tool calls in a response, in the model's own format.

A call is read from its opening tag by its own syntax, and never by a search for its closing tag.
So an argument may hold any tag, those of reasoning too.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rl_envs._chat.call_forms import A_CALL, DEEPSEEK_CALL, DEEPSEEK_CALL_END, HARMONY_CALLS
from rl_envs._chat.chat import Codec
from rl_envs._chat.conversation import Response, text_response
from rl_envs._chat.reasoning import REASONING_TAG
from rl_envs._errors import InputError
from rl_envs._tools.syntax import Found, Malformed, ToolCall, from_json, read_calls

# What opens a family's calls, and what closes them if anything does.
CALL_TAGS = {
    "<tool_call>": "</tool_call>",  # Qwen, Hermes, SmolLM3, GLM, and our own instructions
    "<|python_tag|>": "",  # Llama 3
    "[TOOL_CALLS]": "",  # Mistral
    "<|tool_call|>": "",  # Granite 3
    "<function_calls>": "</function_calls>",  # OLMo 3
    "<|tool_call_start|>": "<|tool_call_end|>",  # LFM2
    "<|tool_call>": "<tool_call|>",  # Gemma 4
    DEEPSEEK_CALL: DEEPSEEK_CALL_END,
    **dict.fromkeys(HARMONY_CALLS, "<|call|>"),  # gpt-oss
}
_STRAY_TAG = re.compile("</parameter>|</arg_value>")
# The start of Python or of JSON, and the name that it seems to call.
_UNTAGGED = re.compile(
    r"""\s*(?:\[\s*([\w.]+)\(|\[?\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"]*)"|\[?\s*\{)"""
)


class ToolFormat:
    """Reads the calls of one model. Its chat template tells which tags it knows."""

    def __init__(self, codec: Codec, schemas: Sequence[Mapping[str, Any]]) -> None:
        if (template := codec.template({"tools": schemas})) is None:
            raise codec.needs_template("tools")
        self._tokenizer = codec.tokenizer
        self._schemas = schemas
        functions = (schema["function"] for schema in schemas)
        self._parameters = {
            one["name"]: one.get("parameters", {}).get("properties") or {} for one in functions
        }

        source = template.source if template.lists_tools else template.write_calls([A_CALL])
        is_llama = "ipython" in source and "header_" in source
        tags = {tag for tag in CALL_TAGS if tag in source} | (
            {"<|python_tag|>"} if is_llama else set()
        )
        tags |= set(HARMONY_CALLS) if "<|call|>" in source else set()
        self._is_known = bool(tags)
        if not tags and not getattr(self._tokenizer, "response_template", None):
            raise InputError(
                "this model's format for tool calls is unknown: its chat template has none of "
                f"{', '.join(CALL_TAGS)}, and its tokenizer has no response_template. "
                "Parse the calls in an env instead"
            )
        self.needs_ids = "[TOOL_RESULTS]" in source
        # Llama opens a call with no tag, and the other models without a closing one often do.
        self._may_lack_tag = any(not CALL_TAGS[tag] for tag in tags)
        openers = "|".join(map(re.escape, sorted({*tags, "<tool_call>"})))
        self._next_tag = re.compile(f"(?P<call>{openers}|(?=<function=))|{REASONING_TAG.pattern}")

    def id_for(self, call: ToolCall | str, fallback: str) -> str:
        """Where `needs_ids`: Mistral's templates take only nine letters and digits."""
        own = getattr(call, "id", "")
        return own if len(own) == 9 and own.isalnum() else fallback

    def parse(self, response: Response) -> Found:
        if not self._is_known:
            return self._by_tokenizer(response)
        return self._scan(response.whole, response.starts_inside)[0]

    def split(self, text: str) -> tuple[str, Found]:
        """The text before the first call, and the calls."""
        if not self._is_known:
            found = self._by_tokenizer(text_response(text))
            if not any(isinstance(call, ToolCall) for call in found):
                return text, found
            return self._parsed_by_tokenizer(text_response(text)).get("content") or "", found
        found, start = self._scan(text, False)
        return text[:start] if found else text, found

    def _scan(self, text: str, is_reasoning: bool) -> tuple[Found, int]:
        """The calls, and where the first of them starts."""
        start = 0
        found, at = ([], 0) if is_reasoning else self._untagged(text, 0)
        while tag := self._next_tag.search(text, at):
            if tag["call"] is None:  # All that came before a tag of reasoning was reasoning.
                is_reasoning = bool(tag["open"])
                start = tag.end()
                found, at = ([], tag.end()) if is_reasoning else self._untagged(text, tag.end())
            elif is_reasoning:
                at = tag.start() + 1
            else:
                start = start if found else tag.start()
                calls, at = self._tagged(text, tag)
                found += calls
        return found, start

    def _tagged(self, text: str, tag: re.Match[str]) -> tuple[Found, int]:
        """The calls that a tag opens, and where to go on reading."""
        closer = CALL_TAGS.get(tag["call"], "</function>")
        try:
            calls, end = read_calls(text, tag.end(), self._parameters)
            if text[end:].strip() == closer:  # As nearly every response with a call ends.
                return calls, len(text)
            rest = text[end : self._next_call(text, end)]
            if _STRAY_TAG.search(rest):  # A value held the call's closing tags, and went on.
                raise Malformed("a value may not hold the tag that closes it")
            if tag["call"] and closer and rest.partition(closer)[0].strip() and closer in rest:
                raise Malformed("there is text between the call and its closing tag")
            return calls, end
        except Malformed as fault:
            # Step over this call, so that the tags inside it are not read as further ones.
            inner = re.compile(r"\s*<function=|").match(text, tag.end())
            start = inner.end() if inner else tag.end()
            following = self._next_call(text, start)
            end = text.find(closer, start, following) if closer else -1
            return [str(fault)], following if end < 0 else end

    def _next_call(self, text: str, start: int) -> int:
        tags = self._next_tag.finditer(text, start)
        return next((tag.start() for tag in tags if tag["call"] is not None), len(text))

    def _untagged(self, text: str, start: int) -> tuple[Found, int]:
        """Calls that a response begins with. JSON, or a list, may just as well be an answer."""
        if not (self._may_lack_tag and (opening := _UNTAGGED.match(text, start))):
            return [], start
        names_a_tool = (opening[1] or opening[2]) in self._parameters
        try:
            calls, end = read_calls(text, start, self._parameters)
        except Malformed as fault:
            return [str(fault)] if names_a_tool else [], start
        first = calls[0]
        is_call = isinstance(first, ToolCall) and (
            first.arguments or first.name in self._parameters
        )
        return (calls, end) if is_call or names_a_tool else ([], start)

    def _by_tokenizer(self, response: Response) -> Found:
        try:
            message = self._parsed_by_tokenizer(response)
        except Exception as error:  # Its parsers raise several types on a malformed call.
            return [str(error)]
        return [from_json(call) for call in message.get("tool_calls") or ()]

    def _parsed_by_tokenizer(self, response: Response) -> Any:
        return self._tokenizer.parse_response(response.final, prefix="", tools=self._schemas)
