"""Saying what is wrong with a setting, and which flag or file it came from."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rl_envs.support import escaped
from rl_megatron._config.data import Source
from rl_megatron._errors import shown

_NEAR, _NEAR_ELSEWHERE = 0.8, 0.9
# What people bring from TRL's and verl's settings. No spelling leads from these to our keys.
_OUR_NAMES = {
    "learning_rate": "optimizer.lr",
    "algorithm.beta": "algorithm.kl_coef",
    "kl_loss_coef": "algorithm.kl_coef",
    "num_generations": "sampling.group_size",
    "max_completion_length": "sampling.max_new_tokens",
    "max_response_length": "sampling.max_new_tokens",
    "gradient_checkpointing": "layout.recompute",
    "max_steps": "steps",
    "output_dir": "out",
}
# Where pydantic would speak of Python's classes.
_WANTED = {
    "path_type": "the value should be a path",
    "tuple_type": "the value should be a list, in square brackets",
    "model_type": "the value should be a table",
}


def describe(
    error: ValidationError,
    kind: type[BaseModel],
    path: Path | None,
    overrides: Mapping[str, Any],
    flags: Mapping[str, str],
) -> str:
    # A misspelt key also makes the right one missing; the misspelling is the cause.
    problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    key = ".".join(map(str, problem["loc"]))
    cause = _explain(kind, key, problem)
    flag = flags.get(key) or _flags_at_fault(key, cause, overrides, flags)
    places = [flag] if flag else [str(part) for part in (path, key) if part]
    return escaped(": ".join([*places, cause]))


def _flags_at_fault(
    key: str, cause: str, overrides: Mapping[str, Any], flags: Mapping[str, str]
) -> str:
    """The flags that set what holds `key`, or else something in it that the cause speaks of."""
    given = [name for name in overrides if name in flags]
    holding = [name for name in given if key.startswith(f"{name}.")]
    within = [name for name in given if not key or name.startswith(f"{key}.")]
    words = set(re.findall(r"\w+", cause))
    named = [
        name
        for name in within
        if {name.rpartition(".")[2], str(overrides[name])} & words or cause.startswith("unknown")
    ]
    return ", ".join(flags[name] for name in holding or named)


def _explain(kind: type[BaseModel], key: str, problem: Mapping[str, Any]) -> str:
    if problem["type"] == "extra_forbidden":
        known = list(_dotted_keys(kind))
        if source := re.match(r"data\.sources\.[^.]+\.", key):
            known += [source[0] + name for name in Source.model_fields]
        leaf = key.rpartition(".")[2]
        near = _OUR_NAMES.get(key) or _OUR_NAMES.get(leaf) or _near_key(key, known)
        if near is None:
            return "unknown key"
        # In TOML, a line that is added at a file's end lands in the last table.
        is_misplaced = "." in key and "." not in near
        place = " That key belongs at the top, outside any [table]" if is_misplaced else ""
        return f"unknown key; did you mean {near}?{place}"
    if problem["type"] == "missing":
        return "this setting is required"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    wanted = _WANTED.get(problem["type"]) or problem["msg"].replace("Input", "the value", 1)
    given = problem["input"]
    return f"{wanted}, not {shown(str(given) if isinstance(given, Path) else given)}"


def _near_key(key: str, known: list[str]) -> str | None:
    """Only last parts are compared, since a shared table would make any two keys look alike."""
    section, _, leaf = key.lower().replace("-", "_").rpartition(".")
    best, near = 0.0, None
    for name in known:
        its_section, _, its_leaf = name.rpartition(".")
        likeness = difflib.SequenceMatcher(None, leaf, its_leaf).ratio()
        if sorted(leaf) == sorted(its_leaf):  # letters swapped, which is much of a short name
            likeness = max(likeness, _NEAR)
        is_here = its_section == section
        if likeness >= (_NEAR if is_here else _NEAR_ELSEWHERE) and likeness + is_here / 100 > best:
            best, near = likeness + is_here / 100, name
    return near


def _dotted_keys(kind: type[BaseModel]) -> Iterator[str]:
    for name, field in kind.model_fields.items():
        yield name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (f"{name}.{inner}" for inner in _dotted_keys(field.annotation))
