"""Compiling with numba."""

from collections.abc import Callable
from typing import Any


def cached_if_possible(compiler: Callable[..., Any], *args: Any) -> Callable[[Any], Any]:
    """`compiler(*args, cache=True)`, which also works where no folder can be written to."""

    def decorate(function: Any) -> Any:
        try:
            return compiler(*args, cache=True, error_model="numpy")(function)
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
            return compiler(*args, error_model="numpy")(function)

    return decorate
