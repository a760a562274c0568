"""Read rollouts that were made elsewhere."""

import dataclasses
import difflib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from rl_envs.support import (
    JsonRows,
    ParquetRows,
    Row,
    as_image,
    canonical,
    check_distinct,
    lookup,
    read_file,
)
from rl_megatron._data.checks import checked, no_samples
from rl_megatron._data.rank_local import ROUTING
from rl_megatron._data.sample import Sample, all_finite_floats, is_finite, plain
from rl_megatron._data.slime_dump import as_stored, dump_rows
from rl_megatron._errors import InputError, listed, naming, shown

_REQUIRED = ("tokens", "response_length", "reward", "group_index")
_UNSCORED = {"reward": 0.0, "group_index": 0}
_SAMPLE_FIELDS = (field.name for field in dataclasses.fields(Sample) if field.name != "extra")
_FIELDS = (*_SAMPLE_FIELDS, "remove_sample", "status")
_UNFINISHED = ("pending", "aborted", "failed")
# Optional fields that must not go unnoticed under a misspelling, or under these other names.
_CHANGES_THE_LOSS = {
    "loss_mask": ("response_mask",),
    "rollout_id": (),
    "rollout_log_probs": (),
    "rollout_vocab_size": (),
    ROUTING: ("routed_experts",),
    "remove_sample": (),
}

_log = logging.getLogger(__name__)


def read_rollouts(
    path: str | os.PathLike[str], *, vocab_size: int, max_length: int, reward_key: str | None = None
) -> list[Sample]:
    """The samples of a JSON Lines file or a slime dump, in the file's order.

    `reward_key` picks the entry of a reward that is a dict. Raises `InputError` with the file,
    line and cause of the first fault.
    """
    named = read_named_rollouts(path, reward_key=reward_key)
    samples = [one for _, one in checked(named, vocab_size=vocab_size, max_length=max_length)]
    if not samples:
        raise no_samples(path)
    return samples


