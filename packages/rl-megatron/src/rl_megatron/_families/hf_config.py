"""Reading a model's config, and refusing whatever it asks for that we do not compute."""

import functools
import json
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from rl_megatron._errors import InputError, naming
from rl_megatron._families.blocks.block import declared
from rl_megatron._families.blocks.declarations import WeightSpec
from rl_megatron._families.blocks.model import Model
from rl_megatron._families.classifiers import classifier_in
from rl_megatron._families.config_keys import WatchedConfig, unaccounted_keys
from rl_megatron._families.family import Family, Nesting, built_in_families
from rl_megatron._families.llama_like import LlamaLike
from rl_megatron._families.quantized import quantization_in
from rl_megatron._families.spec import ModelSpec

# What `transformers` reads for every model, outside the model's own file, and the values we take.
_LIBRARY_OPTIONS: dict[str, tuple[Any, ...]] = {
    "auto_map": (),
    "is_causal": (True,),
}


def read_config(folder: Path, flag: str, own_family: Family | None) -> ModelSpec:
    """The model as its config describes it, before any of its tensors' files are known."""
    path = folder / "config.json"
    if not path.is_file():
        hint = f"; a run's model is in {folder / 'hf'}" if (folder / "hf").is_dir() else ""
        raise InputError(
            f"{flag} {folder}: no config.json there, so it is not a model's folder{hint}"
        )
    raw = read_json(path)
    known = built_in_families() | ({own_family.model_type: own_family} if own_family else {})
    family = _choose_family(path, raw, known)
    from transformers import AutoConfig

    try:
        # `from_pretrained` would do this too, but might ask to run the folder's own code.
        hf = AutoConfig.for_model(**json.loads(json.dumps(raw), object_hook=_special_float))
    except Exception as error:  # its validators raise several unrelated types
        raise InputError(f"{path}: {' '.join(str(error).split())}") from None
    with naming(path):
        quantization_in(raw)
        if family is None:
            return _generic(folder, raw, hf)
        spec = _nested(folder, raw, hf, family, known) if family.nesting else None
        spec = spec or _alone(folder, raw, hf, family)
        return replace(spec, classifier=classifier_in((raw.get("architectures") or [""])[0]))


def _alone(folder: Path, raw: dict[str, Any], hf: Any, family: Family) -> ModelSpec:
    model = _build(family, raw, hf)
    _rename(model, {}, family.loaded_prefixes)
    return ModelSpec(folder, raw, hf, family, model, carried_patterns=_carried(family, hf))


def _generic(folder: Path, raw: dict[str, Any], hf: Any) -> ModelSpec:
    from rl_megatron._families.generic import GenericModel, generic_architecture

    architecture: Any = generic_architecture(raw)
    # `transformers` has this model itself, so any code in the folder is left alone.
    family = Family(hf.model_type, architecture.__name__, only={"auto_map": (raw.get("auto_map"),)})
    _check_options(family, raw, hf)
    if quantization_in(raw):
        raise InputError("quantization_config needs a family, and this model has none")
    model = GenericModel(architecture, hf)
    return ModelSpec(folder, raw, hf.get_text_config(), family, model, outer_hf=hf, is_generic=True)


def _nested(
    folder: Path, raw: dict[str, Any], hf: Any, family: Family, known: Mapping[str, Family]
) -> ModelSpec:
    nesting = cast(Nesting, family.nesting)
    stored = nesting.stored
    loaded = nesting.loaded
    extend = nesting.extend
    _check_options(family, raw, hf)
    text = hf.get_text_config()
    if (inner := known.get(text.model_type)) is None or inner.nesting:
        raise InputError(f"its language model, of model_type {text.model_type}, is not supported")
    # The outer model has the output layer, and `transformers` ties that by the outer config.
    text.tie_word_embeddings = bool(getattr(hf, "tie_word_embeddings", False))
    alone = _alone(folder, raw.get("text_config") or {}, text, inner)
    _rename(alone.model, stored, stored if loaded is None else loaded)
    model = _called(extend, hf, alone.model) if extend else alone.model
    ignored = [_renamed(x, stored) for x in inner.ignored_tensors]
    family = replace(family, ignored_tensors=(*family.ignored_tensors, *ignored))
    carried = *_carried(family, hf), *(_renamed(x, stored) for x in alone.carried_patterns)
    return ModelSpec(folder, raw, text, family, model, outer_hf=hf, carried_patterns=carried)


def _carried(family: Family, hf: Any) -> tuple[str, ...]:
    patterns = family.carried_tensors
    return tuple(_called(patterns, hf) if callable(patterns) else patterns)


