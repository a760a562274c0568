"""The user's code runs inside a rank, and may end it in ways that raise nothing."""

import faulthandler
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from rl_megatron._dist.signals import refuse_restart
from rl_megatron._dist.terminal import terminal_optional

_STANDARD_ERROR = 2


@contextmanager
def guarding_user_code() -> Iterator[None]:
    """Surrounds the user's code, and afterwards puts the process back as it was.

    A segmentation fault prints its stack, `os._exit(0)` does not pass for a finished run, and
    `print` cannot fail.
    """
    refuse_restart()
    process = os.getpid()
    directory = os.getcwd()
    real_exit = os._exit
    was_enabled = faulthandler.is_enabled()

    def exit_aloud(status: int) -> NoReturn:
        caller, line = next(traceback.walk_stack(sys._getframe(1)))  # noqa: SLF001 (documented)
        is_ours = str(caller.f_globals.get("__name__")).startswith("rl_megatron.")
        if os.getpid() == process and not is_ours:  # a forked child always ends this way
            told = (
                f"error: {caller.f_code.co_filename}:{line} ended the run with os._exit({status})"
            )
            with suppress(OSError):
                os.write(_STANDARD_ERROR, told.encode(errors="replace") + b"\n")
            status = status % 256 or 1
        real_exit(status)

    os._exit = exit_aloud
    if not was_enabled:
        faulthandler.enable(_STANDARD_ERROR, all_threads=False)
    try:
        with terminal_optional():
            yield
    finally:
        with suppress(OSError):
            os.chdir(directory)
        os._exit = real_exit
        if not was_enabled:
            faulthandler.disable()
