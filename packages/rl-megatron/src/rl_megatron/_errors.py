"""The errors that a command prints as one message."""

import difflib
import reprlib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, a setting or a sample cannot be used. The text says where, and why."""


class RunError(RuntimeError):
    """A rank died, or a result could not be written. The text names the cause."""


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60
_SHORT.maxlevel = 2


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    return "null" if value is None else _SHORT.repr(value)


def listed(names: Iterable[object], most: int = 20) -> str:
    every = [shown(name) for name in names]
    return ", ".join(every[:most] + ["..."] * (len(every) > most)) or "none"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A remark to follow a misspelt word, or nothing if no choice is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