def _rename(model: Model, stored: Mapping[str, str], loaded: Mapping[str, str]) -> None:
    """Change the prefixes of the weights' names, in the files and in `transformers`' model."""
    parts: list[Any] = [*declared(model, WeightSpec), model.head]
    for part in parts if stored or loaded else ():
        # In place, though a declaration is frozen: the blocks hold it, and know it by identity.
        vars(part).update(
            name=_renamed(part.name, stored),
            loaded_name=_renamed(part.loaded_name or part.name, loaded),
        )


def _renamed(name: str, prefixes: Mapping[str, str]) -> str:
    old = next((prefix for prefix in prefixes if name.startswith(prefix)), None)
    return name if old is None else prefixes[old] + name.removeprefix(old)


def end_tokens(spec: ModelSpec, tokenizer_end: int | None = None) -> frozenset[int]:
    """Chat models often end a turn on a token that only one of their files names."""
    named = [getattr(hf, "eos_token_id", None) for hf in (spec.hf, spec.whole_hf)]
    named.append(tokenizer_end)
    if (content := spec.side_files.get(name := "generation_config.json")) is not None:
        named.append(read_json(spec.folder / name, content).get("eos_token_id"))
    lists = [ids if isinstance(ids, list) else [ids] for ids in named if ids is not None]
    return frozenset(token for ids in lists for token in ids)


def read_json(path: Path, content: bytes | None = None) -> dict[str, Any]:
    """The object in a file, whose content may have been read already."""
    try:
        found = json.loads(path.read_bytes() if content is None else content)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{path}: expected a JSON object")
    return found


def _special_float(table: dict[str, Any]) -> Any:
    """`transformers` writes an infinity as `{"__float__": "Infinity"}`, since JSON has none."""
    return float(table["__float__"]) if table.keys() == {"__float__"} else table


def _choose_family(path: Path, raw: dict[str, Any], known: Mapping[str, Family]) -> Family | None:
    """`None` stands for a model that only `transformers` knows."""
    model_type = str(raw.get("model_type"))
    family = known.get(model_type)
    named = raw.get("architectures") or [family.architecture if family else model_type]
    if family and (named == [family.architecture] or classifier_in(named[0])):
        return family
    from rl_megatron._families.generic import generic_architecture

    if generic_architecture(raw) is None:
        raise InputError(
            f"{path}: {named[0]} (model_type {model_type}) is not supported. It has no family, and "
            "is none of the installed transformers' causal language models. A newer transformers "
            "may have it; code in a model's folder is never run"
        )
    return None


def _check_options(family: Family, raw: dict[str, Any], hf: Any) -> None:
    rope = getattr(hf, "rope_parameters", None) or {}
    for key, allowed in {**_LIBRARY_OPTIONS, **family.only}.items():
        # An option that the file leaves out still applies, with `transformers`' default.
        value = rope.get(key, raw.get(key, getattr(hf, key, None)))
        if value is not None and value not in allowed:
            raise InputError(f"{key} = {json.dumps(value)} is not supported")


def _build(family: Family, raw: dict[str, Any], hf: Any) -> Model:
    _check_options(family, raw, hf)
    accounted = {*family.only, *family.ignored_keys}
    config = WatchedConfig(hf, accounted)
    if family.build is None:
        options = _called(family.options, config) if family.options else {}
        makers = (
            functools.partial(_called, maker or (lambda *_: None))
            for maker in (family.mixer, family.feed_forward)
        )
        model = LlamaLike(config, family.names, family.loaded_names, options).build(*makers)
    elif not isinstance(model := _called(family.build, config), Model):
        raise InputError(f"the family's build must return a Model, not {type(model).__name__}")
    if left := unaccounted_keys(hf, family.architecture, accounted):
        values = ", ".join(f"{key} = {json.dumps(x, default=str)}" for key, x in left.items())
        raise InputError(
            f"{family.architecture} reads {values}, and the family {family.model_type!r} does not. "
            "A family must compute with such a key, or list it in `only` or `ignored_keys`"
        )
    return model


def _called(function: Any, *arguments: Any) -> Any:
    """A family's own function. Its mistakes are shown with their line, and without our frames."""
    try:
        return function(*arguments)
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own_file = frames[:2][-1].filename  # the first frame is this function's
        line = [frame.lineno for frame in frames if frame.filename == own_file][-1]
        raise InputError(f"{own_file}, line {line}: {type(error).__name__}: {error}") from None
