"""What a run reads beside its settings and its checkpoint, and whether that has changed."""

import functools
import importlib.metadata
import importlib.util
import inspect
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.data import Data
from rl_megatron._config.sources import key_of, prompt_files, source_configs
from rl_megatron._dist.agree import from_all, on_first_rank, together
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_other_models, find_reward_model
from rl_megatron._families.spec import ModelSpec
from rl_megatron._files import checksum
from rl_megatron._files.code import imported_beside
from rl_megatron._learner.network import TrainedNetwork
from rl_megatron._model.exact import ARITHMETIC_VERSION
from rl_megatron._store.manifest import NOT_GIVEN, Dependencies, Fingerprint

_NO_EFFECT = ("_name_or_path", "dtype", "torch_dtype", "transformers_version")
_LIBRARIES = ("rl-megatron", "rl-envs", "megatron-core", "torch", "transformers", "tokenizers")
_REFERENCE = "the reference"
_BASE = "the adapter's base model"
_CONSTANTS = "the model's untrained constants"

# The arguments of `train` or `step` that stand in for a setting, by their keyword.
Functions = Mapping[str, Callable[..., Any] | None]


def record(policy: TrainedNetwork, functions: Functions) -> Dependencies:
    """Checksums of the run's inputs. All ranks call it, and share the reading."""
    inputs = on_first_rank(lambda: _inputs(policy.config, policy.spec))
    files = {path for _, paths in inputs.values() for path in paths}
    weights = {path for path in files if path.suffix == ".safetensors"}
    # Under Ray only the weights need be on every host.
    found = checksums(weights) | checksums(files - weights, readers=1)
    code = {f"the argument {key}": _described(value) for key, value in functions.items()}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            code[name] = importlib.metadata.version(name)
    sums = {role: (place, [found[x] for x in paths]) for role, (place, paths) in inputs.items()}
    if policy.constant_checksums:
        sums[_CONSTANTS] = policy.spec.folder, policy.constant_checksums
    if isinstance(policy.config, RunConfig):  # only a run uses the tokenizer and the template
        for name, content in policy.spec.side_files.items():
            if not name.upper().startswith(("README", "LICEN", "NOTICE")):
                sums[f"the model's {name}"] = policy.spec.folder / name, [zlib.crc32(content)]
    return Dependencies(
        code=code,
        model_settings=dict(_settings(policy.spec.config)),
        inputs={
            role: Fingerprint(path=str(place.absolute()), checksum=zlib.crc32(repr(each).encode()))
            for role, (place, each) in sums.items()
        },
    )


def compare(
    folder: Path, past: Dependencies | None, present: Dependencies, config: TrainerConfig
) -> list[str]:
    """What differs from the record in `folder`. Refuses a change that nobody can have meant."""
    if past is None:  # an older release kept no record
        own, reference = folder.resolve().parent.parent / "hf", present.inputs.get(_REFERENCE)
        if reference and config.reference_model is None and Path(reference.path).resolve() == own:
            raise _reference_moved(folder, "the model that the run began with")
        return []
    old, new = past.model_settings, present.model_settings
    changes = [
        f"the model's {key} was {old.get(key, 'unset')} and is {new.get(key, 'unset')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    changes += [
        f"{key} was {past.code[key]} and is {now}"
        for key, now in present.code.items()
        if past.code.get(key, now) != now
    ]
    for role, now in present.inputs.items():
        if (then := past.inputs.get(role, now)).checksum == now.checksum:
            continue
        # The checkpoint lacks these weights, so going on would silently train another model.
        if role == _BASE or (role == "the critic" and config.lora.is_on):
            raise InputError(
                f"{folder}: it holds only an adapter for the weights that {then.path} had, and "
                f"those in {now.path} differ. Resume with the run's first "
                + ("--model" if role == _BASE else "critic_model")
            )
        if role == _CONSTANTS:
            raise InputError(
                f"{folder}: it does not hold {role}, such as its routers' biases, and those in "
                f"{now.path} differ from those in {then.path}. Resume with the run's first --model"
            )
        if role == _REFERENCE and config.reference_model is None:
            raise _reference_moved(folder, then.path)
        changes.append(f"the content of {role} ({now.path})")
    return changes


