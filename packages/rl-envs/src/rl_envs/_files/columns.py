"""Column names, matched as people retype them."""

import re
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from rl_envs._errors import InputError, shown


@lru_cache(maxsize=1024)
def canonical(name: str) -> str:
    """`Ground Truth`, `ground-truth` and `GROUND_TRUTH` are all `ground_truth`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def check_distinct(names: Iterable[str]) -> Mapping[str, str]:
    """Each name under its canonical form. Raises `InputError` if two are spellings of one."""
    return _check_distinct(tuple(names))


@lru_cache(maxsize=1024)  # A file's rows, and their messages, nearly all have the same names.
def _check_distinct(names: tuple[str, ...]) -> Mapping[str, str]:
    seen: dict[str, str] = {}
    for name in names:
        key = canonical(name)
        if key in seen:
            raise InputError(
                f"{shown(seen[key])} and {shown(name)} name the same column; rename one"
            )
        seen[key] = name
    return seen


def lookup(values: Mapping[Any, Any], name: str, default: Any = None) -> Any:
    """The value under this name: its exact spelling first, else the only one like it."""
    if name in values:
        return values[name]
    key = _key_like(name, tuple(values))
    return default if key is None else values[key]


@lru_cache(maxsize=1024)
def _key_like(name: str, keys: tuple[Hashable, ...]) -> str | None:
    wanted = canonical(name)
    alike = [key for key in keys if isinstance(key, str) and canonical(key) == wanted]
    check_distinct(alike)
    return alike[0] if alike else None
