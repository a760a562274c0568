"""The errors that a command prints as one message, and the wording that they share."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rl_envs import InputError
from rl_envs.support import escaped, listed, shown, suggestion

__all__ = [
    "QUEUE_AGAIN",
    "Halt",
    "InputError",
    "RunError",
    "Stopped",
    "add_line",
    "failure_text",
    "listed",
    "naming",
    "shown",
    "suggestion",
]

QUEUE_AGAIN = 75  # the status of a command that was told to stop: EX_TEMPFAIL

_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_OUR_PACKAGES = {
    f"rl_{name}"
    for name in ("attention", "clients", "cp", "detcollective", "dpsched", "envs", "ppo_fused")
} | {"rl_megatron"}
_MAX_FRAMES = 5


class RunError(RuntimeError):
    """A rank died, or a result could not be written. The text names the cause."""


class Halt(RunError):
    """The run cannot go on, but every rank is sound, so it can still save."""


class Stopped(Halt):
    """A signal asked the run to stop."""

    def __init__(self, message: str, number: int = 0) -> None:
        super().__init__(message)
        self.number = number  # the signal's


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put this, such as a file and its line, before any refusal in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def add_line(error: BaseException, line: str) -> None:
    """Add to the message of one of our errors, or put a note on any other."""
    if isinstance(error, InputError | RunError):
        error.args = (f"{error}\n{line}",)
    else:
        error.add_note(line)


def failure_text(error: BaseException) -> str:
    """An unexpected exception, with only the user's own lines if it came from their code.

    Any other is a bug of ours, and keeps its whole traceback.
    """
    theirs, is_inside = [], False
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _OUR_PACKAGES:
            is_inside = True
        elif is_inside and not file.startswith(("<", *_LIBRARY_FOLDERS)):
            theirs.append(traceback.FrameSummary(file, line, frame.f_code.co_name))
    if not theirs:
        return "".join(traceback.format_exception(error)).rstrip()
    cause, *notes = traceback.format_exception_only(error)
    places = (f"  {x.filename}:{x.lineno}, in {x.name}: {x.line}" for x in theirs[-_MAX_FRAMES:])
    lines = [*cause.splitlines(), *places, *"".join(notes).splitlines()]
    return "\n".join(map(escaped, lines))
