"""Read tool calls in JSON, XML, Python or Gemma's notation. They are only ever data."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pydantic_core

from rl_envs._errors import shown

_DECODER = json.JSONDecoder(strict=False)  # Models put real line breaks in code.
_UNPARSABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_REQUEST_DEPTH = 10  # More than any API nests a call's arguments in a request.
_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}

DEEPSEEK_SEP = "<\uff5ctool\u2581sep\uff5c>"

_JSON = re.compile(r"[\s;,]*(?=\{|\[\s*[{\d\]])")
# What comes before and after a call's arguments, where those alone are JSON.
_NAMED_JSON = [
    (re.compile(rf"\s*{opening}\s*(?=\{{)"), re.compile(f"(?:{closing})?"))
    for opening, closing in (
        (r"<function=(?P<name>[\w.-]+)>", "</function>"),  # Llama
        (r"(?P<name>[\w.-]+)(?:\[CALL_ID\](?P<id>\w*))?\[ARGS\]", ""),  # Mistral
        (rf"function{DEEPSEEK_SEP}(?P<name>[\w.-]+)\s*```json", r"\s*```"),  # DeepSeek-V3
        (rf"(?P<name>[\w.-]+){DEEPSEEK_SEP}", ""),  # DeepSeek-V3.1
        (r"(?P<name>[\w.-]+)(?:<\|channel\|>\w+)? ?(?:<\|constrain\|>)?\w*<\|message\|>", ""),
    )
]
_GEMMA = re.compile(r"\s*call:([\w.-]+)(?=\{)")
# A string, a key, or anything else that JSON would write in the same way.
_GEMMA_TOKEN = re.compile(
    r'<\|"\|>(?P<text>.*?)<\|"\|>|(?P<key>[^\s<:,{}\[\]][^<:,{}\[\]]*)(?=:)|[\w.+-]+|.', re.DOTALL
)
_PYTHON = re.compile(r"\s*(?=\[?\s*[\w.]+\()")
_PYTHON_TOKEN = re.compile(r'''"""[\s\S]*?"""|\'\'\'[\s\S]*?\'\'\'|(["'])(?:\\.|.)*?\1|[][()]''')
# The opening, one argument, and the end: in Qwen3-Coder's tags, and in GLM's.
_XML = [
    [re.compile(pattern, re.DOTALL) for pattern in patterns]
    for patterns in (
        (
            r"\s*<function=([^>\n]+)>",
            r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>",
            r"\s*</function>",
        ),
        (
            r"\s*([\w.-]+)(?=\s*(?:<arg_|</tool_call>))",
            r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>",
            r"\s*(?=</tool_call>|\Z)",
        ),
    )
]


@dataclass(frozen=True)
class ToolCall:
    """A call that a model wrote. `id` is empty unless its format has one."""

    name: str
    arguments: dict[str, Any]
    id: str = ""


Found = list[ToolCall | str]
"""Each call, or what is wrong with it."""


class Malformed(ValueError):
    """The text says what is wrong, for the model to read."""


def read_calls(text: str, at: int, parameters: Mapping[str, Any]) -> tuple[Found, int]:
    """One or more calls from `at` on, and where they end. `parameters` has each tool's schemas."""
    for opening, closing in _NAMED_JSON:
        if named := opening.match(text, at):
            arguments, at = _decoded(text, named.end())
            at = closed.end() if (closed := closing.match(text, at)) else at
            return [ToolCall(named["name"], arguments, named.groupdict().get("id") or "")], at
    if named := _GEMMA.match(text, at):
        arguments, at = _gemma_arguments(text, named.end())
        return [ToolCall(named[1], arguments)], at
    if text.endswith("<|tool_call>", 0, at):
        raise Malformed("write it as call:NAME{PARAMETER:VALUE}")
    for opening, argument, closing in _XML:
        if start := opening.match(text, at):
            texts, at = _xml_arguments(text, start.end(), argument, closing)
            schemas = parameters.get(start[1], {})
            arguments = {key: _typed(value, schemas.get(key)) for key, value in texts.items()}
            return [ToolCall(start[1], arguments)], at
    found: Found = []
    # A model that knows this tag has been asked for JSON, so that is what an error should ask for.
    is_python = _PYTHON.match(text, at) and not text.endswith("<tool_call>", 0, at)
    while start := (_PYTHON if is_python else _JSON).match(text, at):
        try:
            value, end = (_python if is_python else _decoded)(text, start.end())
        except Malformed:
            if found:  # What follows the calls is then a remark.
                break
            raise
        values = value if isinstance(value, list) else [value]
        if found and not any(
            isinstance(v, dict) and v.keys() & {"name", "function"} for v in values
        ):
            break  # A remark that happens to be JSON.
        found += map(from_json, values)
        at = end
    if not found:
        raise Malformed("it is not valid JSON")
    return found, at


