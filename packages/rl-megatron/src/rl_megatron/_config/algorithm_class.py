"""From `algorithm.name` to its class, and from that class to the settings that it adds."""

import functools
import importlib
import inspect
from typing import Any, get_type_hints

from pydantic import create_model

from rl_envs.support import load_named
from rl_megatron._config.section import Section, names_code
from rl_megatron._errors import InputError

# The names in `rl_megatron.algorithms`. All other presets are settings of PPO.
_BUILT_IN = {
    "sft": "SFT",
    "distill": "Distill",
    "dpo": "DPO",
    "kto": "KTO",
    "reward_model": "RewardModel",
}


def algorithm_class(name: str) -> Any:
    """A subclass of `BaseAlgorithm`.

    The built-in ones are loaded by name too: they are written on the public API, like a user's,
    and so stand above this module.
    """
    if not names_code(name):
        module = importlib.import_module("rl_megatron.algorithms")
        return getattr(module, _BUILT_IN.get(name, "PPO"))
    found = load_named(name, "algorithm", type)
    base = importlib.import_module("rl_megatron").BaseAlgorithm
    if not issubclass(found, base) or inspect.isabstract(found):
        raise InputError(f"{name} must be a subclass of BaseAlgorithm with an update method")
    return found


@functools.cache
def own_settings(algorithm: type) -> type[Section]:
    """A table of the keys that the class, and its parents, declare in `Settings`."""
    fields: dict[str, Any] = {}
    for parent in reversed(algorithm.__mro__):
        if (declared := vars(parent).get("Settings")) is None:
            continue
        hints = get_type_hints(declared, include_extras=True)
        for key in {*hints, *(key for key in vars(declared) if not key.startswith("_"))}:
            if key not in hints or not hasattr(declared, key):
                raise InputError(f"{parent.__name__}.Settings.{key} needs a type and a default")
        fields |= {key: (hint, getattr(declared, key)) for key, hint in hints.items()}
    return create_model("Settings", __base__=Section, **fields)
