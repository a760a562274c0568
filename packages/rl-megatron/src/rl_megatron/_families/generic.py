"""The generic family: any causal language model of `transformers`, on that library's own layers.

It declares the model's weights as a block does, so the optimizer, adapters and checkpoints treat
them like any others. `_model/generic.py` runs it.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.block import declared
from rl_megatron._families.blocks.declarations import WeightSpec
from rl_megatron._families.blocks.layers import Sequential
from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.blocks.model import Head, Input, Model
from rl_megatron._families.generic_limits import FAMILY_DOCS

_UNLIMITED_CONTEXT = 1 << 20  # for a model, such as Mamba, whose config names no limit

Tensors = dict[str, Tensor]


class GenericInput(Input):
    """Holds the whole decoder, whose layers only `transformers` can tell apart.

    Attributes:
        linears: By their modules' paths. They get our products, and with them LoRA.
        others: Every other weight that text passes through, by its name in the model.
    """

    def __init__(
        self, name: str, table: Tensor, linears: dict[str, Linear], others: dict[str, WeightSpec]
    ) -> None:
        super().__init__(name, *table.shape)
        self.linears = linears
        self.others = others


class GenericModel(Model):
    """A model without a family. Its weights have the names of `transformers`' model in memory.

    Attributes:
        skeleton: That model on the meta device, in bfloat16.
    """

    input: GenericInput

    def __init__(self, architecture: Any, config: Any) -> None:
        with torch.device("meta"):
            # What the Auto classes call. It writes the dtype into the config, hence the copy.
            model = architecture._from_config(copy.deepcopy(config), dtype=torch.bfloat16)  # noqa: SLF001
        self.skeleton = model
        names = {param: name for name, param in model.named_parameters()}
        table, output = model.get_input_embeddings(), model.get_output_embeddings()
        if not _is_linear(output) or output.weight.shape != table.weight.shape:
            raise InputError(
                f"{architecture.__name__}'s output layer is not a plain matrix of its embedding's "
                f"shape, so it needs a family; {FAMILY_DOCS}"
            )
        left = dict.fromkeys(_text_parameters(model))
        left.pop(table.weight, None)
        left.pop(output.weight, None)
        linears = self._linears(left, names)
        others = {names[param]: _declaration(names[param], param) for param in left}
        path = next(path for path, module in model.named_modules() if module is output)
        super().__init__(
            GenericInput(names[table.weight], table.weight, linears, others),
            [Sequential()],  # Megatron needs a layer
            Head(Sequential(), f"{path}.weight", tied=output.weight is table.weight),
            context_length=_context_length(config.get_text_config()),
        )
        in_float32 = _kept_in_float32(model)
        for weight in declared(self, WeightSpec):
            # In place, though a declaration is frozen: the blocks hold it, and know it by identity.
            vars(weight)["float32"] = weight.name in in_float32

    def _linears(self, left: dict[Any, None], names: Mapping[Any, str]) -> dict[str, Linear]:
        """Take the plain projections' parameters out of `left`."""
        from transformers.pytorch_utils import Conv1D

        linears = {}
        for path, module in self.skeleton.named_modules():
            is_transposed = type(module) is Conv1D  # as in GPT-2
            if not (is_transposed or _is_linear(module)):
                continue
            own = dict(module.named_parameters(path))
            # A parameter that two modules share has one name, and stays an ordinary weight.
            if any(param not in left or names[param] != name for name, param in own.items()):
                continue
            outputs, inputs = (module.weight.T if is_transposed else module.weight).shape
            bias = None if module.bias is None else f"{path}.bias"
            linears[path] = Linear(
                f"{path}.weight",
                inputs,
                outputs,
                "replicated",
                bias=bias,
                is_transposed=is_transposed,
            )
            for param in own.values():
                del left[param]
        return linears

    def as_stored(self, loaded: Tensors, stored: Mapping[str, Any]) -> Tensors:
        """Our tensors in the form of the files, which have the names in `stored`.

        A folder may have `transformers`' published form or that of its model in memory, and either
        without the base model's prefix. If it has none of those, this gives the first.
        """
        from transformers.core_model_loading import revert_weight_conversion

        shapes = {name: param.shape for name, param in self.skeleton.named_parameters()}
        loaded = {name: x.view(shapes.get(name, x.shape)) for name, x in loaded.items()}
        published = revert_weight_conversion(self.skeleton, loaded)
        prefix = f"{self.skeleton.base_model_prefix}."
        for form in (published, loaded):
            for names in (form, {name.removeprefix(prefix): x for name, x in form.items()}):
                if names.keys() <= stored.keys():
                    return {name: x.contiguous() for name, x in names.items()}
        return published


def generic_architecture(raw: Mapping[str, Any]) -> Any | None:
    """The class in `transformers` that the config names, if it is a causal language model."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    tables = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    known = [table[kind] for table in tables if (kind := str(raw.get("model_type"))) in table]
    named = (raw.get("architectures") or known or [None])[0]
    if named not in known or raw.get("is_encoder_decoder"):
        return None
    return getattr(transformers, named)


def _is_linear(module: Any) -> bool:
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward


def _text_parameters(model: Any) -> Iterator[nn.Parameter]:
    """All but those of a vision or audio tower, which weight decay would otherwise shrink."""
    is_text_only = model.config.get_text_config() is model.config
    parts = [model] if is_text_only else [model.get_decoder(), model.get_output_embeddings()]
    return (param for part in parts for param in part.parameters() if param.is_floating_point())


def _kept_in_float32(model: Any) -> set[str]:
    """The parameters that `transformers` never rounds to bfloat16, such as routers' and decays.

    A model either makes them in float32, or has patterns that the loader seeks in their names.
    """
    listed = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    patterns = [pattern.replace("*", ".*") for pattern in listed]
    return {
        name
        for name, param in model.named_parameters()
        if param.dtype == torch.float32 or any(re.search(pattern, name) for pattern in patterns)
    }


def _declaration(name: str, param: Tensor) -> WeightSpec:
    # Only matrices decay. A convolution's kernel, with its one input channel, is none.
    is_matrix = sum(size > 1 for size in param.shape) > 1 and param.shape[1] > 1
    return WeightSpec(name, tuple(param.shape) or (1,), kind="matrix" if is_matrix else "vector")


def _context_length(config: Any) -> int:
    keys = "max_position_embeddings", "max_seq_len", "max_target_positions"
    limits = [getattr(config, key, None) for key in keys]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, every angle follows the batch's length
        limits.append(rope.get("original_max_position_embeddings"))
    return min((x for x in limits if isinstance(x, int) and x > 0), default=_UNLIMITED_CONTEXT)
