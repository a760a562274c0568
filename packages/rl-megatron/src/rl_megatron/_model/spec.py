"""Find a Hugging Face model, and check that we can train it at a layout."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rl_megatron._config import TrainerConfig
from rl_megatron._errors import InputError

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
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
_HUB_FILES = ["*.json", "model*.safetensors", "*.jinja", "*.txt", "tokenizer.model"]

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"


@dataclass(frozen=True)
class ModelSpec:
    """A model on disk. `hf` is its `transformers` config; `files` has each tensor's file."""

    folder: Path
    hf: Any
    files: dict[str, Path]

    @property
    def head_dim(self) -> int:
        given = getattr(self.hf, "head_dim", None)
        return given or self.hf.hidden_size // self.hf.num_attention_heads

    @property
    def leaves(self) -> int:
        """The most parts that TP can cut the model into. Every TP size divides it."""
        return math.gcd(self.hf.num_key_value_heads, self.hf.intermediate_size)

    @property
    def padded_vocab(self) -> int:
        return math.ceil(self.hf.vocab_size / self.leaves) * self.leaves

    @property
    def qkv_bias(self) -> bool:
        return self.hf.model_type == "qwen2"

    @property
    def qk_norm(self) -> bool:
        return self.hf.model_type == "qwen3"

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the model under its Hugging Face name."""
        width, ffn = self.hf.hidden_size, self.hf.intermediate_size
        query = self.hf.num_attention_heads * self.head_dim
        key = self.hf.num_key_value_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (width,),
            "post_attention_layernorm.weight": (width,),
            "self_attn.o_proj.weight": (width, query),
            "mlp.gate_proj.weight": (ffn, width),
            "mlp.up_proj.weight": (ffn, width),
            "mlp.down_proj.weight": (width, ffn),
        }
        for name, rows in (("q", query), ("k", key), ("v", key)):
            layer[f"self_attn.{name}_proj.weight"] = (rows, width)
            if self.qkv_bias:
                layer[f"self_attn.{name}_proj.bias"] = (rows,)
            if self.qk_norm and name != "v":
                layer[f"self_attn.{name}_norm.weight"] = (self.head_dim,)
        shapes = {EMBEDDING: (self.hf.vocab_size, width), "model.norm.weight": (width,)}
        if not self.hf.tie_word_embeddings:
            shapes[OUTPUT] = shapes[EMBEDDING]
        for index in range(self.hf.num_hidden_layers):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        return shapes


def find_models(config: TrainerConfig) -> tuple[ModelSpec, ModelSpec | None]:
    """The policy and, if the loss has a KL term, its reference; both fit the layout."""
    policy = find_model(config.model, "--model")
    check_layout(policy, config)
    if not config.algorithm.kl_coef:
        return policy, None
    if config.reference_model is None:
        return policy, policy
    reference = find_model(config.reference_model, "reference_model")
    if reference.hf.vocab_size != policy.hf.vocab_size:
        raise InputError(
            f"reference_model has {reference.hf.vocab_size} token ids and the policy has "
            f"{policy.hf.vocab_size}; they must share a vocabulary"
        )
    check_layout(reference, config)
    return policy, reference


def find_model(name: str, flag: str) -> ModelSpec:
    """Open a folder, or fetch a hub name into the Hugging Face cache."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        # The config comes first, so that an unsupported model is refused before its download.
        _read_config(_download(name, flag, ["config.json"]), flag)
        folder = _download(name, flag, _HUB_FILES)
    hf = _read_config(folder, flag)
    files, shapes = _read_headers(folder)
    spec = ModelSpec(folder, hf, files)
    expected = spec.shapes()
    for tensor, shape in expected.items():
        if shapes.get(tensor) != shape:
            found = f"has shape {list(shapes[tensor])}" if tensor in shapes else "is missing"
            raise InputError(f"{folder}: {tensor} {found}; config.json implies {list(shape)}")
    for tensor in sorted(shapes.keys() - expected.keys() - {OUTPUT}):
        if not tensor.endswith("rotary_emb.inv_freq"):  # older files store this constant
            raise InputError(f"{files[tensor]}: config.json has no place for the tensor {tensor}")
    if hf.tie_word_embeddings and OUTPUT in files and not _head_repeats_embedding(files):
        raise InputError(
            f"{folder}: config.json sets tie_word_embeddings, but {OUTPUT} differs from "
            f"{EMBEDDING}; set it to false"
        )
    return spec


