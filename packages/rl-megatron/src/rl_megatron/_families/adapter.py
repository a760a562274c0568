"""Which projections get a LoRA adapter, and how PEFT's files name and describe one."""

import dataclasses
import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rl_megatron._config import Lora
from rl_megatron._errors import InputError, listed, shown, suggestion
from rl_megatron._families.generic_limits import needs_family
from rl_megatron._families.hf_config import read_json
from rl_megatron._families.quantized import FORMATS_BY_BITS
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tensors import AdapterSpec, ModuleAdapter, TensorSpec

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_HEAD = "base_model.model.score.weight"  # a classifier's head, which its adapter holds whole
# Options of PEFT's that we do not compute, each with the values that switch it off.
_OFF: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others change the base model's weights, which an adapter's folder does not hold.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
    **dict.fromkeys(("use_dora", "use_qalora", "lora_bias"), ()),
    **dict.fromkeys(("layer_replication", "alora_invocation_tokens"), ()),
    **dict.fromkeys(("modules_to_save", "trainable_token_indices", "arrow_config"), ()),
}


def with_adapter(spec: ModelSpec, lora: Lora) -> ModelSpec:
    if lora.quantize:
        if spec.is_generic:
            raise needs_family(spec, "lora.quantize")
        spec = dataclasses.replace(spec, quantize_to=FORMATS_BY_BITS[lora.quantize])
    if lora.adapter is not None:
        return dataclasses.replace(
            spec, adapter=_stored_adapter(spec, lora, lora.adapter.expanduser())
        )
    if lora.rank is None:
        return spec
    alpha = lora.alpha or 2.0 * lora.rank
    each = ModuleAdapter(lora.rank, alpha / lora.rank)
    modules: dict[str | None, ModuleAdapter] = dict.fromkeys(_targeted(spec, lora.targets), each)
    return dataclasses.replace(spec, adapter=AdapterSpec(lora.rank, alpha, modules))


def with_new_adapter(spec: ModelSpec, like: AdapterSpec, lora: Lora) -> ModelSpec:
    """For a second trained model. It takes the policy's rank, which may have come from a file."""
    own = Lora(rank=like.rank, alpha=like.alpha, targets=lora.targets, quantize=lora.quantize)
    return with_adapter(spec, own)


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
            prefixes[module] = _prefix(parts[0], prefixes)
    return prefixes


def _prefix(part: TensorSpec, later: dict[str, str]) -> str:
    """The experts' matrices have one owner, which PEFT wraps once for each, in their order."""
    prefix = f"base_model.model.{part.loaded_name.rpartition('.')[0]}"
    return prefix + ".base_layer" * (prefix in later.values())


def peft_config(spec: ModelSpec, adapter: AdapterSpec, base_model: str) -> dict[str, Any]:
    modules = modules_of(spec)
    adapted = {module: parts[0] for module, parts in modules.items() if module in adapter.modules}
    bare = sorted(part.loaded_name for part in adapted.values() if part.weight.is_bare)
    linear = frozenset(module for module, part in adapted.items() if not part.weight.is_bare)
    # A vision tower has projections with the same last names, so all outside these layers go.
    layers = "|".join(sorted({re.escape(re.split(r"\d+\.", module)[0]) for module in adapted}))
    is_transposed = any(adapted[module].weight.is_transposed for module in linear)
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if spec.classifier else "CAUSAL_LM",
        **({"modules_to_save": ["score"]} if spec.classifier else {}),
        "base_model_name_or_path": base_model,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "use_rslora": adapter.is_rank_stabilized,
        **({"fan_in_fan_out": True} if is_transposed else {}),
        "target_modules": _shortest(linear, modules),
        **({"target_parameters": bare} if bare else {}),
        **({"exclude_modules": f"(?!{layers}).*"} if spec.outer_hf else {}),
        **adapter.patterns,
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
    if not known:
        raise InputError("lora: the model has no plain linear layer to adapt")
    for target in targets or ():
        if target not in known:
            raise InputError(
                f"lora.targets: the model has no projection {target!r}"
                f"{suggestion(target, known)}; it has {listed(known)}"
            )
    if targets:
        return frozenset(module for module in modules if _last_name(module) in targets)
    return frozenset(name for name, parts in modules.items() if parts[0].weight.lora == "default")


