"""Find the models that a run's settings name, in folders or on the hub."""

import contextlib
import dataclasses
import glob
from pathlib import Path
from typing import Any

from rl_envs.support import load_named
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.sources import has_agent
from rl_megatron._errors import InputError
from rl_megatron._families.adapter import ADAPTER_CONFIG, with_adapter, with_new_adapter
from rl_megatron._families.classifiers import as_scorer, check_kind
from rl_megatron._families.family import Family
from rl_megatron._families.generic_limits import check_generic, check_generic_policy
from rl_megatron._families.hf_config import read_config, read_json
from rl_megatron._families.layouts import check_layout, check_sharding
from rl_megatron._families.model_files import weight_files, with_weights
from rl_megatron._families.processor import with_settings
from rl_megatron._families.spec import Classifier, ModelSpec
from rl_megatron._families.tokenizer import SIDE_FILES, has_tokenizer, read_side_files
from rl_megatron._families.vocabulary import check_vocabulary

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
    if has_agent(config):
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


def is_text_only(config: TrainerConfig) -> bool:
    """Whether the policy was made for text alone. It is asked before `transformers` is imported."""
    if config.family is not None:  # which may have a tower of its own
        return False
    name = config.model
    with contextlib.suppress(InputError):  # `find_policy` tells what is wrong with the model
        folder = Path(name).expanduser()
        path = folder / "config.json" if folder.is_dir() else _hub_config(name)
        return "vision_config" not in read_json(path)
    return False


def _hub_config(name: str) -> Path:
    """A cached one will do, and spares the run a request."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # no name that the hub could have
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            return Path(cached)
    return _download(name, "--model", ["config.json"]) / "config.json"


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
    folder = spec.folder
    if not Path(name).expanduser().is_dir():
        folder = _download(name, flag, ["*.json", "model.safetensors", *SIDE_FILES])
        # By name, as the shards may be called anything, and other weights often lie beside them.
        folder = _download(name, flag, [glob.escape(file) for file in weight_files(folder)])
    if (folder / ADAPTER_CONFIG).is_file() and adapter is None:
        raise InputError(
            f"{flag} {name}: a PEFT adapter ({ADAPTER_CONFIG}) lies beside the weights, and would "
            "be ignored. To train on from it, give the folder as lora.adapter too; else merge it "
            "or move it away"
        )
    side_files = with_settings(read_side_files(folder), config.images)
    spec = with_weights(dataclasses.replace(spec, folder=folder, side_files=side_files))
    if not spec.is_generic:
        check_sharding(spec, config)
    return spec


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