def from_json(value: Any) -> ToolCall | str:
    if not isinstance(value, dict):
        return 'it must be a JSON object with a "name"'
    function = value["function"] if isinstance(value.get("function"), dict) else value
    if not isinstance(function.get("name"), str):
        return 'it must be a JSON object with a "name"'
    key = next((key for key in ("arguments", "parameters") if key in function), None)
    if key is None and function.keys() - {"name", "type", "id"}:
        return 'its arguments must be under "arguments"'
    arguments = function.get(key)
    if isinstance(arguments, str):  # As OpenAI's API has them.
        with suppress(*_UNPARSABLE):
            arguments = json.loads(arguments or "{}")
    if not (arguments is None or isinstance(arguments, dict)):
        return f"its arguments must be a JSON object, not {shown(arguments)}"
    return ToolCall(function["name"], arguments or {}, str(value.get("id", "")))


def as_strict_json(call: ToolCall | str) -> ToolCall | str:
    """Python reads NaN, lone surrogates and deep nesting. A client could not send those on."""
    if isinstance(call, ToolCall):
        try:
            text = json.dumps([call.name, call.arguments], allow_nan=False)
            pydantic_core.from_json("[" * _REQUEST_DEPTH + text + "]" * _REQUEST_DEPTH)
        except (ValueError, RecursionError):
            return "its arguments are not valid JSON"
    return call


def _decoded(text: str, at: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, at)
    except _UNPARSABLE as error:
        raise Malformed(f"it is not valid JSON ({getattr(error, 'msg', 'too large')})") from None


def _gemma_arguments(text: str, at: int) -> tuple[dict[str, Any], int]:
    """JSON, but with bare keys, and with strings that lie unescaped between two quote tokens."""
    pieces = []
    depth = 0
    for token in _GEMMA_TOKEN.finditer(text, at):
        if token["text"] is not None:
            pieces.append(json.dumps(token["text"]))
        elif token["key"] is not None:
            pieces.append(json.dumps(token["key"].strip()))
        else:
            pieces.append("null" if token[0] == "None" else token[0])  # as its first template had
            depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            with suppress(*_UNPARSABLE):
                return json.loads("".join(pieces)), token.end()
            break
    raise Malformed("its arguments must be {PARAMETER:VALUE,...}, with each text in quote tokens")


def _xml_arguments(
    text: str, at: int, argument: re.Pattern[str], closing: re.Pattern[str]
) -> tuple[dict[str, str], int]:
    """XML has no escapes here, so a stray or missing tag is refused rather than guessed at."""
    texts: dict[str, str] = {}
    while not (end := closing.match(text, at)):
        found = argument.match(text, at)
        if not found or re.search("<parameter=|<arg_key>|<arg_value>", found[2]):
            raise Malformed("each argument needs its opening and its closing tag, once")
        if found[1] in texts:
            raise Malformed(f"it gives {shown(found[1])} twice")
        texts[found[1]] = found[2]
        at = found.end()
    return texts, end.end()


def _typed(text: str, schema: Any) -> Any:
    """The value that XML's bare text stands for, given the parameter's JSON schema."""
    schema = schema if isinstance(schema, Mapping) else {}  # `true` is a schema too.
    types = {"null"} if schema.get("nullable") else set()
    for option in schema.get("anyOf", [schema]):
        option = option if isinstance(option, Mapping) else {}
        kinds = option.get("type", ["string", *_JSON_TYPES.values()])
        types.update([kinds] if isinstance(kinds, str) else kinds)
    for read in (
        json.loads,
        lambda source: _literal(_parsed(source)),
    ):  # Templates write None and True as Python does.
        with suppress(*_UNPARSABLE):
            value = read(text.strip())
            if "string" not in types:
                return value
            # It may be text, so it stays text unless nothing is lost: 3.10 is not 3.1.
            is_whole = isinstance(value, list | dict) or text in (json.dumps(value), repr(value))
            return value if is_whole and _JSON_TYPES.get(type(value)) in types else text
    return text


def _python(text: str, at: int) -> tuple[list[Any], int]:
    """`[f(a=1), g()]` or `f(a=1)`, as the same calls in JSON's form."""
    depth, end = 0, len(text)
    for token in _PYTHON_TOKEN.finditer(text, at):
        depth += (token[0] in "[(") - (token[0] in "])")
        if depth == 0:
            end = token.end()
            break
    try:
        tree = _parsed(text[at:end])
        return [_python_call(call) for call in getattr(tree, "elts", [tree])], end
    except _UNPARSABLE:
        raise Malformed("write it as name(parameter=VALUE), with literal values") from None


def _python_call(call: ast.expr) -> dict[str, Any]:
    if not isinstance(call, ast.Call) or call.args or not all(one.arg for one in call.keywords):
        raise ValueError
    arguments = {one.arg: _literal(one.value) for one in call.keywords}
    # Llama 3.1 writes its built-in tools as `name.call(...)`.
    return {"name": ast.unparse(call.func).removesuffix(".call"), "arguments": arguments}


def _parsed(source: str) -> ast.expr:
    # Python's warning of an odd escape would quote the model's text on the terminal.
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source, mode="eval").body


def _literal(node: ast.expr) -> Any:
    """Only what JSON could say too. A set, for one, has no fixed order."""
    return json.loads(json.dumps(ast.literal_eval(_JsonNames().visit(node))))


class _JsonNames(ast.NodeTransformer):
    """Models mix JSON's `true` into Python."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))
