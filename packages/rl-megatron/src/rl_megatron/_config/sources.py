"""A run's sources of prompts, each as the settings of a run that has only that one."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from rl_envs.support import find_files
from rl_megatron._config.data import Data, HubDataset, Place, Source
from rl_megatron._config.run import RunConfig
from rl_megatron._errors import naming

_LIMITS = ("max_new_tokens", "max_turns")
_REWARD_KEYS = ("reward", "reward_weights", "reward_model")
# A source has at most one of these, so its own replaces whichever `[data]` has.
TURN_KEYS = ("env", "tools", "agent", "agent_command")


def source_configs(config: RunConfig) -> dict[str, RunConfig]:
    """In the order of their names. Without `data.sources` there is one, whose name is ""."""
    if (sources := config.data.sources) is None:
        return {"": config}
    return {name: _alone(config, sources[name]) for name in sorted(sources)}


def _alone(config: RunConfig, source: Source) -> RunConfig:
    shared = {key: getattr(config.data, key) for key in config.data.model_fields_set - {"sources"}}
    own = {key: getattr(source, key) for key in source.model_fields_set & Data.model_fields.keys()}
    if has_own_reward(source):
        shared = {key: value for key, value in shared.items() if key not in _REWARD_KEYS}
        if "regex" not in (source.reward if isinstance(source.reward, tuple) else [source.reward]):
            shared.pop("pattern", None)
    if own.keys() & TURN_KEYS:
        shared = {key: value for key, value in shared.items() if key not in TURN_KEYS}
    limits = {key: limit for key in _LIMITS if (limit := getattr(source, key))}
    return config.model_copy(
        update={
            "data": Data.model_construct(**shared | own),
            "sampling": config.sampling.model_copy(update=limits),
        }
    )


def has_own_reward(source: Source) -> bool:
    """If so, none of `[data]`'s rewards applies to it."""
    return "reward" in source.model_fields_set or source.reward_model is not None


def key_of(source: str, key: str) -> str:
    """A source's setting, as a message names it."""
    return f"data.sources.{source}.{key}" if source else f"data.{key}"


def naming_source(source: str) -> AbstractContextManager[None]:
    """Put the source's name, if it has one, before any refusal in the block."""
    return naming(f"data.sources.{source}") if source else nullcontext()


def has_turns(source: RunConfig) -> bool:
    """Whether something answers the model: an environment, tools or an agent."""
    return any(getattr(source.data, key) is not None for key in TURN_KEYS)


def has_agent(source: RunConfig) -> bool:
    return source.data.agent is not None or source.data.agent_command is not None


def places_of(prompts: Place | tuple[Place, ...] | None) -> tuple[Place, ...]:
    if prompts is None:
        return ()
    return prompts if isinstance(prompts, tuple) else (prompts,)


def prompt_files(prompts: Place | tuple[Place, ...] | None) -> list[Path]:
    """The local files behind a setting. A data set on the hub has none, but has a revision."""
    files = []
    for place in places_of(prompts):
        if not isinstance(place, HubDataset):
            files += find_files(place)
        elif (folder := Path(place.dataset)).is_dir():
            inside = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
            files += sorted(folder / path for path in inside if not str(path).startswith("."))
    return files
