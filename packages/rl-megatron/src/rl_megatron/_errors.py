"""The errors that a command prints as one message, and the wording that they share."""

from rl_envs import InputError
from rl_envs.support import listed, shown, suggestion

__all__ = ["InputError", "RunError", "listed", "shown", "suggestion"]


class RunError(RuntimeError):
    """A rank died, or a result could not be written. The text names the cause."""
