"""The error for bad input, and the wording that its messages share."""

import difflib
import reprlib
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path


class InputError(ValueError):
    """A file, a setting or a sample cannot be used. The text says where, and why."""


class CallError(InputError):
    """The user's reward, tool or environment failed on one episode, which may be skipped."""


class CallTimeout(CallError):
    """It did not return in time."""


class _Short(reprlib.Repr):
    def repr1(self, value: object, level: int) -> str:
        return super().repr1(str(value) if isinstance(value, Path) else value, level)


_SHORT = _Short()
_SHORT.maxstring = _SHORT.maxother = 60
_SHORT.maxlevel = 2
_LONGEST_CAUSE = 2000


def shown(value: object) -> str:
    """A user's value, escaped and short enough for a message."""
    return "null" if value is None else _SHORT.repr(value)


def listed(names: Iterable[object], most: int = 20) -> str:
    """The first few of a user's names, for a message."""
    every = [shown(name) for name in names]
    return ", ".join(every[:most] + ["..."] * (len(every) > most)) or "none"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A remark to follow a misspelt word, or nothing if no choice is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def escaped(text: str) -> str:
    """Text that cannot drive a terminal. An exception may quote what the model wrote."""
    text = text if len(text) <= _LONGEST_CAUSE else text[:_LONGEST_CAUSE] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def described(error: BaseException) -> str:
    """The exception and the user's line that it came from, since no traceback is printed."""
    places = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        package, file = (
            str(frame.f_globals.get("__name__")).partition(".")[0],
            frame.f_code.co_filename,
        )
        if not (package.startswith("rl_") or package in sys.stdlib_module_names or file[:1] == "<"):
            places.append((file, line))
    # The innermost line that the user wrote, or else the first of an installed package.
    own = [place for place in places if "-packages/" not in place[0]] or places[:1]
    where = f" ({Path(own[-1][0]).name}:{own[-1][1]})" if own else ""
    return escaped(f"{type(error).__name__}: {error}") + escaped(where)
