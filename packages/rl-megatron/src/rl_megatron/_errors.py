"""The errors that a command prints as one message, and the wording that they share."""

from rl_envs import InputError
from rl_envs.support import listed, shown, suggestion

__all__ = [
    "QUEUE_AGAIN",
    "Halt",
    "InputError",
    "RunError",
    "Stopped",
    "listed",
    "shown",
    "suggestion",
]

QUEUE_AGAIN = 75  # the status of a command that was told to stop: EX_TEMPFAIL


class RunError(RuntimeError):
    """A rank died, or a result could not be written. The text names the cause."""


class Halt(RunError):
    """The run cannot go on, but every rank is sound, so it can still save."""


class Stopped(Halt):
    """A signal asked the run to stop."""

    def __init__(self, message: str, number: int = 0) -> None:
        super().__init__(message)
        self.number = number  # the signal's
