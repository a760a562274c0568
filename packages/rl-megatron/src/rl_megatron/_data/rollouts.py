"""Read rollouts that were made elsewhere."""

import dataclasses
import difflib
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

from rl_megatron._data.columns import Row, canonical, check_distinct, lookup
from rl_megatron._data.files import open_file
from rl_megatron._data.json_rows import json_rows
from rl_megatron._data.parquet_rows import parquet_rows
from rl_megatron._data.sample import Sample, checked, is_finite, plain
from rl_megatron._data.slime_dump import dump_rows
from rl_megatron._errors import InputError, listed, shown

_REQUIRED = ("tokens", "response_length", "reward", "group_index")
_FIELDS = (*(field.name for field in dataclasses.fields(Sample)), "remove_sample", "status")
_UNFINISHED = ("pending", "aborted", "failed")

_log = logging.getLogger(__name__)


def read_rollouts(
    path: str | os.PathLike[str], *, vocab_size: int, max_length: int, reward_key: str | None = None
) -> list[Sample]:
    """The samples of a JSON Lines file or a slime dump, in the file's order.

    `reward_key` picks the entry of a reward that is a dict. Raises `InputError` with the file,
    line and cause of the first fault.
    """
    with open_file(path) as file:
        if file.format == "torch":
            rows = dump_rows(file)
        elif file.format == "parquet":
            rows = parquet_rows(file)
        else:
            rows = json_rows(file.name, file.lines())
        named = _samples(rows, reward_key)
        samples = list(checked(named, vocab_size=vocab_size, max_length=max_length))
    if not samples:
        raise InputError(f"{file.name}: there are no samples to train on")
    return samples


def _samples(rows: Iterable[Row], reward_key: str | None) -> Iterator[tuple[str, Sample]]:
    unscored = []
    for source, row in rows:
        try:
            fields = _fields(row)
            removed = _removed(fields.pop("remove_sample", None))
            unfinished = str(fields.pop("status", None)).lower() in _UNFINISHED
            if fields["reward"] is None and (removed or unfinished):
                unscored.append(source)
                continue
            sample = _sample(fields, removed, reward_key)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        yield source, sample
    if unscored:
        _log.warning(
            "%s: left out, as it is removed or unfinished and has no reward (%d such in the file)",
            unscored[0],
            len(unscored),
        )


def _fields(row: dict[str, Any]) -> dict[str, Any]:
    names = [name for name in row if isinstance(name, str)]
    known = [name for name in names if canonical(name) in _FIELDS]
    check_distinct(known)
    fields = {canonical(name): plain(row[name]) for name in known}
    others = {canonical(name): name for name in names if name not in known}
    if "tokens" not in fields and {"input", "output"} <= others.keys():
        raise InputError(
            "this is a verl rollout log, which holds text without token ids. Tokenizing the text "
            "again need not give the tokens that were sampled, so it cannot be trained on; "
            f"write rows with {listed(_REQUIRED)}"
        )
    # An optional field that is misspelt would otherwise change the loss without a word.
    for field in _FIELDS:
        if field not in fields and (close := difflib.get_close_matches(field, others, 1, 0.88)):
            raise InputError(f"unknown field {shown(others[close[0]])} (did you mean {field!r}?)")
    if missing := [field for field in _REQUIRED if field not in fields]:
        raise InputError(f"the row lacks {listed(missing)}; its fields are {listed(row)}")
    return fields


def _removed(value: object) -> bool:
    if value not in (None, True, False):
        raise InputError(f"remove_sample must be true or false, not {shown(value)}")
    return bool(value)


def _sample(fields: dict[str, Any], removed: bool, reward_key: str | None) -> Sample:
    reward, log_probs = fields.pop("reward"), fields.pop("rollout_log_probs", None)
    fields = {field: _integral(value) for field, value in fields.items()}
    length, tokens = fields["response_length"], fields["tokens"]
    if removed and type(length) is int and isinstance(tokens, list):
        fields["loss_mask"] = [0] * min(length, len(tokens))
    mask = fields.get("loss_mask")
    if isinstance(mask, list):
        fields["loss_mask"] = [int(flag) if isinstance(flag, bool) else flag for flag in mask]
    if isinstance(log_probs, list | tuple):
        log_probs = [plain(value) for value in log_probs]
        if isinstance(mask, list) and len(mask) == len(log_probs):
            # The sampler never drew a tool's output, so it may have no number for it.
            log_probs = [
                0.0 if trained == 0 and not is_finite(value) else value
                for value, trained in zip(log_probs, mask, strict=True)
            ]
    return Sample(reward=_reward(reward, reward_key), rollout_log_probs=log_probs, **fields)


def _integral(value: Any) -> Any:
    """Integers that a data frame or a float tensor wrote as 3.0, as 3 again."""
    if isinstance(value, list | tuple):
        if set(map(type, value)) <= {int}:
            return list(value)
        return [item if isinstance(item, list | tuple) else _integral(item) for item in value]
    value = plain(value)
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if whole else value


def _reward(reward: Any, key: str | None) -> Any:
    if isinstance(reward, dict):
        if key is None and len(reward) != 1:
            raise InputError(f"reward is a dict of {listed(reward)}; choose one with --reward-key")
        entry = next(iter(reward.values())) if key is None else lookup(reward, key, ...)
        if entry is ...:
            raise InputError(f"reward has no {key!r} for --reward-key, only {listed(reward)}")
        reward = plain(entry)
    return float(reward) if is_finite(reward) else reward
