"""Read prompts from files and data sets, under the usual names for their columns."""

import os
from collections.abc import Sequence

from rl_envs._errors import InputError
from rl_envs._files.finding import find_files
from rl_envs._prompts.layouts import Columns
from rl_envs._prompts.prompt import Prompt
from rl_envs._prompts.sequences import joined
from rl_envs._prompts.table import QUESTIONS, Table, Tiers

_PROMPT_TIERS = (("prompt", "messages", "conversations", "instruction", "input"), QUESTIONS)
_LABEL_TIERS = (
    ("reward_model.ground_truth",),
    ("label", "answer", "ground_truth"),
    ("expected_answer", "correct_answer", "final_answer"),
    ("solution", "target", "expected"),
)


def read_prompts(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    prompt_key: str | None = None,
    label_key: str | None = None,
    encoding: str | None = None,
    whole: bool = False,
    text_only: bool = False,
) -> Sequence[Prompt]:
    """The prompts of a JSON Lines, Parquet or CSV file, or of a glob, a folder or a list of them.

    The keys name the columns where the usual names do not; `a.b` reaches into a nested one.
    With `whole`, a conversation keeps the assistant's last turn, as supervised training needs.
    With `text_only`, for a text model, a URL in the column `image` is data and no picture.
    Raises `InputError` with the file, line and cause of the first fault. Past 100,000 rows, a
    row is decoded only when it is used, or to check it for all the rows of its shape.
    """
    places = [path] if isinstance(path, str | os.PathLike) else path
    if not (paths := [found for place in places for found in find_files(place)]):
        raise InputError("the list of prompt files is empty")
    parts = []
    before = 0
    for place in paths:
        table = Table.of_file(place, encoding, *_tiers(prompt_key, label_key), before)
        parts.append(_prompts(table, prompt_key, label_key, whole, text_only))
        before += len(table.rows)
    return joined(parts)


def read_dataset(
    name: str | os.PathLike[str],
    config: str | None = None,
    *,
    split: str | None = None,
    revision: str | None = None,
    prompt_key: str | None = None,
    label_key: str | None = None,
    whole: bool = False,
    text_only: bool = False,
) -> Sequence[Prompt]:
    """The prompts of a Hugging Face data set, on the hub or in a folder. See `read_prompts`.

    It needs the extra `datasets`. `split` may be left out only if there is just one.
    """
    table = Table.of_dataset(os.fspath(name), config, split, revision)
    return _prompts(table, prompt_key, label_key, whole, text_only)


def _tiers(prompt_key: str | None, label_key: str | None) -> tuple[Tiers, Tiers]:
    return (
        _PROMPT_TIERS if prompt_key is None else ((prompt_key,),),
        _LABEL_TIERS if label_key is None else ((label_key,),),
    )


def _prompts(
    table: Table, prompt_key: str | None, label_key: str | None, whole: bool, text_only: bool
) -> Sequence[Prompt]:
    if not table.checked:
        raise InputError(f"{table.name}: there are no prompts in the file")
    prompt_tiers, label_tiers = _tiers(prompt_key, label_key)
    if not (prompt_keys := table.present(prompt_tiers)):
        raise table.no_column("prompt", prompt_key)
    is_alpaca = prompt_key is None and "instruction" in prompt_keys
    if is_alpaca and not label_key:
        label_tiers = *label_tiers, ("output",)
    if not (label_keys := table.present(label_tiers)) and label_key is not None:
        raise table.no_column("label", label_key)
    return table.prompts(
        Columns,
        prompt_keys=prompt_keys,
        label_keys=label_keys,
        question_keys=[] if prompt_key else table.present([QUESTIONS]),
        is_alpaca=is_alpaca,
        whole=whole,
        text_only=text_only,
    )
