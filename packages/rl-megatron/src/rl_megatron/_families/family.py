"""A family of models: from Hugging Face's config and tensor names to blocks."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.model import Model
from rl_megatron._families.llama_like import check_names


@dataclass(frozen=True)
class Family:
    """Tells Lockstep how to load, shard, run and save one kind of Hugging Face model.

    Give either `build`, or the model's differences from Llama in `names`, `options` and
    `loaded_names`. A key of the config that `transformers`' model reads is refused unless the
    family reads it too, or lists it in `only` or `ignored_keys`.

    Attributes:
        model_type: As in `config.json`, such as `"qwen2"`.
        architecture: The `transformers` class, such as `"Qwen2ForCausalLM"`.
        names: From our name of a size or a tensor to the model's, where that differs from
            Llama's. `{layer}` and `{expert}` stand for numbers. Naming an optional tensor, such
            as `query_bias`, adds it to the computation, and `None` removes a norm. Parts with one
            name are stacked in that tensor.
        only: For each option of the config that changes the computation, the values that we
            compute. Any other is refused by name, unless it is null.
        options: From the config, as `transformers` reads it, to what else differs from Llama,
            such as `{"logit_scale": 0.125}`.
        loaded_names: The tensors that `transformers` renames or fuses when it loads them. A folder
            may use either form, and adapters use this one.
        build: From the config, as `transformers` reads it, to a `Model` of any blocks.
        ignored_keys: Keys of the config that change no score.
        ignored_tensors: Patterns such as `"*.masked_bias"`, for stored tensors that nothing reads.
    """

    model_type: str
    architecture: str
    names: Mapping[str, str | None] = field(default_factory=dict)
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    options: Callable[[Any], Mapping[str, Any]] | None = None
    loaded_names: Mapping[str, str] = field(default_factory=dict)
    build: Callable[[Any], Model] | None = None
    ignored_keys: Sequence[str] = ()
    ignored_tensors: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.build and (self.names or self.options or self.loaded_names):
            raise InputError("a family with `build` has no use for names, options or loaded_names")
        check_names(self.names, self.loaded_names)


@functools.cache
def built_in_families() -> dict[str, Family]:
    """The `FAMILY` of each file in `built_in/`, by its `model_type`."""
    files = pkgutil.iter_modules([str(Path(__file__).with_name("built_in"))])
    modules = (importlib.import_module(f"{__package__}.built_in.{file.name}") for file in files)
    return {module.FAMILY.model_type: module.FAMILY for module in modules}