def _stored_adapter(spec: ModelSpec, lora: Lora, folder: Path) -> AdapterSpec:
    path, file = folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS
    if not path.is_file() or not file.is_file():
        raise InputError(
            f"lora.adapter {folder}: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS} (pickled "
            "weights are not read)"
        )
    raw = read_json(path)
    if spec.classifier and set(raw.get("modules_to_save") or ()) <= {"score", "classifier"}:
        raw.pop("modules_to_save", None)
    for option, allowed in _OFF.items():
        if raw.get(option) and raw[option] not in allowed:
            raise InputError(f"{path}: {option} = {json.dumps(raw[option])} is not supported")
    rank, alpha = raw.get("r", 8), raw.get("lora_alpha", 8)
    patterns = {key: raw[key] for key in ("rank_pattern", "alpha_pattern") if raw.get(key)}
    is_stabilized = bool(raw.get("use_rslora"))

    def of_module(part: TensorSpec) -> ModuleAdapter:
        name = part.loaded_name if part.weight.is_bare else str(part.module)
        try:
            own_rank = _matched(patterns.get("rank_pattern", {}), name, rank)
            own_alpha = _matched(patterns.get("alpha_pattern", {}), name, alpha)
        except (re.error, AttributeError):
            raise InputError(
                f"{path}: rank_pattern and alpha_pattern must map regular expressions to numbers"
            ) from None
        are_numbers = type(own_rank) is int and type(own_alpha) in (int, float)
        if not (are_numbers and own_rank > 0 and own_alpha > 0):
            raise InputError(
                f"{path}: r must be a positive integer and lora_alpha a positive number, not "
                f"{shown(own_rank)} and {shown(own_alpha)}"
            )
        divisor = math.sqrt(own_rank) if is_stabilized else own_rank
        return ModuleAdapter(own_rank, own_alpha / divisor)

    possible = {module: of_module(parts[0]) for module, parts in modules_of(spec).items()}
    ranks = f"rank {rank}" + ", or that of its rank_pattern" * ("rank_pattern" in patterns)
    modules = _stored_modules(spec, file, possible, ranks)
    for key, given, stored in (
        ("rank", lora.rank, rank),
        ("alpha", lora.alpha, alpha),
        ("targets", lora.targets and _targeted(spec, lora.targets), frozenset(modules)),
    ):
        if given is not None and given != stored:
            raise InputError(
                f"lora.{key} differs from that of lora.adapter, {folder}; leave it out"
            )
    return AdapterSpec(
        rank, alpha, {x: possible[x] for x in modules}, is_stabilized, patterns, file
    )


def _matched(patterns: Mapping[str, Any], name: str, default: Any) -> Any:
    """As in PEFT, the first pattern counts that matches the end of the name, from a dot on."""
    values = (x for pattern, x in patterns.items() if re.match(rf"(.*\.)?({pattern})$", name))
    return next(values, default)


def _stored_modules(
    spec: ModelSpec, file: Path, possible: Mapping[str, ModuleAdapter], ranks: str
) -> list[str]:
    """The modules that the file adapts. Every tensor in it must belong to one."""
    try:
        with safe_open(file, framework="numpy") as tensors:
            left = {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file}: cannot be read as safetensors: {error}") from None
    if spec.classifier and left.get(ADAPTER_HEAD) == [1, spec.width]:
        del left[ADAPTER_HEAD]
    # From the last, since PEFT's name for a bare matrix depends on which later ones it adapts.
    found: dict[str, str] = {}
    for module, parts in reversed(modules_of(spec).items()):
        prefix = _prefix(parts[0], found)
        experts = spec.experts if parts[0].weight.sharding == "expert" else 1
        stacked = possible[module].rank * experts
        shapes = {
            f"{prefix}.lora_A.weight": [stacked, parts[0].shape[-1]],
            f"{prefix}.lora_B.weight": [sum(part.shape[-2] for part in parts), stacked],
        }
        if all(left.get(name) == shape for name, shape in shapes.items()):
            found[module] = prefix
            left = {name: shape for name, shape in left.items() if name not in shapes}
    for name, shape in left.items():
        raise InputError(f"{file}: the model has no place for {name} of shape {shape} at {ranks}")
    if not found:
        raise InputError(f"{file}: there is no tensor in it")
    return list(found)
