"""One training sample, and what makes a batch of them valid."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from rl_megatron._errors import InputError, shown

_FLOAT32_MAX = 3.4028234663852886e38


@dataclass(frozen=True)
class Sample:
    """A prompt, a response to it, and the response's reward.

    Attributes:
        tokens: The prompt's ids, then the response's.
        response_length: How many ids at the end are response. At least one must be prompt.
        reward: A finite number.
        group_index: Shared by the samples of one prompt.
        loss_mask: 1 for each response token to train on, else 0. `None` trains on all.
        rollout_id: Shared by samples cut from one rollout. `None` is a rollout of its own.
        rollout_log_probs: The sampler's log-probability of each response token.
        rollout_top_p_token_ids: The ids that top-p kept, for all response tokens end to end.
        rollout_top_p_token_offsets: `response_length + 1` positions in those ids: response token
            `i` was drawn from `ids[offsets[i]:offsets[i + 1]]`.
        rollout_vocab_size: The sampler drew only ids below this, so training normalises over
            them. `None` is the model's whole vocabulary.
    """

    tokens: Sequence[int]
    response_length: int
    reward: float
    group_index: int | str
    loss_mask: Sequence[int] | None = None
    rollout_id: int | str | None = None
    rollout_log_probs: Sequence[float] | None = None
    rollout_top_p_token_ids: Sequence[int] | None = None
    rollout_top_p_token_offsets: Sequence[int] | None = None
    rollout_vocab_size: int | None = None

    @classmethod
    def unscored(
        cls, tokens: Sequence[int], response_length: int, loss_mask: Sequence[int] | None = None
    ) -> "Sample":
        """A sample for a `Learner`, which reads no reward or group."""
        return cls(tokens, response_length, 0.0, 0, loss_mask)


def check_samples(samples: Iterable[Sample], *, vocab_size: int, max_length: int) -> None:
    """Raise `InputError`, naming the sample, unless the samples can make one update."""
    named = ((f"samples[{index}]", sample) for index, sample in enumerate(samples))
    if not list(checked(named, vocab_size=vocab_size, max_length=max_length)):
        raise InputError("there are no samples to train on")


def checked(
    named: Iterable[tuple[str, Sample]], *, vocab_size: int, max_length: int
) -> Iterator[tuple[str, Sample]]:
    """Pass on each sample that is valid, alone and beside those before it."""
    spellings: dict[tuple[str, str], tuple[int | str, str]] = {}
    groups: dict[int | str, tuple[int | str, str]] = {}
    for source, sample in named:
        try:
            _check_alone(sample, vocab_size, max_length)
            for field in ("group_index", "rollout_id"):
                if (value := getattr(sample, field)) is None:
                    continue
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
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        yield source, sample


def plain(value: Any) -> Any:
    """A NumPy or torch value as Python numbers and lists; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_finite(value: Any) -> bool:
    """Whether this is a number that stays finite in float32, as training holds it."""
    try:
        return isinstance(value, Real) and abs(float(value)) <= _FLOAT32_MAX
    except OverflowError:
        return False


def all_finite_floats(values: Sequence[Any]) -> bool:
    """A quick test that passes the usual list without a step in Python for each entry."""
    return set(map(type, values)) <= {float} and is_finite(sum(map(abs, values)))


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

    mask: Sequence[Any] = [1] * length
    if sample.loss_mask is not None:
        mask = _per_response_token("loss_mask", sample.loss_mask, length)
        if mask.count(0) + mask.count(1) != length:
            at = next(i for i, value in enumerate(mask) if value not in (0, 1))
            raise InputError(f"loss_mask[{at}] must be 0 or 1, not {shown(mask[at])}")
    if sample.rollout_log_probs is not None:
        _check_log_probs(sample.rollout_log_probs, mask)
    _check_top_p(sample, vocab_size)
    if sample.rollout_vocab_size is not None:
        _check_vocab_size(
            sample.rollout_vocab_size, vocab_size, tokens[len(tokens) - length :], mask
        )


def _number(value: object) -> str:
    return "NaN" if isinstance(value, float) and math.isnan(value) else shown(value)


def _list(field: str, value: object) -> Sequence[Any]:
    values = plain(value)
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise InputError(f"{field} must be a list of numbers, not {shown(value)}")
    return values


def _per_response_token(field: str, value: object, length: int) -> Sequence[Any]:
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
    if set(map(type, values)) <= {int}:
        return
    for at, value in enumerate(values):
        if not _is_integer(value):
            raise InputError(f"{field}[{at}] must be an integer, not {shown(value)}")


def _check_token_ids(field: str, ids: Sequence[Any], vocab_size: int) -> None:
    _check_integers(field, ids)
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        at = next(i for i, token in enumerate(ids) if not 0 <= token < vocab_size)
        raise InputError(
            f"{field}[{at}] is {shown(ids[at])}, outside the model's vocabulary "
            f"(0 to {vocab_size - 1})"
        )


def _check_log_probs(value: object, mask: Sequence[int]) -> None:
    values = _per_response_token("rollout_log_probs", value, len(mask))
    if all_finite_floats(values):
        return
    for at, log_prob in enumerate(values):
        if not (is_finite(log_prob) if mask[at] else isinstance(log_prob, Real)):
            raise InputError(
                f"rollout_log_probs[{at}] must be a finite number, not {_number(log_prob)}"
            )


def _check_vocab_size(size: int, most: int, response: Sequence[int], mask: Sequence[int]) -> None:
    if not _is_integer(size) or not 0 < size <= most:
        raise InputError(
            f"rollout_vocab_size must be an integer from 1 to the model's {most}, not {shown(size)}"
        )
    if (largest := max(itertools.compress(response, mask), default=0)) >= size:
        raise InputError(
            f"the trained token {largest} cannot have been drawn with rollout_vocab_size {size}"
        )


def _check_top_p(sample: Sample, vocab_size: int) -> None:
    ids_field, field = "rollout_top_p_token_ids", "rollout_top_p_token_offsets"
    if (sample.rollout_top_p_token_ids is None) != (sample.rollout_top_p_token_offsets is None):
        raise InputError(f"{ids_field} and {field} go together, but only one is given")
    if sample.rollout_top_p_token_ids is None:
        return
    ids = _list(ids_field, sample.rollout_top_p_token_ids)
    _check_token_ids(ids_field, ids, vocab_size)
    offsets = _list(field, sample.rollout_top_p_token_offsets)
    _check_integers(field, offsets)
    if len(offsets) != sample.response_length + 1:
        raise InputError(
            f"{field} has {len(offsets)} entries, but needs response_length + 1 = "
            f"{sample.response_length + 1}"
        )
    if offsets[0] != 0 or offsets[-1] != len(ids) or any(map(operator.gt, offsets, offsets[1:])):
        raise InputError(
            f"{field} must go from 0 to {len(ids)}, the number of ids, and never fall; "
            f"it is {shown(offsets)}"
        )