def other_arithmetic(version: int) -> str | None:
    """What to tell of work that was done with this version of the arithmetic, if it is not ours."""
    if version == ARITHMETIC_VERSION:
        return None
    return (
        f"the arithmetic's version was {version} and is {ARITHMETIC_VERSION}, so the last bits "
        "differ from those that the other release computes"
    )


def checksums(paths: Iterable[Path], readers: int | None = None) -> dict[Path, int]:
    """All ranks call it, and share the reading, unless only the first few are `readers`."""
    readers = readers or dist.get_world_size()

    def of_share() -> dict[Path, int]:
        share = sorted(paths)[dist.get_rank() :: readers] if dist.get_rank() < readers else []
        try:
            return {path: checksum(path) for path in share}
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None

    return dict(sorted(item for share in from_all(together(of_share)) for item in share.items()))


def _reference_moved(folder: Path, first: str) -> InputError:
    return InputError(
        f"{folder}: the KL term's reference would move, as these are not the weights that the run "
        f"has had for it ({first}). Resume with the run's first --model, or name the reference "
        "that you want in reference_model"
    )


def _inputs(config: TrainerConfig, spec: ModelSpec) -> dict[str, tuple[Path, list[Path]]]:
    """Each input's place, and its files."""
    inputs = {}
    for role, other in find_other_models(config, spec).items():
        weights = _weights(other)
        if other.adapter and other.adapter.file:
            weights.append(other.adapter.file)
        inputs[f"the {role}"] = other.folder, weights
    if spec.adapter:
        inputs = {_BASE: (spec.folder, _weights(spec)), **inputs}
    elif spec.frozen:
        inputs["the model that has the frozen tower"] = spec.folder, _weights(spec)
    code = {f"algorithm.{key}": [_code(x)] for key, x in config.algorithm if type(x) is str}
    files = code | {"family": [_code(config.family)]}
    for name, source in source_configs(config).items() if isinstance(config, RunConfig) else ():
        files |= _source_files(name, source.data)
        if scorer := find_reward_model(source):
            inputs[key_of(name, "reward_model")] = scorer.folder, _weights(scorer)
    # A pipe cannot be read again. Not Path.is_file, which raises for a long argument of a command.
    found = {role: [x for x in paths if x and os.path.isfile(x)] for role, paths in files.items()}
    programs = [path for paths in found.values() for path in paths if path.suffix == ".py"]
    found |= {f"the module {path.name}": [path] for path in imported_beside(programs)}
    return inputs | {
        role: (Path(os.path.commonpath([path.absolute() for path in paths])), paths)
        for role, paths in found.items()
        if paths
    }


def _source_files(source: str, data: Data) -> dict[str, list[Path | None]]:
    """A data set on the hub has no files here. Its revision is among the settings."""
    files: dict[str, list[Path | None]] = {}
    for key in ("prompts", "eval_prompts"):
        with suppress(InputError):  # they are gone, and whatever reads them will say so
            files[key_of(source, key)] = [*prompt_files(getattr(data, key))]
    for key in ("env", "agent"):
        files[key_of(source, key)] = [_code(getattr(data, key))]
    for key in ("tools", "agent_command"):
        value = getattr(data, key)
        is_command = isinstance(value, tuple)
        files[key_of(source, key)] = [*map(Path, value)] if is_command else [_code(value)]
    for name in (data.reward,) if isinstance(data.reward, str) else data.reward:
        files[f"the reward {Path(name).name}" + (f" of {source}" if source else "")] = [_code(name)]
    return files


def _weights(spec: ModelSpec) -> list[Path]:
    return sorted(set(spec.files.values()))


def _code(name: str | None) -> Path | None:
    """The file behind `file.py`, `file.py:name` or `package.module:name`."""
    module = (name or "").rpartition(":")[0] or name or ""
    if module.endswith(".py"):
        return Path(module).expanduser()
    with suppress(ImportError, ValueError):
        if "." in module and (found := importlib.util.find_spec(module)) and found.origin:
            return Path(found.origin)
    return None


def _described(function: Any) -> str:
    """Its name, and a checksum of its source if Python has that."""
    if function is None:
        return NOT_GIVEN
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    with suppress(OSError, TypeError):
        return f"{named.__qualname__} (source {zlib.crc32(inspect.getsource(named).encode()):08x})"
    return named.__qualname__


def _settings(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        elif key not in _NO_EFFECT:
            yield prefix + key, json.dumps(value)
