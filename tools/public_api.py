"""Describe all that users may rely on: signatures, commands, the plugin and format versions.

Usage: python tools/public_api.py FILE. The text is the same on every supported Python and torch.
"""

import argparse
import ast
import dataclasses
import functools
import importlib
import inspect
import json
import pkgutil
import re
import sys
import types
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from workspace import PACKAGES, ROOT, module_of

HEADER = "What users may rely on. `make api` writes this; docs/contributing.md has the rules."
FORMAT_CONSTANT = re.compile(r"^(\w*(?:VERSION|FORMAT|PROTOCOL))(?::.*)? = (.*)$", re.MULTILINE)
BOUNDS = ("ge", "gt", "le", "lt", "min_length")


class Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def type_text(kind: Any) -> str:
    """A type without its module, which moves between releases of Python and torch."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, str | typing.ForwardRef):
        return kind if isinstance(kind, str) else kind.__forward_arg__
    if isinstance(kind, list):
        return f"[{', '.join(map(type_text, kind))}]"
    if origin in (typing.Union, types.UnionType):
        # typing caches equal unions, so their order depends on which was written first.
        return " | ".join(sorted(map(type_text, arguments), key=lambda x: (x == "None", x)))
    if origin is typing.Annotated:
        return type_text(arguments[0])
    if origin is typing.Literal:
        return f"Literal[{', '.join(sorted(map(repr, arguments)))}]"
    if origin is not None:
        return type_text(origin) + type_text(list(arguments))
    if kind in (None, types.NoneType, ...):
        return "..." if kind is ... else "None"
    return kind.__name__


def value_text(value: Any) -> str:
    if isinstance(value, BaseModel):
        return f"{type(value).__name__}({value.model_dump(exclude_defaults=True) or ''})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {value_text(v)}" for key, v in value.items()) + "}"
    if isinstance(value, Path):
        return repr(str(value))
    return value.__name__ if inspect.isclass(value) or inspect.isroutine(value) else repr(value)


def signature_lines(name: str, function: Any) -> Iterator[str]:
    """On one line if it fits, else with a parameter on each, so that a diff is easy to read."""
    signature, empty = inspect.signature(function), inspect.Signature.empty
    parts: list[str] = []
    for item in signature.parameters.values():
        if item.kind is item.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        shown = item.replace(
            annotation=empty if item.annotation is empty else Verbatim(type_text(item.annotation)),
            default=empty if item.default is empty else Verbatim(value_text(item.default)),
        )
        parts.append(str(shown) + (" (by position)" if item.kind is item.POSITIONAL_ONLY else ""))
    result = signature.return_annotation
    end = ")" if result is empty else f") -> {type_text(result)}"
    if len(line := f"{name}({', '.join(parts)}{end}") <= 96:
        yield line
    else:
        yield from (f"{name}(", *indented(f"{part}," for part in parts), end)


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def definition_of(cls: type) -> ast.ClassDef:
    # A class may claim its package as its module; its methods know where it was written.
    homes = [cls.__module__, *(f.__module__ for f in vars(cls).values() if inspect.isfunction(f))]
    trees = (ast.parse(inspect.getsource(sys.modules[home])) for home in homes)
    classes = (node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    return next(node for node in classes if node.name == cls.__name__)


def written_members(cls: type) -> dict[str, str]:
    """The names that the class's source defines, with their annotations, if they have any."""
    definition = definition_of(cls)
    members = {node.name: "" for node in definition.body if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(definition):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            note = f": {ast.unparse(node.annotation)}" if isinstance(node, ast.AnnAssign) else ""
            for target in ast.walk(node):
                if not isinstance(getattr(target, "ctx", None), ast.Store):
                    continue
                if isinstance(target, ast.Name) and node in definition.body:
                    members[target.id] = note
                elif isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
                    members.setdefault(target.attr, note)
    return members


def field_lines(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        value = field.get_default(call_default_factory=True)
        default = "" if field.is_required() else f" = {value_text(value)}"
        bounds = [f"{k} {getattr(x, k)}" for x in field.metadata for k in BOUNDS if hasattr(x, k)]
        yield f"{name}: {type_text(field.annotation)}{default}" + "".join(f", {b}" for b in bounds)


def member_lines(cls: type) -> Iterator[str]:
    members: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("rl_"):
            members |= written_members(base)
    hidden = {"__module__", "__post_init__", "__slots__", "model_config"}
    if issubclass(cls, BaseModel):
        hidden |= cls.model_fields.keys()
        yield from field_lines(cls)
    elif dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        hidden |= {"__init__"} if "__init__" in members else {*inspect.signature(cls).parameters}
        yield from signature_lines(cls.__name__, cls)
    for name in sorted(members.keys() - hidden):
        member = inspect.getattr_static(cls, name, None)
        if name.startswith("_") and not name.endswith("__"):
            continue
        if isinstance(member, property | functools.cached_property):
            getter: Any = member.fget if isinstance(member, property) else member.func
            yield f"{name}: {type_text(inspect.signature(getter).return_annotation)}"
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            kind = "def" if inspect.isfunction(member) else type(member).__name__
            yield from signature_lines(f"{kind} {name}", getattr(cls, name))
        else:
            yield name + members[name]


def module_lines(module_name: str) -> Iterator[str]:
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.ismodule(value):  # it has a section of its own
            continue
        if typing.get_origin(value) is not None:
            yield f"{name} = {type_text(value)}"
        elif inspect.isclass(value):
            bases = [base.__name__ for base in value.__bases__ if base is not object]
            shown = ", ".join(base for base in bases if not base.startswith("_"))
            yield f"class {name}({shown})" if shown else f"class {name}"
            yield from indented(member_lines(value))
        elif callable(value):
            yield from signature_lines(f"def {name}", value)
        else:
            yield f"{name} = {value_text(value)}"


def command_parser(command: str) -> argparse.ArgumentParser:
    module = PACKAGES[command]["scripts"][command].partition(":")[0]
    return importlib.import_module(module)._parser()


def flag_lines(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subcommand in action.choices.items():
                yield from (name, *indented(flag_lines(subcommand)))
        elif not isinstance(action, argparse._HelpAction):
            facts = {key: getattr(action, key) for key in ("nargs", "type", "choices", "default")}
            facts = {k: v for k, v in facts.items() if v not in (None, argparse.SUPPRESS)}
            words = action.option_strings or [f"<{action.dest}>"]
            words = [*words, *(f"{key}={value_text(value)}" for key, value in facts.items())]
            yield " ".join(words) + (" required" if action.required else "")


def plugin_lines(module_name: str) -> Iterator[str]:
    plugin = importlib.import_module(module_name)
    markers: list[str] = []
    plugin.pytest_configure(types.SimpleNamespace(addinivalue_line=lambda _, x: markers.append(x)))
    yield from (f"marker {line.partition(':')[0]}" for line in markers)
    for node in ast.parse(inspect.getsource(plugin)).body:
        if isinstance(node, ast.FunctionDef):
            for decorator in map(ast.unparse, node.decorator_list):
                if decorator.startswith("pytest.fixture"):
                    yield f"fixture {node.name}{decorator.removeprefix('pytest.fixture')}"


def setting_lines(package: str) -> Iterator[str]:
    source = "\n".join(p.read_text() for p in (ROOT / "packages" / package / "src").rglob("*.py"))
    yield from (f"extra {name}" for name in PACKAGES[package].get("optional-dependencies", {}))
    yield from (f"variable {name}" for name in sorted(set(re.findall(r'"(RL_[A-Z_]+)"', source))))
    yield from (f"format {n} = {value}" for n, value in sorted(FORMAT_CONSTANT.findall(source)))


def sections() -> Iterator[tuple[str, Iterator[str]]]:
    for package, project in PACKAGES.items():
        module = module_of(package)
        yield f"package {package}", setting_lines(package)
        yield f"module {module}", module_lines(module)
        for found in pkgutil.iter_modules(importlib.import_module(module).__path__):
            if not found.name.startswith("_") and found.name != "cli":
                yield f"module {module}.{found.name}", module_lines(f"{module}.{found.name}")
        for command in project.get("scripts", {}):
            yield f"command {command}", flag_lines(command_parser(command))
        for plugin in project.get("entry-points", {}).get("pytest11", {}).values():
            yield "pytest plugin", plugin_lines(plugin)

    from rl_dpsched import Layout, plan
    from rl_megatron._config import PRESETS
    from rl_megatron._store.manifest import Manifest

    saved_plan = json.loads(plan([1], Layout()).to_json())
    yield "keys of a saved plan", iter(sorted(key_paths(saved_plan)))
    yield "a checkpoint's manifest", field_lines(Manifest)
    yield "algorithm presets", (f"{name}: {changes}" for name, changes in PRESETS.items())


def key_paths(document: Any) -> Iterator[str]:
    if isinstance(document, list) and document:
        yield from key_paths(document[0])
    elif isinstance(document, dict):
        for key, value in document.items():
            yield from [f"{key}.{inner}" for inner in key_paths(value)] or [key]


if __name__ == "__main__":
    parts = ["\n".join([f"== {title}", *lines]) for title, lines in sections()]
    Path(sys.argv[1]).write_text("\n\n".join([HEADER, *parts]) + "\n")
