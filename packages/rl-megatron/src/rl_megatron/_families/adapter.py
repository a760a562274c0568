"""Which projections get a LoRA adapter, and how PEFT's files name and describe one."""

import dataclasses
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rl_megatron._config import Lora
from rl_megatron._errors import InputError, listed, shown, suggestion
from rl_megatron._families.hf_config import read_json
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tensors import AdapterSpec, TensorSpec

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Options of PEFT's that we do not compute, each with the values that switch it off.
_OFF: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others change the base model's weights, which an adapter's folder does not hold.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
    **dict.fromkeys(("alpha_pattern", "rank_pattern", "use_dora", "use_qalora", "lora_bias"), ()),
    **dict.fromkeys(("fan_in_fan_out", "layer_replication", "alora_invocation_tokens"), ()),
    **dict.fromkeys(("modules_to_save", "trainable_token_indices", "arrow_config"), ()),
}


def with_adapter(spec: ModelSpec, lora: Lora) -> ModelSpec:
    if lora.adapter is not None:
        return dataclasses.replace(
            spec, adapter=_stored_adapter(spec, lora, lora.adapter.expanduser())
        )
    if lora.rank is None:
        return spec
    adapter = AdapterSpec(lora.rank, lora.alpha or 2.0 * lora.rank, _targeted(spec, lora.targets))
    return dataclasses.replace(spec, adapter=adapter)


def modules_of(spec: ModelSpec) -> dict[str, list[TensorSpec]]:
    """Each projection as `transformers` holds it, with our tensors that make up its rows."""
    modules: dict[str, list[TensorSpec]] = {}
    for tensor in spec.tensors.values():
        if tensor.module is not None:
            modules.setdefault(tensor.module, []).append(tensor)
    return modules


def peft_prefixes(spec: ModelSpec, adapter: AdapterSpec) -> dict[str, str]:
    """What comes before `.lora_A.weight` in PEFT's file, for each adapted module."""
    prefixes: dict[str, str] = {}
    for module, parts in reversed(modules_of(spec).items()):
        if module in adapter.modules:
            prefixes[module] = _prefix(module, parts[0], prefixes)
    return prefixes


def _prefix(module: str, part: TensorSpec, later: dict[str, str]) -> str:
    """Experts are parameters of one module, which PEFT wraps once for each, in their order."""
    prefix = f"base_model.model.{module.rpartition('.')[0] if len(part.shape) == 3 else module}"
    return prefix + ".base_layer" * (prefix in later.values())


def peft_config(spec: ModelSpec, adapter: AdapterSpec, base_model: str) -> dict[str, Any]:
    modules = modules_of(spec)
    experts = {module for module in adapter.modules if len(modules[module][0].shape) == 3}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "use_rslora": adapter.is_rank_stabilized,
        "target_modules": _shortest(adapter.modules - experts, modules),
        **({"target_parameters": sorted(experts)} if experts else {}),
    }


def _last_name(module: str) -> str:
    return module.rpartition(".")[2]


def _shortest(chosen: frozenset[str], modules: Collection[str]) -> list[str]:
    """Their last names, which is all that servers understand, unless those would choose more."""
    short = set(map(_last_name, chosen))
    is_same = chosen == {module for module in modules if _last_name(module) in short}
    return sorted(short if is_same else chosen)


def _targeted(spec: ModelSpec, targets: Collection[str] | None) -> frozenset[str]:
    modules = modules_of(spec)
    known = list(dict.fromkeys(map(_last_name, modules)))
    for target in targets or ():
        if target not in known:
            raise InputError(
                f"lora.targets: the model has no projection {target!r}"
                f"{suggestion(target, known)}; it has {listed(known)}"
            )
    return frozenset(module for module in modules if _last_name(module) in (targets or known))


def _stored_adapter(spec: ModelSpec, lora: Lora, folder: Path) -> AdapterSpec:
    path, file = folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS
    if not path.is_file() or not file.is_file():
        raise InputError(
            f"lora.adapter {folder}: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS} (pickled "
            "weights are not read)"
        )
    raw = read_json(path)
    for option, allowed in _OFF.items():
        if raw.get(option) and raw[option] not in allowed:
            raise InputError(f"{path}: {option} = {json.dumps(raw[option])} is not supported")
    rank, alpha = raw.get("r", 8), raw.get("lora_alpha", 8)
    if type(rank) is not int or type(alpha) not in (int, float) or not (rank > 0 and alpha > 0):
        raise InputError(
            f"{path}: r must be a positive integer and lora_alpha a positive number, not "
            f"{shown(rank)} and {shown(alpha)}"
        )
    modules = _stored_modules(spec, file, rank)
    chosen = {"rank": lora.rank, "alpha": lora.alpha}
    chosen["targets"] = lora.targets and _targeted(spec, lora.targets)  # type: ignore[assignment]
    for (key, given), stored in zip(chosen.items(), (rank, alpha, modules), strict=True):
        if given is not None and given != stored:
            raise InputError(
                f"lora.{key} differs from that of lora.adapter, {folder}; leave it out"
            )
    return AdapterSpec(rank, alpha, modules, bool(raw.get("use_rslora")), file)


def _stored_modules(spec: ModelSpec, file: Path, rank: int) -> frozenset[str]:
    """The modules that the file adapts. Every tensor in it must belong to one."""
    try:
        with safe_open(file, framework="numpy") as tensors:
            left = {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file}: cannot be read as safetensors: {error}") from None
    found: dict[str, str] = {}
    for module, parts in reversed(modules_of(spec).items()):
        prefix = _prefix(module, parts[0], found)
        stacked = rank * (spec.experts if len(parts[0].shape) == 3 else 1)
        shapes = {
            f"{prefix}.lora_A.weight": [stacked, parts[0].shape[-1]],
            f"{prefix}.lora_B.weight": [sum(part.shape[-2] for part in parts), stacked],
        }
        if all(left.get(name) == shape for name, shape in shapes.items()):
            found[module] = prefix
            left = {name: shape for name, shape in left.items() if name not in shapes}
    for name, shape in left.items():
        raise InputError(
            f"{file}: the model has no place for {name} of shape {shape} at rank {rank}"
        )
    if not found:
        raise InputError(f"{file}: there is no tensor in it")
    return frozenset(found)
