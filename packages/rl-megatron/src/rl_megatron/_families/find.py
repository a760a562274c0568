"""Find a Hugging Face model, and check that its files are what its config says."""

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rl_envs.support import load_named
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._errors import InputError
from rl_megatron._families.adapter import ADAPTER_CONFIG, with_adapter, with_new_adapter
from rl_megatron._families.blocks.model import SCORE_BIAS, SCORE_WEIGHT, Model
from rl_megatron._families.classifiers import as_scorer, check_kind
from rl_megatron._families.family import Family
from rl_megatron._families.generic_limits import check_generic, check_generic_policy
from rl_megatron._families.hf_config import read_config, read_json
from rl_megatron._families.layouts import check_layout, check_sharding
from rl_megatron._families.processor import with_settings
from rl_megatron._families.quantized import find_quantized
from rl_megatron._families.spec import Classifier, ModelSpec
from rl_megatron._families.tokenizer import SIDE_FILES, has_tokenizer, read_side_files
from rl_megatron._families.vocabulary import check_vocabulary

_HUB_FILES = ["*.json", "model*.safetensors", *SIDE_FILES]
_CONSTANTS = "*rotary_emb.inv_freq"  # which older files store
_ANY_HEAD: tuple[Classifier | None, ...] = (None, "sequence", "token")


def find_other_models(config: TrainerConfig, policy: ModelSpec) -> dict[str, ModelSpec]:
    """The algorithm's "reference", "teacher" and "critic", where it has them, by those names.

    The default reference is `policy`. The default critic is left out, as it has no files.
    """
    found: dict[str, ModelSpec] = {}
    if config.critic_model is not None:
        found["critic"] = _find_critic(config.critic_model, config, policy)
    for role in needs_of(config.algorithm).frozen:
        found[role] = policy
        if (name := getattr(config, f"{role}_model")) is not None:
            found[role] = find_model(name, f"{role}_model", config)
            check_vocabulary(policy, found[role], role)
        elif role != "reference":
            raise InputError(f"{config.algorithm.name} needs {role}_model")
    return found


find_frozen = find_other_models


def find_policy(config: TrainerConfig, *, critic: bool = False, scorer: bool = False) -> ModelSpec:
    """`config.model`, with the adapter that `config.lora` asks for.

    It is a language model, unless it is to be a `critic`, or a `scorer` as the algorithm may need.
    """
    scorer = not critic and (scorer or needs_of(config.algorithm).scorer)
    kinds = _ANY_HEAD if critic else (None, "sequence") if scorer else (None,)
    spec = find_model(config.model, "--model", config, config.lora.adapter, kinds)
    if spec.is_generic:
        check_generic_policy(spec, config, scorer=scorer)
    check_layout(spec, config)
    if scorer:
        is_plain = isinstance(config, RunConfig) and not config.data.chat_template
        spec = as_scorer(spec, chat_template=not is_plain)
    return with_adapter(dataclasses.replace(spec, is_policy=True), config.lora)


def find_reward_model(config: RunConfig) -> ModelSpec | None:
    """A source's `data.reward_model`, if it has one. It need share nothing with the policy."""
    if (name := config.data.reward_model) is None:
        return None
    if config.data.agent is not None or config.data.agent_command is not None:
        raise InputError(
            "data.reward_model scores one conversation, and an agent's calls may form several; "
            "call the model from a reward function instead"
        )
    spec = find_model(name, "data.reward_model", config, kinds=("sequence",))
    if not has_tokenizer(spec):
        raise InputError(f"data.reward_model {name}: it needs its own tokenizer, and has none")
    return spec


def _find_critic(name: str, config: TrainerConfig, policy: ModelSpec) -> ModelSpec:
    spec = find_model(name, "critic_model", config, kinds=_ANY_HEAD)
    check_vocabulary(policy, spec, "critic")
    return with_new_adapter(spec, policy.adapter, config.lora) if policy.adapter else spec


def find_config(name: str, flag: str, config: TrainerConfig) -> ModelSpec:
    """What a folder's or a hub name's config says. No weights are fetched or read."""
    family = None if config.family is None else load_named(config.family, "family", Family)
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _download(name, flag, ["config.json", ADAPTER_CONFIG])
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        raise InputError(
            f"{flag} {name}: this is a PEFT adapter. Give its base model here, and its folder "
            "as lora.adapter"
        )
    return dataclasses.replace(read_config(folder, flag, family), images=config.images)


def find_model(
    name: str,
    flag: str,
    config: TrainerConfig,
    adapter: Path | None = None,
    kinds: tuple[Classifier | None, ...] = (None,),
) -> ModelSpec:
    """Open a folder, or fetch a hub name into the Hugging Face cache. It must fit the layout.

    `kinds` are the heads that it may have, of which `None` is a language model's.
    """
    spec = find_config(name, flag, config)  # first, so that a refusal comes before the download
    check_kind(spec, f"{flag} {name}", *kinds)
    if spec.is_generic:
        check_generic(spec, config)
    folder = spec.folder if Path(name).expanduser().is_dir() else _download(name, flag, _HUB_FILES)
    if (folder / ADAPTER_CONFIG).is_file() and adapter is None:
        raise InputError(
            f"{flag} {name}: a PEFT adapter ({ADAPTER_CONFIG}) lies beside the weights, and would "
            "be ignored. To train on from it, give the folder as lora.adapter too; else merge it "
            "or move it away"
        )
    files, shapes = _read_headers(folder)
    side_files = with_settings(read_side_files(folder), config.images)
    spec = dataclasses.replace(spec, folder=folder, files=files, side_files=side_files)
    if spec.is_generic:
        from rl_megatron._families.generic import with_files

        return with_files(spec, shapes)
    spec = dataclasses.replace(spec, quantized=find_quantized(spec.config, files, shapes))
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
    check_sharding(spec, config)
    return spec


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


def _check_tensors(spec: ModelSpec, shapes: dict[str, tuple[int, ...]]) -> None:
    folder, files, expected = spec.folder, spec.files, spec.stored_shapes()
    if spec.classifier:
        expected[SCORE_WEIGHT] = (1, spec.width)
    if spec.classifier == "token" and SCORE_BIAS in shapes:
        expected[SCORE_BIAS] = (1,)
    head, embedding = spec.model.head, spec.tensors[spec.model.input.table].stored[0]
    output = head.loaded_name if head.loaded_name and head.loaded_name in files else head.name
    for tensor, shape in expected.items():
        if shapes.get(tensor) != shape:
            found = f"has shape {list(shapes[tensor])}" if tensor in shapes else "is missing"
            raise InputError(f"{folder}: {tensor} {found}; config.json implies {list(shape)}")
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


def _read_headers(folder: Path) -> tuple[dict[str, Path], dict[str, tuple[int, ...]]]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        paths = [single]
    elif index.is_file():
        names = set(read_json(index).get("weight_map", {}).values())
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
