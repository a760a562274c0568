"""What makes a batch of samples valid. Arrays are checked whole, with no step for each entry."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

from rl_megatron._data.rank_local import RankLocal
from rl_megatron._data.sample import FLOAT32_MAX, Sample, all_finite_floats, is_finite, plain
from rl_megatron._errors import InputError, naming, shown


def check_samples(samples: Iterable[Sample], *, vocab_size: int, max_length: int) -> None:
    """Raise `InputError`, naming the sample, unless the samples can make one update."""
    if not list(checked(numbered(samples), vocab_size=vocab_size, max_length=max_length)):
        raise no_samples()


def numbered(samples: Iterable[Sample]) -> Iterator[tuple[str, Sample]]:
    return ((f"samples[{index}]", sample) for index, sample in enumerate(samples))


def no_samples(path: object = None) -> InputError:
    return InputError(("" if path is None else f"{path}: ") + "there are no samples to train on")


def checked(
    named: Iterable[tuple[str, Sample]], *, vocab_size: int, max_length: int
) -> Iterator[tuple[str, Sample]]:
    """Pass on each sample that is valid, alone and beside those before it."""
    spellings: dict[tuple[str, str], tuple[int | str, str]] = {}
    groups: dict[int | str, tuple[int | str, str]] = {}
    for source, sample in named:
        with naming(source):
            _check_alone(sample, vocab_size, max_length)
            for field in ("group_index", "rollout_id"):
                if (value := getattr(sample, field)) is None:
                    continue
                # 1 and "1" would be two groups, which nobody means.
                first, where = spellings.setdefault((field, str(value)), (value, source))
                if first != value:
                    raise InputError(
                        f"{field} is {shown(value)} here and {shown(first)} at {where}; "
                        "write both as numbers or both as text"
                    )
            if sample.rollout_id is not None:
                group, where = groups.setdefault(sample.rollout_id, (sample.group_index, source))
                if group != sample.group_index:
                    raise InputError(
                        f"rollout_id {shown(sample.rollout_id)} is in group "
                        f"{shown(sample.group_index)} here and in group {shown(group)} at {where}; "
                        "only samples cut from one rollout share a rollout_id"
                    )
        yield source, sample


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _check_alone(sample: Sample, vocab_size: int, max_length: int) -> None:
    if not isinstance(sample, Sample):
        raise InputError(f"expected a Sample, not {type(sample).__name__}")
    tokens = _list("tokens", sample.tokens)
    if len(tokens) > max_length:
        raise InputError(
            f"the sample has {len(tokens):,} tokens, and the model's context length "
            f"is {max_length:,}"
        )
    _check_token_ids("tokens", tokens, vocab_size)
    length = sample.response_length
    if not _is_integer(length) or length < 0:
        raise InputError(f"response_length must be an integer, 0 or more, not {shown(length)}")
    if length >= len(tokens):
        raise InputError(
            f"response_length is {length} of {len(tokens)} tokens, which leaves no prompt token; "
            "tokens holds the prompt and then the response"
        )
    if not is_finite(plain(sample.reward)):
        raise InputError(f"reward must be a finite number, not {_number(sample.reward)}")
    _check_id("group_index", sample.group_index)
    if sample.rollout_id is not None:
        _check_id("rollout_id", sample.rollout_id)

    mask = None
    if sample.loss_mask is not None:
        mask = _per_response_token("loss_mask", sample.loss_mask, length)
        _check_mask(mask)
    if sample.rollout_log_probs is not None:
        values = _per_response_token("rollout_log_probs", sample.rollout_log_probs, length)
        _check_log_probs(values, mask)
    _check_top_p(sample, vocab_size)
    if sample.rollout_vocab_size is not None:
        _check_vocab_size(
            sample.rollout_vocab_size, vocab_size, tokens[len(tokens) - length :], mask
        )


def _number(value: object) -> str:
    return "NaN" if isinstance(value, float) and math.isnan(value) else shown(value)


def _is_array(value: Any, kinds: str = "biuf") -> bool:
    """Whether this is one row of NumPy numbers of these kinds."""
    kind = getattr(getattr(value, "dtype", None), "kind", "?")
    return kind in kinds and getattr(value, "ndim", 0) == 1


def _list(field: str, value: Any) -> Any:
    if hasattr(value, "numpy") and not value.is_floating_point():  # a tensor
        value = value.numpy(force=True)
    if _is_array(value):
        return value
    values = plain(value)
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise InputError(f"{field} must be a list of numbers, not {shown(value)}")
    return values


def _per_response_token(field: str, value: object, length: int) -> Any:
    values = _list(field, value)
    if len(values) != length:
        raise InputError(
            f"{field} has {len(values)} entries, but response_length is {length}; "
            "it takes one for each response token"
        )
    return values


def _check_id(field: str, value: object) -> None:
    if not (_is_integer(value) or (isinstance(value, str) and value.strip())):
        raise InputError(f"{field} must be an integer or a name, not {_number(value)}")


def _check_integers(field: str, values: Sequence[Any]) -> None:
    if _is_array(values, "iu") or set(map(type, values)) <= {int}:
        return
    for at, value in enumerate(plain(values)):
        if not _is_integer(value):
            raise InputError(f"{field}[{at}] must be an integer, not {shown(value)}")


def _check_token_ids(field: str, ids: Any, vocab_size: int) -> None:
    _check_integers(field, ids)
    if not len(ids):
        return
    least, most = (ids.min(), ids.max()) if _is_array(ids) else (min(ids), max(ids))
    if least < 0 or most >= vocab_size:
        at = next(i for i, token in enumerate(ids) if not 0 <= token < vocab_size)
        raise InputError(
            f"{field}[{at}] is {shown(plain(ids[at]))}, outside the model's vocabulary "
            f"(0 to {vocab_size - 1})"
        )


def _check_mask(mask: Any) -> None:
    if _is_array(mask) and ((mask == 0) | (mask == 1)).all():
        return
    mask = plain(mask)
    if mask.count(0) + mask.count(1) != len(mask):
        at = next(i for i, value in enumerate(mask) if value not in (0, 1))
        raise InputError(f"loss_mask[{at}] must be 0 or 1, not {shown(mask[at])}")


def _check_log_probs(values: Any, mask: Any) -> None:
    if _is_array(values) and float(abs(values).max(initial=0)) <= FLOAT32_MAX:
        return
    if all_finite_floats(values := plain(values)):
        return
    for at, log_prob in enumerate(values):
        is_trained = mask is None or mask[at]
        if not (is_finite(log_prob) if is_trained else isinstance(log_prob, Real | None)):
            raise InputError(
                f"rollout_log_probs[{at}] must be a finite number, not {_number(log_prob)}"
            )


def _check_vocab_size(size: int, most: int, response: Any, mask: Any) -> None:
    if not _is_integer(size) or not 0 < size <= most:
        raise InputError(
            f"rollout_vocab_size must be an integer from 1 to the model's {most}, not {shown(size)}"
        )
    if _is_array(response) and response.max(initial=0) < size:
        return
    trained = response if mask is None else itertools.compress(response, mask)
    if (largest := max(trained, default=0)) >= size:
        raise InputError(
            f"the trained token {largest} cannot have been drawn with rollout_vocab_size {size}"
        )


def _check_top_p(sample: Sample, vocab_size: int) -> None:
    ids_field = "rollout_top_p_token_ids"
    field = "rollout_top_p_token_offsets"
    if (sample.rollout_top_p_token_ids is None) != (sample.rollout_top_p_token_offsets is None):
        raise InputError(f"{ids_field} and {field} go together, but only one is given")
    given = [sample.rollout_top_p_token_ids, sample.rollout_top_p_token_offsets]
    ids, offsets = (value.values if isinstance(value, RankLocal) else value for value in given)
    if ids is None:  # or another rank holds them, and checks them
        return
    ids = _list(ids_field, ids)
    _check_token_ids(ids_field, ids, vocab_size)
    offsets = _list(field, offsets)
    _check_integers(field, offsets)
    if len(offsets) != sample.response_length + 1:
        raise InputError(
            f"{field} has {len(offsets)} entries, but needs response_length + 1 = "
            f"{sample.response_length + 1}"
        )
    if _is_array(offsets):
        falls = (offsets[:-1] > offsets[1:]).any()
    else:
        falls = any(map(operator.gt, offsets, offsets[1:]))
    if offsets[0] != 0 or offsets[-1] != len(ids) or falls:
        raise InputError(
            f"{field} must go from 0 to {len(ids)}, the number of ids, and never fall; "
            f"it is {shown(plain(offsets))}"
        )
