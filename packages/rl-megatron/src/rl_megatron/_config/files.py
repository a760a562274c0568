"""Settings from TOML and flags, and back to TOML."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from rl_envs.support import UserFile
from rl_megatron._config import PRESETS, Algorithm, RunConfig, TrainerConfig
from rl_megatron._config.mistakes import describe
from rl_megatron._config.paths import ConfigT, anchored, anchored_table
from rl_megatron._config.run import uses_reward
from rl_megatron._config.section import without_passwords
from rl_megatron._errors import InputError

CONFIG_VERSION = 1
_MAX_BYTES = 1 << 20
# What the stored `data.reward` begins with, if the run's reward was an argument of `train`.
PYTHON_REWARD = "<the Python function "


def load_config(path: str | Path, overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """Read a run's TOML file. `overrides` has dotted keys, such as `{"layout.tp": 2}`."""
    return resolve(RunConfig, Path(path), overrides or {})


def resolve(
    kind: type[ConfigT],
    path: Path | None,
    overrides: Mapping[str, Any],
    flags: Mapping[str, str] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> ConfigT:
    """Lay `overrides` over the file, and that over `defaults`. All have dotted keys.

    An error names the key's flag if `flags` has one.
    """
    table = _read_table(path) if path else {}
    flags = flags or {}
    if kind is TrainerConfig:  # a run's file serves `step` too
        for key in RunConfig.model_fields.keys() - kind.model_fields.keys():
            table.pop(key, None)
    if "algorithm.name" in overrides:
        _forget_preset(table.get("algorithm"))
    # A mix has its prompts in its sources.
    keys = [*dict(_flattened(table)), *overrides]
    present = keys + [key.replace("data.sources", "data.prompts") for key in keys]
    given = {
        key: value
        for key, value in (defaults or {}).items()
        if not any(f"{name}.".startswith(f"{key}.") for name in present)
    }
    for key, value in (given | dict(overrides)).items():
        *sections, leaf = key.split(".")
        target = table
        for section in sections:
            target = target.setdefault(section, {})
            if not isinstance(target, dict):
                raise InputError(f"{flags.get(key, key)}: {section} is not a table")
        target[leaf] = value
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        mistake = error
    try:
        # A message shows the value at fault, so it is made from a copy without passwords.
        kind.model_validate(without_passwords(table))
    except ValidationError as error:
        mistake = error
    raise InputError(describe(mistake, kind, path, overrides, flags))


def with_python_reward(config: ConfigT, reward: object) -> ConfigT:
    """The settings to store for `train(reward=...)`, so that no other reward passes for it."""
    if reward is None or not isinstance(config, RunConfig):
        return config
    name = getattr(reward, "__name__", type(reward).__name__)
    data = config.data.model_copy(update={"reward": f"{PYTHON_REWARD}{name}>"})
    return config.model_copy(update={"data": data})


def dump_config(config: TrainerConfig) -> str:
    """The settings with every default filled in, as a file that works from any folder."""
    table = anchored(config).model_dump(mode="json", exclude_none=True)
    if isinstance(config, RunConfig):
        # A stored default would be read back as a choice, also for a source with an environment.
        is_chosen = "reward" in config.data.model_fields_set
        if not (is_chosen if config.data.sources else uses_reward(config)):
            del table["data"]["reward"]
    return tomli_w.dumps({"version": CONFIG_VERSION, **table})


def dotted_settings(config: TrainerConfig) -> dict[str, Any]:
    return dict(_flattened(tomllib.loads(dump_config(config))))


def stored_settings(path: Path) -> dict[str, Any]:
    """An earlier run's settings under dotted keys, or none if its file cannot be read."""
    try:
        return dict(_flattened(tomllib.loads(dump_stored(path))))
    except (OSError, ValueError, RecursionError):
        return {}


def dump_stored(path: Path) -> str:
    """A run's file of settings, without any password that an earlier release stored in it."""
    table = tomllib.loads(path.read_text(encoding="utf-8"))
    if "sampling" in table:
        sampling = table["sampling"]
        if isinstance(sampling, dict) and "urls" in sampling:
            sampling["urls"] = without_passwords(sampling["urls"])
    return tomli_w.dumps(table)


def changed_settings(earlier: Path, config: TrainerConfig) -> list[str] | None:
    """How `config` differs from an earlier run's file; `None` if that cannot be read."""
    if not (old := stored_settings(earlier)):
        return None
    new = dotted_settings(config)
    # A key that the earlier release lacked has not changed while it is at its default.
    chosen = dict(_flattened(config.model_dump(exclude_defaults=True)))
    return [
        f"{key} was {old.get(key, 'unset')} and is {new.get(key, 'unset')}"
        for key in old | new
        if old.get(key) != new.get(key)
        and (key in old or key in chosen or key.startswith("data.sources."))
        and key.partition(".")[0] in type(config).model_fields.keys() - {"out", "steps"}
    ]


def parse_value(text: str) -> Any:
    """A flag's value as TOML would read it, or the text itself."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _forget_preset(section: Any) -> None:
    """A resolved file spells out its preset, which would outrank the one that a flag names."""
    keys = {key for preset in PRESETS.values() for key in preset}
    if isinstance(section, dict) and keys <= section.keys() and section.get("name") in [*PRESETS]:
        preset = Algorithm(name=section["name"])
        for key in keys:
            if section[key] == getattr(preset, key):
                del section[key]


def _read_table(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise InputError(f"{path}: over 1 MiB, which is too large for a configuration")
        table = tomllib.loads("\n".join(UserFile(str(path), "text", raw).lines()))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except RecursionError:
        raise InputError(f"{path}: a value is nested too deeply") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    version = table.pop("version", CONFIG_VERSION)
    if version != CONFIG_VERSION:
        raise InputError(f"{path}: version {version!r}; this release reads {CONFIG_VERSION}")
    return anchored_table(table, path.absolute().parent)
