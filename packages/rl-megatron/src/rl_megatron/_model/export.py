"""The files of a model's folder and of an adapter's, over copies on the host.

All ranks call these together, and each gets its share of the files to write.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from rl_megatron._dist.agree import from_all, together
from rl_megatron._dist.folders import Files
from rl_megatron._dist.ranks import Ranks
from rl_megatron._families import adapter as peft
from rl_megatron._families.blocks.model import SCORE_WEIGHT, STORED_HEAD
from rl_megatron._families.classifiers import classifier_config
from rl_megatron._families.spec import SHARD_BYTES, ModelSpec
from rl_megatron._model.carried import CarriedTensors
from rl_megatron._model.gather import added_tensors, export_dtype, stored_tensors
from rl_megatron._model.weights import Weight


def model_files(
    weights: Sequence[Weight],
    carried: CarriedTensors,
    spec: ModelSpec,
    ranks: Ranks,
    *,
    critic: bool = False,
) -> Files:
    """A folder that `transformers` loads. A critic's is that of a token classifier."""
    rank, size = dist.get_rank(), dist.get_world_size()
    numbers = dict(carried.file_numbers)  # of each tensor's file
    shards: list[dict[str, Tensor]] = [{} for _ in range(max(numbers.values(), default=0) + 1)]
    sizes: dict[str, int] = {}
    if numbers:
        own = together(lambda: carried.own)
        for name, tensor in own.items():
            shards[numbers[name]][name] = tensor
        for each in from_all({name: tensor.nbytes for name, tensor in own.items()}):
            sizes.update(each)
    used = sum(nbytes for name, nbytes in sizes.items() if numbers[name] == len(shards) - 1)
    total = sum(sizes.values())
    for name, tensor in stored_tensors(weights, spec, ranks):
        if name in carried.file_numbers:
            continue
        name = STORED_HEAD.get(name, name)
        tensor = tensor.view(1, -1) if name == SCORE_WEIGHT else tensor
        if used and used + tensor.nbytes > SHARD_BYTES:
            shards.append({})
            used = 0
        numbers[name] = len(shards) - 1
        used += tensor.nbytes
        total += tensor.nbytes
        # Gathering is collective, so every rank sees each tensor, and keeps only its own files'.
        if numbers[name] % size == rank:
            shards[-1][name] = tensor.cpu()
    count = len(shards)
    names = [f"model-{at + 1:05d}-of-{count:05d}.safetensors" for at in range(count)]
    names = names if count > 1 else ["model.safetensors"]
    files = {name: _tensors(shard) for name, shard in zip(names, shards, strict=True) if shard}
    if rank:
        return files
    files |= {name: _bytes(content) for name, content in spec.side_files.items()}
    config = dict(spec.config)
    if critic:
        config = classifier_config(spec, "token") | {"classifier_dropout": 0.0}
        config.pop("token_classification_bias", None)
    files["config.json"] = _json(_with_dtype(config, export_dtype(weights, spec)))
    if count > 1:
        places = {name: names[number] for name, number in numbers.items()}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        files["model.safetensors.index.json"] = _json(index)
    return files


def adapter_files(
    weights: Sequence[Weight], spec: ModelSpec, ranks: Ranks, base_model: str
) -> Files:
    """A folder that `peft` loads."""
    added = added_tensors(weights, ranks)
    if dist.get_rank() or (adapter := spec.adapter) is None:
        return {}
    modules = peft.modules_of(spec)
    tensors = {}
    for module, prefix in peft.peft_prefixes(spec, adapter).items():
        factors = [adapter.factors(part) for part in modules[module]]
        a = added[factors[0][0].name]
        b = torch.cat([added[b.name] for _, b in factors], -2)
        if modules[module][0].weight.sharding == "expert":
            # PEFT has the experts outermost in A's rows, and innermost in B's columns.
            b = b.movedim(0, 2).flatten(1)
        tensors[f"{prefix}.lora_A.weight"] = a.flatten(0, -2).cpu()
        tensors[f"{prefix}.lora_B.weight"] = b.contiguous().cpu()
    if spec.classifier:
        tensors[peft.ADAPTER_HEAD] = added[SCORE_WEIGHT].cpu()
    config = peft.peft_config(spec, adapter, base_model)
    return {peft.ADAPTER_CONFIG: _json(config), peft.ADAPTER_WEIGHTS: _tensors(tensors)}


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    config = config | {"dtype": str(dtype).removeprefix("torch.")}
    config.pop("torch_dtype", None)
    config.pop("quantization_config", None)
    if config.get("text_config"):
        config["text_config"] = _with_dtype(config["text_config"], dtype)
    return config


def _bytes(content: bytes) -> Callable[[Path], object]:
    return lambda path: path.write_bytes(content)


def _tensors(tensors: dict[str, Tensor]) -> Callable[[Path], object]:
    return lambda path: save_file(tensors, path, {"format": "pt"})


def _json(content: dict[str, Any]) -> Callable[[Path], object]:
    return lambda path: path.write_text(json.dumps(content, indent=2))
