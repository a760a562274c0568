"""Which settings name files or folders, and making those independent of the working folder."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.section import names_code

# These are folders, or else names on the hub.
_HUB_KEYS = (
    *("model", "reference_model", "teacher_model", "critic_model", "data.reward_model"),
    *("data.prompts.dataset", "data.eval_prompts.dataset"),
)
_FILE_KEYS = (
    "data.prompts",
    "data.eval_prompts",
    "lora.adapter",
    "sampling.weights_folder",
    "sampling.server_python",
)
# These may be `file.py` or `file.py:name`.
_CODE_KEYS = (
    *("algorithm.name", "algorithm.advantage", "algorithm.loss"),
    *("data.env", "data.agent", "data.reward", "data.tools", "family", "loggers"),
)
# As lists, these are a program and its arguments.
_COMMAND_KEYS = ("data.agent_command", "data.tools")
_PATH_KEYS = (*_HUB_KEYS, *_FILE_KEYS, *_CODE_KEYS, *_COMMAND_KEYS)

ConfigT = TypeVar("ConfigT", bound=TrainerConfig)
PathT = TypeVar("PathT", bound=bool | str | Path | None)


def anchored_path(path: PathT) -> PathT:
    """A path that no later `os.chdir` can move. Anything else is returned as it is."""
    if not isinstance(path, str | Path) or not str(path):
        return path
    expanded = os.path.expanduser(str(path))  # leaves an unknown ~user, for the checks to name
    return cast(PathT, type(path)(expanded if expanded[0] == "~" else Path(expanded).absolute()))


def anchored(config: ConfigT) -> ConfigT:
    """The settings with every path absolute, since the user's code may call `os.chdir`."""
    config = with_paths(config, anchored_path)
    if isinstance(config, RunConfig):  # unlike an input, it never counts from a file's folder
        return config.model_copy(update={"out": anchored_path(config.out)})
    return config


def with_paths(config: ConfigT, change: Callable[[Any], Any]) -> ConfigT:
    """The settings with `change` applied to each input's path, or its `file.py:name`."""
    return _anchored("", config, change)


def anchored_table(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A file's settings, with its relative paths counted from its `folder`."""
    return _anchored("", table, lambda x: str(folder / os.path.expanduser(x)))


def _anchored(key: str, value: Any, anchor: Callable[[Any], Any]) -> Any:
    """The value with `anchor` applied to whatever in it names an input's file or folder."""
    if isinstance(value, dict | BaseModel):
        prefix = f"{key}." if key else ""
        if not any(known.startswith(_shared_key(prefix)) for known in _PATH_KEYS):
            return value
        old = dict(value)
        new = {name: _anchored(prefix + name, each, anchor) for name, each in old.items()}
        if isinstance(value, dict):
            return new
        return value.model_copy(update={name: new[name] for name in new if new[name] != old[name]})
    key = _shared_key(key)
    if key not in _PATH_KEYS:
        return value
    if isinstance(value, list | tuple) and key in _COMMAND_KEYS:
        words = [(x, anchor(x)) if isinstance(x, str) else (x, "") for x in value]
        return type(value)(path if os.path.isfile(path) else word for word, path in words)
    if isinstance(value, list | tuple):
        return type(value)(_anchored(key, each, anchor) for each in value)
    if not isinstance(value, str | Path) or value == "":
        return value
    if key in _HUB_KEYS:
        with suppress(OSError):
            return anchor(value) if os.path.isdir(anchor(value)) else value
        return value
    is_path = key not in _CODE_KEYS or names_code(str(value)) or str(value).endswith(".py")
    return anchor(value) if is_path else value


def _shared_key(key: str) -> str:
    """The key of `[data]` that a source's key stands for."""
    return re.sub(r"^data\.sources\.([^.]+\.|$)", "data.", key)
