"""Weights to and from Hugging Face's names and folders."""

import contextlib
import json
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rl_megatron._dist.agree import from_all, on_first_rank
from rl_megatron._dist.ranks import Ranks
from rl_megatron._families.spec import ModelSpec
from rl_megatron._files import replace_folder, start_folder, writing
from rl_megatron._model.weights import VALUE_HEAD, Weight

_SHARD_BYTES = 4 << 30
_COPIED_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def load_weights(weights: Sequence[Weight], spec: ModelSpec) -> None:
    """Read this rank's boxes, and no more, from the memory-mapped files."""
    with contextlib.ExitStack() as stack:
        files = {
            path: stack.enter_context(safe_open(path, framework="pt"))
            for path in set(spec.files.values())
        }
        for weight in weights:
            weight.param.detach().zero_()  # vocabulary padding and a critic's head stay so
            for piece in weight.pieces:
                if not piece.name.startswith(VALUE_HEAD) and all(piece.shape):
                    stored = files[spec.files[piece.name]].get_slice(piece.name)
                    piece.write(weight.param, stored[piece.box])


def whole_tensors(
    weights: Sequence[Weight], ranks: Ranks, dtype: torch.dtype, local: Callable[[Weight], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Each whole tensor in turn, on every rank, assembled from `local(weight)` of its holders."""
    held = {
        piece.name: (weight, piece)
        for weight in weights
        if weight.is_counted_here(ranks)
        for piece in weight.pieces
    }
    listed = from_all({name: piece.whole_shape for name, (_, piece) in held.items()})
    for name, shape in sorted({item for shapes in listed for item in shapes.items()}):
        whole = torch.zeros(shape, dtype=dtype, device=ranks.device)
        if name in held:
            weight, piece = held[name]
            whole[piece.box] = piece.read(local(weight))
        for group in (ranks.tp, ranks.pp):
            if group.size() > 1:  # adding bytes to zeros keeps every bit
                dist.all_reduce(whole.view(torch.uint8), group=group)
        yield name, whole


def whole_weights(weights: Sequence[Weight], ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
    return whole_tensors(weights, ranks, weights[0].param.dtype, lambda weight: weight.param)


def save_model(weights: Sequence[Weight], spec: ModelSpec, ranks: Ranks, folder: Path) -> None:
    """Write a folder that `transformers` loads. Rank 0 holds one file's tensors at a time."""
    dtype = weights[0].param.dtype
    staging = on_first_rank(lambda: start_folder(folder, "model"))
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in spec.shapes().items()}
    files = _assign_files(sizes)
    last_of_file = {file: name for name, file in files.items()}
    pending: dict[str, Tensor] = {}

    def begin() -> None:
        with writing(folder):
            config = {**spec.config, "dtype": str(dtype).removeprefix("torch.")}
            config.pop("torch_dtype", None)
            (staging / "config.json").write_text(json.dumps(config, indent=2))
            if len(last_of_file) > 1:
                index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
                (staging / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
            for name in _COPIED_FILES:
                if (spec.folder / name).is_file():
                    shutil.copyfile(spec.folder / name, staging / name)

    def write_pending() -> None:
        with writing(folder):
            save_file(pending, staging / files[next(iter(pending))], {"format": "pt"})
        pending.clear()

    on_first_rank(begin)
    for name, tensor in whole_weights(weights, ranks):
        if dist.get_rank() == 0:
            pending[name] = tensor.cpu()
        if last_of_file[files[name]] == name:
            on_first_rank(write_pending)
    on_first_rank(lambda: replace_folder(staging, folder, "model"))


def _assign_files(sizes: dict[str, int]) -> dict[str, str]:
    numbers, number, used = {}, 1, 0
    for name in sorted(sizes):
        if used and used + sizes[name] > _SHARD_BYTES:
            number, used = number + 1, 0
        numbers[name], used = number, used + sizes[name]
    if number == 1:
        return dict.fromkeys(numbers, "model.safetensors")
    return {name: f"model-{at:05d}-of-{number:05d}.safetensors" for name, at in numbers.items()}
