"""Naming a reward, tool or environment that draws from a global random generator.

Seeding those generators would not make it repeat: episodes run side by side, on threads that share
them, so which call gets which number is a matter of timing.
"""

import ctypes
import logging
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_TWISTER_BYTES = 4 * 625  # The words, and then the position among them.

_log = logging.getLogger(__name__)


def _numpy_state(module: Any) -> object:
    generator = module.get_bit_generator()
    if type(generator) is module.MT19937:
        # Its `state` copies the 624 words one by one, which takes longer than a turn's own work.
        return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
    state = generator.state["state"]
    return [x.tobytes() if hasattr(x, "tobytes") else x for x in state.values()]


# By the module that holds each generator. One that nobody has imported cannot have been used.
_STATES: dict[str, Callable[[Any], object]] = {
    "random": lambda _: random.getstate(),
    "numpy.random": _numpy_state,
    "torch": lambda module: module.default_generator.get_state().numpy().tobytes(),
}


class GlobalRandomCheck:
    """Warns once for each generator, at the first call during which its state moves."""

    def __init__(self) -> None:
        self._named: set[str] = set()
        self._under_way: set[object] = set()

    def call(self, function: Callable[[], T], subject: str) -> T:
        before = self._states()
        self._under_way.add(own := object())
        is_alone = len(self._under_way) == 1
        try:
            result = function()
        finally:
            self._under_way.discard(own)
        for name, state in self._states().items():
            if before.get(name, state) != state and name not in self._named:
                self._named.add(name)
                _log.warning(
                    "%s%s uses the global random generator of `%s`, so the run may not repeat. "
                    "Draw from a generator of your own, such as random.Random(seed) with an "
                    "environment's `seed`, or random.Random(response) in a reward",
                    subject,
                    "" if is_alone and not self._under_way else ", or a call beside it,",
                    name,
                )
        return result

    def _states(self) -> dict[str, object]:
        states = {}
        for name, state_of in _STATES.items():
            if name not in self._named and (module := sys.modules.get(name)) is not None:
                # Another thread may be halfway through the import, and torch may lack NumPy.
                with suppress(AttributeError, RuntimeError):
                    states[name] = state_of(module)
        return states
