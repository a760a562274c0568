"""Tools' schemas, and calls of them by name."""

import dataclasses
import functools
import inspect
import json
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

from rl_envs._errors import InputError, listed, shown, suggestion
from rl_envs._image import is_image
from rl_envs._prompts.images import as_image
from rl_envs._tools.mcp_server import McpServer
from rl_envs._user_code import Loader, defined_in, is_module

ToolResult = tuple[str | list[Any], bool]
"""What the model is told, as text or as texts and images, and whether that is an error."""

Tools = str | Sequence[Callable[..., Any]] | Sequence[str]
"""A Python file, functions, or the command of an MCP server."""


class Toolbox:
    """The functions that the model may call, and their schemas for its chat template."""

    def __init__(self, tools: Tools, loader: Loader) -> None:
        self.schemas: list[dict[str, Any]] = []
        self._functions: dict[str, Any] = {}
        self._default_to_none: dict[str, set[str]] = {}
        self._server = None
        if not isinstance(tools, str) and any(isinstance(word, str) for word in tools):
            self._server = McpServer(loader.command(tools, "tools"))
            self.schemas = self._server.schemas
            self._functions = {one["function"]["name"]: self._server.call for one in self.schemas}
        else:
            self._add(_functions(tools, loader))

    def _add(self, functions: Mapping[str, Any]) -> None:
        from pydantic import ConfigDict, validate_call

        # Models write "3" for 3. Unchecked, a tool that adds would join the two as text.
        checked = validate_call(
            config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
        )
        for name, function in functions.items():
            try:
                self.schemas.append(_schema(name, function))
                self._functions[name] = checked(_as_function(function))
                parameters = inspect.signature(function).parameters.values()
                self._default_to_none[name] = {p.name for p in parameters if p.default is None}
            except Exception as error:  # Of transformers, pydantic or the annotations.
                raise InputError(f"the tool {name!r} cannot be described: {error}") from None

    def bound(
        self, name: str, arguments: Mapping[str, Any]
    ) -> Callable[[], ToolResult | Awaitable[ToolResult]]:
        """The call, which turns any fault of the model's or the tool's into a reply."""
        if (function := self._functions.get(name)) is None:
            known = f"{suggestion(name, self._functions)}; the tools are {listed(self._functions)}"
            return lambda: (f"Error: there is no tool {name!r}{known}", True)
        if self._server is not None:
            return functools.partial(function, name, arguments)
        # With `n: int = None`, a null means the default, although the hint does not allow one.
        unset = self._default_to_none[name]
        arguments = {k: v for k, v in arguments.items() if v is not None or k not in unset}

        async def awaited(result: Awaitable[Any] | None = None) -> ToolResult:
            try:
                return _reply(await (result or function(**arguments)))
            except (Exception, SystemExit) as error:
                return _complaint(error)

        def plain() -> ToolResult | Awaitable[ToolResult]:
            try:
                result = function(**arguments)
                return awaited(result) if inspect.isawaitable(result) else _reply(result)
            except (Exception, SystemExit) as error:
                return _complaint(error)

        return awaited if inspect.iscoroutinefunction(function) else plain


def _functions(tools: Tools, loader: Loader) -> dict[str, Any]:
    functions: dict[str, Any]
    if not isinstance(tools, str):
        functions = {getattr(tool, "__name__", type(tool).__name__): tool for tool in tools}
        if len(functions) < len(tools):
            raise InputError("two of the tools have the same name")
    elif not is_module(tools):
        raise InputError(
            f"tools must name a Python file, such as 'tools.py', or be an MCP server's command as "
            f"a list of words, not {shown(tools)}"
        )
    else:
        module = loader.module(tools, "tools")
        if hasattr(module, "__all__"):
            functions = {name: getattr(module, name, None) for name in module.__all__}
        else:
            functions = defined_in(module)
    functions = {n: f for n, f in functions.items() if callable(f) and not inspect.isclass(f)}
    if not functions:
        raise InputError(f"tools {tools!r} has no public function")
    return functions


def _as_function(tool: Callable[..., Any]) -> Callable[..., Any]:
    """pydantic takes only functions and methods, and `functools.cache` makes neither."""
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        return tool
    return functools.wraps(tool)(lambda *values, **keywords: tool(*values, **keywords))


def _schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """transformers' schema. It wants a hint and a line for each parameter, so gaps are filled."""
    from transformers.utils.chat_template_utils import (
        get_json_schema,
        parse_google_format_docstring,
    )

    summary, lines, returns = parse_google_format_docstring(inspect.getdoc(function) or name)
    signature = inspect.signature(function, eval_str=True)
    parameters = [
        p.replace(annotation=Any) if p.annotation is p.empty else p
        for p in signature.parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    arguments = "".join(f"    {p.name}: {(lines or {}).get(p.name, p.name)}\n" for p in parameters)

    stand_in: Any = lambda: None  # noqa: E731
    stand_in.__name__, stand_in.__signature__ = name, inspect.Signature(parameters)
    stand_in.__annotations__ = {p.name: p.annotation for p in parameters}
    stand_in.__doc__ = f"{summary}\n\nArgs:\n{arguments}" if parameters else summary
    schema = get_json_schema(stand_in)
    if returns:
        schema["function"]["return"] = {"description": returns}
    return schema


def _reply(result: Any) -> ToolResult:
    parts = result if isinstance(result, list | tuple) else [result]
    if any(map(is_image, parts)):
        return [as_image(part) if is_image(part) else _as_text(part) for part in parts], False
    return _as_text(result), False


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_repeatable)


def _repeatable(value: Any) -> Any:
    """A value that JSON lacks, in a form with no hash order or address, which vary by process."""
    if is_image(value):
        raise TypeError("a tool must return an image alone, or in a list beside its text")
    if isinstance(value, Set):
        return sorted(
            value, key=lambda x: (0, x) if isinstance(x, int | float) else (1, _as_json(x))
        )
    if isinstance(value, Iterator | deque):
        return list(value)
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return re.sub(r" at 0x[0-9a-f]+(?=>)", "", str(value))


def _complaint(error: BaseException) -> ToolResult:
    from pydantic import ValidationError

    if isinstance(error, ValidationError):
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        return f"Error: {'; '.join(faults)}", True
    is_set = len(error.args) == 1 and isinstance(error.args[0], Set)
    return f"Error: {type(error).__name__}: {_as_json(error.args[0]) if is_set else error}", True