def read_named_rollouts(
    path: str | os.PathLike[str],
    *,
    reward_key: str | None,
    optional: tuple[str, ...] = (),
    part: int = 0,
    parts: int = 1,
) -> Iterator[tuple[str, Sample]]:
    """Each sample of one of the file's equal parts, unchecked, after its file and line.

    A row may lack the `optional` fields, of `reward` and `group_index`.
    """
    rows = _rows(path)
    mine = range(len(rows) * part // parts, len(rows) * (part + 1) // parts)
    own = rows if parts == 1 else (rows[at] for at in mine)
    return _samples(own, reward_key, optional, Path(path).expanduser().absolute().parent)


def _rows(path: str | os.PathLike[str]) -> JsonRows | ParquetRows | list[Row]:
    file = read_file(path)
    if file.format == "torch":
        return list(dump_rows(file))
    return ParquetRows(file) if file.format == "parquet" else JsonRows(file.name, file.lines())


def _samples(
    rows: Iterable[Row], reward_key: str | None, optional: tuple[str, ...], folder: Path
) -> Iterator[tuple[str, Sample]]:
    """Images' relative paths start from `folder`."""
    unscored = []
    for source, row in rows:
        with naming(source):
            fields = _fields(row, optional)
            removed = _removed(fields.pop("remove_sample", None))
            unfinished = str(fields.pop("status", None)).lower() in _UNFINISHED
            if fields.get("reward") is None and (removed or unfinished):
                unscored.append(source)
                continue
            fields |= {key: _UNSCORED[key] for key in optional if fields.get(key) is None}
            images = fields.pop("images", None) or []
            images = images if isinstance(images, list) else [images]
            fields["images"] = [as_image(image, folder) for image in images] or None
            sample = _sample(fields, removed, reward_key, _extra(row, fields["response_length"]))
        yield source, sample
    if unscored:
        _log.warning(
            "%s: left out, as it is removed or unfinished and has no reward (%d such in the file)",
            unscored[0],
            len(unscored),
        )


@lru_cache(maxsize=64)
def _spellings(names: tuple[str, ...], optional: tuple[str, ...]) -> dict[str, str]:
    """The name under which a row holds each of our fields. Most rows of a file share theirs."""
    check_distinct(name for name in names if canonical(name) in _FIELDS)
    found = {canonical(name): name for name in names if canonical(name) in _FIELDS}
    others = {canonical(name): name for name in names if canonical(name) not in _FIELDS}
    if "tokens" not in found and {"input", "output"} <= others.keys():
        raise InputError(
            "this is a verl rollout log, which holds text without token ids. Tokenizing the text "
            "again need not give the tokens that were sampled, so it cannot be trained on; "
            f"write rows with {listed(_REQUIRED)}"
        )
    if missing := [field for field in _REQUIRED if field not in (*found, *optional)]:
        raise InputError(f"the row lacks {listed(missing)}; its fields are {listed(names)}")
    for field, synonyms in _CHANGES_THE_LOSS.items():
        close = [*difflib.get_close_matches(field, others, 1, 0.88), *(others.keys() & synonyms)]
        if close and field not in found:
            raise InputError(
                f"unknown field {shown(others[close[0]])} (did you mean {field!r}?); "
                "rename it or remove it"
            )
    return found


def _fields(row: dict[str, Any], optional: tuple[str, ...]) -> dict[str, Any]:
    spellings = _spellings(tuple(name for name in row if isinstance(name, str)), optional)
    if isinstance(media := row.get("multimodal_train_inputs"), dict) and media:
        raise InputError(
            "the sample has a processor's tensors (multimodal_train_inputs), and only text, or "
            "image files under `images`, can be trained on"
        )
    return {
        field: as_stored(row[name]) if field == ROUTING else plain(row[name])
        for field, name in spellings.items()
    }


def _extra(row: dict[str, Any], response_length: object) -> dict[str, Any] | None:
    """The row's own `extra`, and its other columns that hold a number, or one for each token."""
    extra = dict(row["extra"]) if isinstance(row.get("extra"), dict) else {}
    for name in row:
        if not isinstance(name, str) or canonical(name) in _FIELDS:
            continue
        with suppress(InputError):  # A dump's array of anything but numbers is of no use here.
            value = plain(row[name])
            is_per_token = isinstance(value, list) and 0 < len(value) == plain(response_length)
            if set(map(type, value if is_per_token else [value])) <= {bool, int, float}:
                extra[name] = value
    return extra or None


def _removed(value: object) -> bool:
    if value not in (None, True, False):
        raise InputError(f"remove_sample must be true or false, not {shown(value)}")
    return bool(value)


def _sample(
    fields: dict[str, Any], removed: bool, reward_key: str | None, extra: dict[str, Any] | None
) -> Sample:
    reward = fields.pop("reward")
    log_probs = fields.pop("rollout_log_probs", None)
    fields |= {field: _integral(value) for field, value in fields.items() if field != ROUTING}
    length = fields["response_length"]
    tokens = fields["tokens"]
    if removed and type(length) is int and isinstance(tokens, list):
        fields["loss_mask"] = [0] * min(length, len(tokens))
    mask = fields.get("loss_mask")
    if isinstance(mask, list) and bool in set(map(type, mask)):
        fields["loss_mask"] = [int(flag) if isinstance(flag, bool) else flag for flag in mask]
    if isinstance(log_probs, list | tuple):
        log_probs = _log_probs(log_probs, mask)
    return Sample(
        reward=_reward(reward, reward_key), rollout_log_probs=log_probs, extra=extra, **fields
    )


def _log_probs(values: Sequence[Any], mask: object) -> list[Any]:
    if all_finite_floats(values):
        return list(values)
    values = [plain(value) for value in values]
    if not isinstance(mask, list) or len(mask) != len(values):
        return values
    # The sampler never drew a tool's output, so it may have no number for it.
    return [
        0.0 if trained == 0 and not is_finite(value) else value
        for value, trained in zip(values, mask, strict=True)
    ]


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
    if reward is None:
        raise InputError("reward is null; score the sample, or set remove_sample to leave it out")
    if isinstance(reward, dict):
        if key is None and len(reward) != 1:
            raise InputError(f"reward is a dict of {listed(reward)}; choose one with --reward-key")
        entry = next(iter(reward.values())) if key is None else lookup(reward, key, ...)
        if entry is ...:
            raise InputError(f"reward has no {key!r} for --reward-key, only {listed(reward)}")
        reward = plain(entry)
    return float(reward) if is_finite(reward) else reward
