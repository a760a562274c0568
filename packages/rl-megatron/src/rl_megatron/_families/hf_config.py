"""Reading a model's config, and refusing whatever it asks for that we do not compute."""

import json
from pathlib import Path
from typing import Any

from rl_megatron._errors import InputError
from rl_megatron._families.family import Family, all_names, built_in_families
from rl_megatron._families.spec import ModelSpec

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# Options that change the computation, each with the only values that we compute.
_FIXED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "quantization_config": (),
    "auto_map": (),
}
_SIZES = ("width", "mlp_width", "layers", "heads", "kv_heads", "vocab_size", "context_length")


def read_config(folder: Path, flag: str, own_family: Family | None) -> ModelSpec:
    """The model as its config describes it, before any of its tensors' files are known."""
    path = folder / "config.json"
    if not path.is_file():
        raise InputError(f"{flag} {folder}: no config.json there, so it is not a model's folder")
    raw = read_json(path)
    family = _choose_family(path, raw, own_family)
    from transformers import AutoConfig

    try:
        hf = AutoConfig.for_model(**raw)
    except Exception as error:  # its validators raise several unrelated types
        raise InputError(f"{path}: {' '.join(str(error).split())}") from None
    _check_options(path, raw, hf, family)
    names, sizes = all_names(family), {}
    for ours in (*_SIZES, "norm_eps", "tied"):
        if not hasattr(hf, names[ours]):
            raise InputError(f"{path}: there is no {names[ours]}; the family must name its {ours}")
        sizes[ours] = getattr(hf, names[ours])
    sizes["head_dim"] = getattr(hf, names["head_dim"], None) or sizes["width"] // sizes["heads"]
    return ModelSpec(folder, raw, hf, names, {}, **sizes)


def end_tokens(spec: ModelSpec, tokenizer_end: int | None = None) -> frozenset[int]:
    """Chat models often end a turn on a token that only one of their files names."""
    named = [spec.hf.eos_token_id, tokenizer_end]
    if (path := spec.folder / "generation_config.json").is_file():
        named.append(read_json(path).get("eos_token_id"))
    lists = [ids if isinstance(ids, list) else [ids] for ids in named if ids is not None]
    return frozenset(token for ids in lists for token in ids)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object")
    return content


def _choose_family(path: Path, raw: dict[str, Any], own: Family | None) -> Family:
    known = built_in_families() | ({own.model_type: own} if own else {})
    model_type = str(raw.get("model_type"))
    family = known.get(model_type)
    named = raw.get("architectures") or [family.architecture if family else model_type]
    if family is None or named != [family.architecture]:
        raise InputError(
            f"{path}: {named[0]} (model_type {model_type}) is not supported; these are: "
            + ", ".join(each.architecture for each in known.values())
        )
    return family


def _check_options(path: Path, raw: dict[str, Any], hf: Any, family: Family) -> None:
    # An option that the file leaves out still applies, with the default that `transformers` has.
    options = {option: getattr(hf, option, None) for option in family.only}
    options |= raw | (getattr(hf, "rope_parameters", None) or {"rope_type": None})
    for option, allowed in {**family.only, **_FIXED_OPTIONS}.items():
        if options.get(option) is not None and options[option] not in allowed:
            raise InputError(f"{path}: {option} = {json.dumps(options[option])} is not supported")
    if options["rope_type"] not in _ROPE_TYPES:
        raise InputError(
            f"{path}: rope_type = {options['rope_type']} is not supported; these are: "
            + ", ".join(_ROPE_TYPES)
        )
    if set(raw.get("layer_types") or ()) - {"full_attention"}:
        raise InputError(f"{path}: layer_types other than full_attention are not supported")
