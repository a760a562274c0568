"""A model's safetensors files, and whether they hold what its config says."""

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import cast

from safetensors import SafetensorError, safe_open

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.model import SCORE_BIAS, SCORE_WEIGHT, Model
from rl_megatron._families.hf_config import read_json
from rl_megatron._families.quantized import find_quantized
from rl_megatron._families.spec import ModelSpec

Shapes = dict[str, tuple[int, ...]]

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_CONSTANTS = "*rotary_emb.inv_freq"  # which older files store


def weight_files(folder: Path) -> list[str]:
    """Their names, whether or not they are there. As in `transformers`, one file comes first."""
    if (folder / _SINGLE).is_file() or not (folder / _INDEX).is_file():
        return [_SINGLE]
    places = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(places, dict) or set(map(type, places.values())) != {str}:
        raise InputError(f"{folder / _INDEX}: weight_map must give each tensor's file")
    return sorted(set(places.values()))


def with_weights(spec: ModelSpec) -> ModelSpec:
    """The spec with each tensor's place in its folder. Only the files' headers are read."""
    files, shapes = _read_headers(spec.folder)
    if spec.is_generic:
        return _with_generic_weights(dataclasses.replace(spec, files=files), shapes)
    quantized = find_quantized(spec.config, files, shapes)
    spec = dataclasses.replace(spec, files=files, quantized=quantized)
    # A folder may have been saved with the names that `transformers` uses in memory.
    as_loaded = dataclasses.replace(spec, is_stored_as_loaded=True)
    if as_loaded.stored_shapes().keys() <= shapes.keys():
        spec = as_loaded
    spec = _untied_if_unsaid(spec)
    undeclared = sorted(shapes.keys() - spec.stored_shapes().keys())
    carried = {x: shapes[x] for x in undeclared if _matches(x, spec.carried_patterns)}
    # A frozen tower is run in the run's dtype, and exported in its own.
    carried |= {x: shapes[x] for x in sorted(w.name for w in spec.frozen) if x in shapes}
    spec = dataclasses.replace(spec, carried=carried)
    _check_tensors(spec, shapes)
    return spec


def _with_generic_weights(spec: ModelSpec, shapes: Shapes) -> ModelSpec:
    """Whatever the files have beside the model's weights is carried to exports."""
    import torch

    from rl_megatron._families.generic import GenericModel

    model = cast(GenericModel, spec.model)
    empty = {x: torch.empty(shape, device="meta") for x, shape in spec.stored_shapes().items()}
    expected = {name: tuple(x.shape) for name, x in model.as_stored(empty, shapes).items()}
    _check_shapes(spec.folder, expected, shapes)
    # A tied output layer may be stored too. That copy would go stale.
    head = model.head.name
    copies = {head, *model.as_stored({head: empty[model.output.name]}, shapes)}
    carried = {name: shapes[name] for name in sorted(shapes.keys() - expected.keys() - copies)}
    return dataclasses.replace(spec, carried=carried)


def _untied_if_unsaid(spec: ModelSpec) -> ModelSpec:
    """Outer configs tie by default, and older ones with two tables do not say otherwise."""
    model, head = spec.model, spec.model.head
    output = (head.loaded_name if spec.is_stored_as_loaded else None) or head.name
    names = output, spec.tensors[model.input.table].stored[0]
    is_unsaid = spec.outer_hf and "tie_word_embeddings" not in spec.config
    has_both = set(names) <= spec.files.keys()
    if not (head.tied and is_unsaid and has_both) or _are_equal(spec, *names):
        return spec
    head.tied = False
    model = Model(model.input, model.layers, head, context_length=model.context_length)
    config = {**spec.config, "tie_word_embeddings": False}
    return dataclasses.replace(spec, model=model, config=config)


def _check_tensors(spec: ModelSpec, shapes: Shapes) -> None:
    folder = spec.folder
    files = spec.files
    expected = spec.stored_shapes()
    if spec.classifier:
        expected[SCORE_WEIGHT] = (1, spec.width)
    if spec.classifier == "token" and SCORE_BIAS in shapes:
        expected[SCORE_BIAS] = (1,)
    head, embedding = spec.model.head, spec.tensors[spec.model.input.table].stored[0]
    output = head.loaded_name if head.loaded_name and head.loaded_name in files else head.name
    _check_shapes(folder, expected, shapes)
    # A tensor that nothing reads means that the config describes another model.
    for tensor in sorted(shapes.keys() - expected.keys() - spec.carried.keys() - {output}):
        if not _matches(tensor, (_CONSTANTS, *spec.family.ignored_tensors)):
            raise InputError(f"{files[tensor]}: config.json has no place for the tensor {tensor}")
    if head.tied and output in files and not _are_equal(spec, output, embedding):
        raise InputError(
            f"{folder}: config.json sets tie_word_embeddings, but {output} differs from "
            f"{embedding}; set it to false"
        )


def _matches(tensor: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(tensor, pattern) for pattern in patterns)


def _are_equal(spec: ModelSpec, *names: str) -> bool:
    """Some tied models store the table twice. It is compared in pieces, to spare memory."""
    with safe_open(spec.files[names[0]], "pt") as one, safe_open(spec.files[names[1]], "pt") as two:
        first, second = one.get_slice(names[0]), two.get_slice(names[1])
        pieces = (slice(row, row + 4096) for row in range(0, spec.vocab_size, 4096))
        return all(first[rows].equal(second[rows]) for rows in pieces)


def _check_shapes(folder: Path, expected: Shapes, shapes: Shapes) -> None:
    for tensor, shape in expected.items():
        if shapes.get(tensor) != shape:
            found = f"has shape {list(shapes[tensor])}" if tensor in shapes else "is missing"
            raise InputError(f"{folder}: {tensor} {found}; config.json implies {list(shape)}")


def _read_headers(folder: Path) -> tuple[dict[str, Path], Shapes]:
    if not any((folder / name).is_file() for name in (_SINGLE, _INDEX)):
        raise InputError(
            f"{folder}: no model.safetensors or its index. Pickled weights (.bin, .pt) are not "
            "read; save the model again with save_pretrained"
        )
    files, shapes = {}, {}
    for path in (folder / name for name in weight_files(folder)):
        try:
            with safe_open(path, framework="numpy") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    files[name] = path
                    shapes[name] = tuple(tensors.get_slice(name).get_shape())
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path}: cannot be read as safetensors: {error}") from None
    return files, shapes
