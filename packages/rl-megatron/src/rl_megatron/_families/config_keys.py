"""Finding the keys of a config that `transformers`' model reads and a family does not."""

import ast
import functools
import inspect
import re
from pathlib import Path
from typing import Any

# Dropout is never applied, since the sampler and the trainer must agree. The others belong to
# `transformers`' losses, its outputs and its generation.
_NO_EFFECT = re.compile(
    r"_.*|.*(dropout|pdrop).*|.*_token_id|use_cache|per_layer_config|return_dict"
    r"|output_(attentions|hidden_states|router_logits)|router_aux_loss_coef"
)
# Keys that a model's file reads through these names, which the library defines elsewhere.
_READ_BY_HELPERS = {
    "PreTrainedModel": "tie_word_embeddings",
    "create_sliding_window_causal_mask": "sliding_window",
    "create_chunked_causal_mask": "attention_chunk_size",
}


class WatchedConfig:
    """Stands for a config, and adds each key that is read, also a nested one, to `read`."""

    def __init__(self, config: Any, read: set[str]) -> None:
        self._config = config
        self._read = read

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._config)

    def __getattr__(self, key: str) -> Any:
        self._read.add(key)
        value = getattr(self._config, key)
        return (WatchedConfig if key == "per_layer_config" else _watched)(value, self._read)

    def __getitem__(self, layer: int | str) -> Any:
        """Of `per_layer_config`."""
        return _watched(self._config[layer], self._read)


class _WatchedTable(dict):
    read: set[str]

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return _watched(super().__getitem__(key), self.read)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)


def _watched(value: Any, read: set[str]) -> Any:
    if isinstance(value, dict):
        value = _WatchedTable(value)
        value.read = read
    elif hasattr(value, "attribute_map"):  # a config of its own, such as `text_config`
        value = WatchedConfig(value, read)
    return value


def unaccounted_keys(config: Any, architecture: str, accounted: set[str]) -> dict[str, Any]:
    """Those that have a value in `config`, with that value."""
    attributes, strings = _names_in_model(*_model_source(config, architecture))
    found: dict[str, Any] = {}
    if (text := config.get_text_config()) is not config:
        # A wrapper makes its language model through `AutoModel`, so all of that file counts.
        inner = _names_in_model(*_model_source(text, ""))
        attributes, strings = attributes | inner[0], strings | inner[1]
    # A config whose layers differ raises if it is asked for such a key as a whole.
    parts = list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]
    for part in parts if text is config else (config, *parts):
        found |= {key: x for key in attributes if (x := getattr(part, key, None)) is not None}
        rope = getattr(part, "rope_parameters", None) or {}
        for table in (rope, *(value for value in rope.values() if isinstance(value, dict))):
            found |= {key: x for key, x in table.items() if key in strings and type(x) is not dict}
    aliases = config.attribute_map
    accounted = {aliases.get(key, key) for key in accounted}
    return {
        key: value
        for key, value in sorted(found.items())
        if not (value is None or callable(value) or _NO_EFFECT.fullmatch(key))
        and aliases.get(key, key) not in accounted
        and (key, value) != ("partial_rotary_factor", 1)
    }


def _model_source(config: Any, architecture: str) -> tuple[Path, str]:
    """The file and the class of the model that `transformers` makes from this config."""
    path = Path(inspect.getfile(type(config)))
    path = path.with_name(path.name.replace("configuration_", "modeling_"))
    if path.is_file():
        return path, architecture
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    # A few configs, such as InternLM3's, run on another model's code.
    model: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return Path(inspect.getfile(model)), model.__name__


@functools.cache
def _names_in_model(path: Path, architecture: str) -> tuple[set[str], set[str]]:
    """The config's attributes and all strings, in the code that the architecture's class reaches.

    The source is parsed, since importing it would add seconds to every start, and a traced run
    would miss the branches that only long inputs take.
    """
    module = ast.parse(path.read_bytes())
    unseen = {x.name: x for x in module.body if isinstance(x, ast.ClassDef | ast.FunctionDef)}
    waiting: list[ast.AST] = [unseen.pop(architecture, module)]
    attributes, strings = set(), set()
    while waiting:
        match node := waiting.pop():
            case ast.FunctionDef(name="_init_weights"):  # ours come from files
                continue
            case ast.Name(id=name) if name in unseen:
                waiting.append(unseen.pop(name))
            case ast.Name(id=name) if name in _READ_BY_HELPERS:
                attributes.add(_READ_BY_HELPERS[name])
            case ast.Attribute(value=owner, attr=key) if _is_config(owner):
                attributes.add(key)
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(str(key)), *_]
            ) if _is_config(owner):
                attributes.add(key)
            case ast.Constant(str(text)):
                strings.add(text)
        waiting.extend(ast.iter_child_nodes(node))
    return attributes, strings


def _is_config(node: ast.AST) -> bool:
    """Such as `config`, `self.config` or `layer_config`."""
    return getattr(node, "id", getattr(node, "attr", "")).endswith("config")
