"""Keeps the command's output to its own lines."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_NOISY_LOGGERS = ("megatron", "torch.utils.cpp_extension")


def quiet_libraries() -> None:
    """Hide notices about Transformer Engine and Apex, which Lockstep does not use."""
    warnings.filterwarnings("ignore", module="megatron")
    warnings.filterwarnings("ignore", message=".*(Transformer Engine|Apex|is deprecated)")
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)


@contextmanager
def without_notices() -> Iterator[None]:
    """`quiet_libraries` for a while, in a program whose warnings are not ours to change."""
    loggers = [logging.getLogger(name) for name in _NOISY_LOGGERS]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings():
            quiet_libraries()
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@contextmanager
def without_stdout() -> Iterator[None]:
    """gloo prints a line from C++ for each rank of each group that it makes."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
