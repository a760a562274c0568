"""Reading a model's config, and refusing whatever it asks for that we do not compute."""

import copy
import inspect
import json
from pathlib import Path
from typing import Any

from rl_megatron._errors import InputError, suggestion
from rl_megatron._families.family import Family, all_names, built_in_families
from rl_megatron._families.spec import ModelSpec, Options

_ROPE_TYPES = ("default", "linear", "llama3", "longrope", "yarn")
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
# Options that change the computation, each with the only values that we compute.
_FIXED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "attention_dropout": (0,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "quantization_config": (),
}
# These count only where the family's own config has them. `transformers` ignores them elsewhere.
_BIASES = {
    "attention_bias": ("query", "key", "value", "attention_output"),
    "mlp_bias": ("gate", "up", "down"),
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
        hf = AutoConfig.for_model(**copy.deepcopy(raw))
    except Exception as error:  # its validators raise several unrelated types
        raise InputError(f"{path}: {' '.join(str(error).split())}") from None
    names = all_names(family) | _biases(hf, all_names(family))
    _check_options(path, raw, hf, family)
    sizes = _sizes(path, hf, names)
    return ModelSpec(
        folder,
        raw,
        hf,
        names,
        loaded_names=names | dict(family.loaded_names),
        activation=_ACTIVATIONS[getattr(hf, names["activation"], "silu")],
        windows=_windows(path, raw, hf, sizes["layers"]),
        options=_family_options(family, hf),
        **sizes,
    )


def rope_tables(hf: Any) -> dict[str | None, dict[str, Any]]:
    """The rotary embedding's parameters for each of `layer_types`, or under `None` for all."""
    given = getattr(hf, "rope_parameters", None) or {"rope_type": None}
    kinds = getattr(hf, "layer_types", None) or ()
    return {kind: given[kind] for kind in kinds if given.get(kind)} or {None: given}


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


def _sizes(path: Path, hf: Any, names: dict[str, str]) -> dict[str, Any]:
    counts = (*_SIZES, *(ours for ours in ("experts", "top_k", "expert_width") if ours in names))
    sizes = {}
    for ours in (*counts, "norm_eps", "tied"):
        if not hasattr(hf, names[ours]):
            raise InputError(f"{path}: there is no {names[ours]}; the family must name its {ours}")
        sizes[ours] = value = getattr(hf, names[ours])
        if ours in counts and not (isinstance(value, int) and value > 0):
            raise InputError(f"{path}: {names[ours]} must be a positive integer, not {value}")
    if sizes.get("top_k", 0) > sizes.get("experts", 0):
        raise InputError(f"{path}: {names['top_k']} is above {names['experts']}")
    sizes["head_dim"] = getattr(hf, names["head_dim"], None) or sizes["width"] // sizes["heads"]
    for rope in rope_tables(hf).values():
        # Past this length every angle changes, so a token's would depend on the tokens after it.
        if rope["rope_type"] == "longrope":
            sizes["context_length"] = rope["original_max_position_embeddings"]
    return sizes


def _is_declared(hf: Any, option: str) -> bool:
    declared = inspect.signature(type(hf).__init__).parameters
    return option in declared or hasattr(type(hf), option)


def _biases(hf: Any, names: dict[str, str]) -> dict[str, str]:
    asked = (option for option in _BIASES if _is_declared(hf, option) and getattr(hf, option))
    parts = (part for option in asked for part in _BIASES[option])
    return {f"{part}_bias": names[part].removesuffix("weight") + "bias" for part in parts}


def _windows(path: Path, raw: dict[str, Any], hf: Any, layers: int) -> tuple[int | None, ...]:
    window = hf.sliding_window if _is_declared(hf, "sliding_window") else None
    kinds = ["full_attention" if window is None else "sliding_attention"] * layers
    if _is_declared(hf, "layer_types") and window is not None:
        kinds = hf.layer_types
    asked = raw.get("layer_types") or kinds
    if asked != kinds or set(kinds) - {"full_attention", "sliding_attention"}:
        raise InputError(
            f"{path}: layer_types with {', '.join(sorted(set(asked)))} is not supported"
        )
    if window is not None and window < 1:
        raise InputError(f"{path}: sliding_window must be positive, not {window}")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _family_options(family: Family, hf: Any) -> Options:
    given, known = family.options(hf) if family.options else {}, vars(Options())
    for name in sorted(given.keys() - known.keys()):
        raise InputError(f"a model has no option {name!r}{suggestion(name, known)}")
    return Options(**given)


def _check_options(path: Path, raw: dict[str, Any], hf: Any, family: Family) -> None:
    activation = all_names(family)["activation"]
    limits = {"auto_map": (), **family.only, **_FIXED_OPTIONS, activation: tuple(_ACTIVATIONS)}
    for option in (*_BIASES, "use_sliding_window"):
        if not _is_declared(hf, option):
            limits[option] = (False,)
    # An option that the file leaves out still applies, with the default that `transformers` has.
    defaults = {option: getattr(hf, option, None) for option in (*family.only, activation)}
    for rope in rope_tables(hf).values():
        options = defaults | raw | rope
        for option, allowed in limits.items():
            if options.get(option) is not None and options[option] not in allowed:
                value = json.dumps(options[option])
                raise InputError(f"{path}: {option} = {value} is not supported")
        if rope["rope_type"] not in _ROPE_TYPES:
            raise InputError(
                f"{path}: rope_type = {rope['rope_type']} is not supported; these are: "
                + ", ".join(_ROPE_TYPES)
            )
