"""Reading the prompts that a source names, and holding a data set to one revision."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from rl_envs import Prompt, read_dataset, read_prompts
from rl_envs.support import dataset_revision, joined, read_dataset_pairs, read_pairs
from rl_megatron._config import RunConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.data import Data, HubDataset, Place, Source
from rl_megatron._config.sources import key_of, places_of, prompt_files
from rl_megatron._errors import InputError

KeysT = TypeVar("KeysT", Data, Source)


def read_places(
    config: RunConfig, places: Place | tuple[Place, ...] | None, *, text_only: bool = False
) -> Sequence[Prompt]:
    """`config` is a source's own. With `text_only`, a link in a column `image` is no picture."""
    data = config.data
    needs = needs_of(config.algorithm)
    options: dict[str, Any] = {"prompt_key": data.prompt_key, "text_only": text_only}
    from_files: Callable[..., Sequence[Prompt]] = read_pairs
    from_dataset: Callable[..., Sequence[Prompt]] = read_dataset_pairs
    if needs.data != "pairs":
        options |= {"label_key": data.label_key, "whole": not needs.samples}
        from_files = read_prompts
        from_dataset = read_dataset
    return joined(
        [
            from_dataset(x.dataset, x.config, split=x.split, revision=x.revision, **options)
            if isinstance(x, HubDataset)
            else from_files(x, encoding=data.encoding, **options)
            for x in places_of(places)
        ]
    )


def check_held_out_apart(sources: Mapping[str, RunConfig]) -> None:
    """Refuse a glob or a folder that takes in a held-out file, which nobody can have meant."""

    def files(places: Any) -> dict[Any, Any]:
        paths = [x for x in places_of(places) if not isinstance(x, HubDataset)]
        return {file.resolve(): (x, file) for x in paths for file in prompt_files(x)}

    held_out = {file for each in sources.values() for file in files(each.data.eval_prompts)}
    for name, source in sources.items():
        if source.data.prompts == source.data.eval_prompts:
            continue
        for resolved, (place, file) in files(source.data.prompts).items():
            if resolved in held_out and file != place:
                raise InputError(
                    f"{key_of(name, 'prompts')}: {place} takes in {file}, which is held out"
                )


def with_revisions(config: RunConfig, earlier: Mapping[str, Any]) -> RunConfig:
    """The settings with a commit for each data set on the hub.

    One that names no revision keeps its commit in `earlier`, a resumed run's dotted settings.
    """

    def pinned(key: str, place: Place) -> Place:
        if not isinstance(place, HubDataset):
            return place
        # A list of tables is stored whole, and a lone table under dotted keys.
        stored = earlier.get(key) or [{k: earlier.get(f"{key}.{k}") for k in vars(place)}]
        same = [
            table.get("revision")
            for table in (stored if isinstance(stored, list) else [])
            if isinstance(table, dict)
            and all(table.get(k) == getattr(place, k) for k in ("dataset", "config", "split"))
        ]
        revision = place.revision or next(iter(same), None)
        commit = dataset_revision(place.dataset, place.config, revision)
        return place.model_copy(update={"revision": commit}) if commit else place

    def with_commits(name: str, keys: KeysT) -> KeysT:
        update: dict[str, Any] = {}
        for leaf in ("prompts", "eval_prompts"):
            if (given := getattr(keys, leaf)) is not None:
                places = tuple(pinned(key_of(name, leaf), place) for place in places_of(given))
                update[leaf] = places if isinstance(given, tuple) else places[0]
        return keys.model_copy(update=update)

    data = with_commits("", config.data)
    if data.sources is not None:
        sources = {name: with_commits(name, source) for name, source in data.sources.items()}
        data = data.model_copy(update={"sources": sources})
    return config.model_copy(update={"data": data})
