"""Rows of a Hugging Face data set, through `datasets`."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rl_envs._errors import InputError, described, escaped, listed
from rl_envs._files.columns import check_distinct
from rl_envs._files.parquet_rows import ArrowRows
from rl_envs._files.rows import Row


class DatasetRows(ArrowRows):
    """The stored values: no picture or sound is decoded, so none is fetched."""

    def __init__(
        self, name: str, config: str | None, split: str | None, revision: str | None
    ) -> None:
        with _datasets(name) as datasets:
            dataset, split = _load(datasets, name, config, split, revision)
            table = dataset.with_format("arrow")[:]
        shown = escaped(f"{name}[{'/'.join(filter(None, [config, split]))}]".removesuffix("[]"))
        try:
            check_distinct(table.column_names)
        except InputError as error:
            raise InputError(f"{shown}: {error}") from None
        super().__init__(shown, table, as_typed=True)
        # Values of mixed types are stored as JSON text.
        self._with_json = datasets.Features(
            {field.name: dataset.features[field.name] for field in table.schema if _has_json(field)}
        )

    def _row(self, index: int, values: dict[str, Any]) -> Row:
        if stored := {name: values[name] for name in self._with_json}:
            values |= self._with_json.decode_example(stored)
        return super()._row(index, values)


def dataset_revision(name: str, config: str | None, revision: str | None) -> str | None:
    """The commit that would be read now. A local folder has none."""
    if os.path.isdir(name):
        return None
    with _datasets(name) as datasets:
        return str(_builder(datasets, name, config, revision).hash)


def _has_json(field: Any) -> bool:
    return "arrow.json" in str(field.type)


@contextmanager
def _datasets(name: str) -> Iterator[Any]:
    try:
        datasets = importlib.import_module("datasets")
    except ImportError:
        raise InputError(
            f"{escaped(name)}: a Hugging Face data set needs the extra `datasets` of rl-envs or "
            "rl-megatron"
        ) from None
    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:  # Its errors have no common class.
        cause = described(error.__cause__ or error)
        raise InputError(f"{escaped(name)}: cannot load the data set: {cause}") from None


def _builder(datasets: Any, name: str, config: str | None, revision: str | None) -> Any:
    builder = datasets.load_dataset_builder(name, config, revision=revision)
    # Without the hub, `datasets` takes its newest copy, whichever revision was asked for.
    if builder.name == "cache" and revision not in (None, builder.hash):
        raise InputError(
            f"{escaped(name)}: the hub cannot be reached for the revision {escaped(revision)}, and "
            f"the newest copy in the cache is of {builder.hash}"
        )
    return builder


def _load(
    datasets: Any, name: str, config: str | None, split: str | None, revision: str | None
) -> tuple[Any, str | None]:
    """One split, and its name."""
    if revision is not None and os.path.isdir(name):
        raise InputError(f"{escaped(name)}: a local folder has no revisions")
    if any(os.path.isfile(os.path.join(name, x)) for x in ("state.json", "dataset_dict.json")):
        if config is not None:
            raise InputError(f"{escaped(name)}: what `save_to_disk` wrote has no configurations")
        splits = datasets.load_from_disk(name)
        if isinstance(splits, datasets.Dataset):
            splits = {str(splits.split or "train"): splits}
    else:
        builder = _builder(datasets, name, config, revision)
        builder.download_and_prepare()
        if split is not None:  # which may be a slice, as in train[:100]
            return builder.as_dataset(split), split
        splits = builder.as_dataset()
    if split is None and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        raise InputError(f"{escaped(name)}: give one of its splits, which are {listed(splits)}")
    return splits[split], split