def check_layout(spec: ModelSpec, config: TrainerConfig) -> None:
    layout, layers = config.layout, spec.hf.num_hidden_layers
    sizes = _divisors(spec.leaves)
    reason = (
        f"it must divide the model's {spec.hf.num_key_value_heads} key-value heads and its "
        f"feed-forward width of {spec.hf.intermediate_size}"
    )
    if config.exact:
        if layout.tp in sizes:
            reason = (
                f"--exact adds the model's {spec.leaves} parts in a fixed pairwise tree, so each "
                "rank must hold a power of two of them"
            )
        sizes = [tp for tp in sizes if tp == 1 or (spec.leaves // tp).bit_count() == 1]
    if layout.tp not in sizes:
        raise InputError(f"--tp {layout.tp}: {reason}. These work: {_choices('--tp', sizes)}")
    if layers % layout.pp:
        raise InputError(
            f"--pp {layout.pp}: it must divide the model's {layers} layers. "
            f"These work: {_choices('--pp', _divisors(layers))}"
        )
    stages = _divisors(layers // layout.pp) if layout.pp > 1 else [1]
    if layout.vpp not in stages:
        raise InputError(
            f"--vpp {layout.vpp}: it needs --pp 2 or more, and must divide a stage's layers. "
            f"At --pp {layout.pp} these work: {_choices('--vpp', stages)}"
        )


def _head_repeats_embedding(files: dict[str, Path]) -> bool:
    """Some tied models store the table twice. A head trained apart differs in its first rows."""
    with safe_open(files[OUTPUT], "pt") as head, safe_open(files[EMBEDDING], "pt") as table:
        return head.get_slice(OUTPUT)[:256].equal(table.get_slice(EMBEDDING)[:256])


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _choices(flag: str, sizes: list[int]) -> str:
    return ", ".join(f"{flag} {size}" for size in sizes)


def _download(name: str, flag: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class SlowOnly(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1})  # no bar for a cached model

    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists():
        raise InputError(f"{flag} {name}: there is no such folder")
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=SlowOnly))
    except Exception as error:  # the hub client raises many unrelated types
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{flag} {name}: there is no such folder, and Hugging Face did not serve a model of "
            f"that name ({cause})"
        ) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object")
    return content


def _read_config(folder: Path, flag: str) -> Any:
    path = folder / "config.json"
    if not path.is_file():
        raise InputError(f"{flag} {folder}: no config.json there, so it is not a model's folder")
    raw = _read_json(path)
    family = str(raw.get("model_type"))
    named = raw.get("architectures") or [_ARCHITECTURES.get(family, family)]
    if family not in _ARCHITECTURES or named != [_ARCHITECTURES[family]]:
        raise InputError(
            f"{path}: {named[0]} (model_type {family}) is not supported; these are: "
            + ", ".join(_ARCHITECTURES.values())
        )
    from transformers import AutoConfig

    try:
        hf = AutoConfig.for_model(**raw)
    except Exception as error:  # its validators raise several unrelated types
        raise InputError(f"{path}: {' '.join(str(error).split())}") from None
    options = raw | hf.rope_parameters
    for option, allowed in _FIXED_OPTIONS.items():
        if options.get(option) is not None and options[option] not in allowed:
            raise InputError(f"{path}: {option} = {json.dumps(options[option])} is not supported")
    if options["rope_type"] not in _ROPE_TYPES:
        raise InputError(
            f"{path}: rope_type = {options['rope_type']} is not supported; these are: "
            + ", ".join(_ROPE_TYPES)
        )
    if set(raw.get("layer_types") or ()) - {"full_attention"}:
        raise InputError(f"{path}: layer_types other than full_attention are not supported")
    return hf


def _read_headers(folder: Path) -> tuple[dict[str, Path], dict[str, tuple[int, ...]]]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        paths = [single]
    elif index.is_file():
        names = set(_read_json(index).get("weight_map", {}).values())
        paths = [folder / name for name in sorted(names)]
    else:
        raise InputError(
            f"{folder}: no model.safetensors or its index. Pickled weights (.bin, .pt) are not "
            "read; save the model again with save_pretrained"
        )
    files, shapes = {}, {}
    for path in paths:
        try:
            with safe_open(path, framework="numpy") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    files[name] = path
                    shapes[name] = tuple(tensors.get_slice(name).get_shape())
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path}: cannot be read as safetensors: {error}") from None
    return files, shapes
