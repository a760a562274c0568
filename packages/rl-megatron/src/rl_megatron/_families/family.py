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
from rl_megatron._families.llama_like import BlockMaker, check_names


@dataclass(frozen=True)
class Nesting:
    """How a model holds a language model of another family, which its `text_config` names.

    Attributes:
        stored: From a prefix of that family's tensor names to the one in this model's files, such
            as `{"model.": "model.language_model."}`.
        loaded: The same for `transformers`' model in memory, if it differs.
        extend: From the whole config and the language model to the `Model` to run. The weights
            that it adds keep their names.
    """

    stored: Mapping[str, str]
    loaded: Mapping[str, str] | None = None
    extend: Callable[[Any, Model], Model] | None = None


@dataclass(frozen=True)
class Family:
    """Tells Lockstep how to load, shard, run and save one kind of Hugging Face model.

    Give `build`, or `nesting`, or the model's differences from Llama in `names`, `options`,
    `loaded_names`, `mixer` and `feed_forward`. A key of the config that `transformers`' model
    reads is refused unless the family reads it too, or lists it in `only` or `ignored_keys`.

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
        carried_tensors: Patterns for those that we do not train and that exports must keep, such
            as `"mtp.*"`; or a function from the config to the patterns.
        loaded_prefixes: From a prefix of the stored names to the one that `transformers` gives it.
        mixer, feed_forward: From the config and a layer's number to a block that takes the place
            of Llama's attention or MLP there, or to `None`.
        nesting: For a model that holds a language model beside other parts.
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
    carried_tensors: Sequence[str] | Callable[[Any], Sequence[str]] = ()
    loaded_prefixes: Mapping[str, str] = field(default_factory=dict)
    mixer: BlockMaker | None = None
    feed_forward: BlockMaker | None = None
    nesting: Nesting | None = None

    def __post_init__(self) -> None:
        tables = self.names, self.options, self.loaded_names, self.mixer, self.feed_forward
        if any(tables) + bool(self.build) + bool(self.nesting) > 1:
            raise InputError(
                "a family with `build` has no use for names, options or loaded_names, nor for "
                "mixer, feed_forward or nesting; one with `nesting` has none for the others"
            )
        check_names(self.names, self.loaded_names)


@functools.cache
def built_in_families() -> dict[str, Family]:
    """The families of the files in `built_in/`, by their `model_type`."""
    files = pkgutil.iter_modules([str(Path(__file__).with_name("built_in"))])
    modules = (importlib.import_module(f"{__package__}.built_in.{file.name}") for file in files)
    values = (value for module in modules for value in vars(module).values())
    return {value.model_type: value for value in values if isinstance(value, Family)}
