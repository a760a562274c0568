"""Column names, matched as people retype them."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from rl_envs._errors import InputError, shown


@lru_cache(maxsize=1024)
def canonical(name: str) -> str:
    """`Ground Truth`, `ground-truth` and `GROUND_TRUTH` are all `ground_truth`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def check_distinct(names: Iterable[str]) -> None:
    """Raise `InputError` if two names are spellings of one."""
    seen: dict[str, str] = {}
    for name in names:
        key = canonical(name)
        if key in seen:
            raise InputError(
                f"{shown(seen[key])} and {shown(name)} name the same column; rename one"
            )
        seen[key] = name


def lookup(values: Mapping[Any, Any], name: str, default: Any = None) -> Any:
    """The value under this name: its exact spelling first, else the only one like it."""
    if name in values:
        return values[name]
    wanted = canonical(name)
    alike = [key for key in values if isinstance(key, str) and canonical(key) == wanted]
    check_distinct(alike)
    return values[alike[0]] if alike else default
