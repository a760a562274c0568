"""Find one row of each shape in a large file, so that only those need a full check.

A row's shape is all but its words and numbers: its keys, their types, which are blank, and the
roles and marks of its messages. Rows of one shape pass or fail nearly every check together.
"""

import json
import re
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Any

from rl_envs._files.columns import canonical
from rl_envs._files.rows import Rows

_BATCH = 8192
_THREADS = 3
_BY_VALUE = {"role", "from", "weight", "step_loss_mask", "loss_mask", "train", "training"}
_JSON_START = r"^\s*[\[{]"
_MIX = 0x1E3779B97F4A7C15  # Odd, so multiplying by it loses no bit.

SURROGATE = re.compile("[\ud800-\udfff]")


def first_of_each_shape(rows: Rows) -> list[int]:
    firsts: dict[Hashable, int] = {}
    for index in _candidates(rows):
        try:
            firsts.setdefault(_shape(rows[index][1]), index)
        except RecursionError:  # The full check will refuse it.
            firsts[index] = index
    return list(firsts.values())


def _shape(value: Any, name: str = "") -> Hashable:
    if isinstance(value, dict):
        return tuple((key, _shape(item, key)) for key, item in value.items())
    if isinstance(value, list):
        shapes = tuple(map(_shape, value))  # Order matters among messages, and not among numbers.
        return shapes if value and isinstance(value[0], dict) else frozenset(shapes)
    if canonical(name) in _BY_VALUE:
        return repr(value)
    if not isinstance(value, str):
        return type(value).__name__, value != value  # NaN is how data frames write a gap.
    if re.match(_JSON_START, value):
        with suppress(ValueError):
            return "JSON", _shape(json.loads(value))
        return "not JSON", value.lstrip()[:2]
    return not value.strip(), bool(SURROGATE.search(value))


def _candidates(rows: Rows) -> list[int]:
    """Every row but those that Arrow, ten times faster than Python, shows to repeat a shape."""
    import numpy

    def of_batch(start: int) -> Iterable[int]:
        stop = min(start + _BATCH, len(rows))
        if (table := rows.in_arrow(start, stop)) is None:
            return range(start, stop)
        codes = _shape_codes(table.to_struct_array().combine_chunks())
        return sorted((start + numpy.unique(codes, return_index=True)[1]).tolist())

    # Arrow and NumPy let other threads run while they work.
    with ThreadPoolExecutor(_THREADS) as threads:
        return [*chain.from_iterable(threads.map(of_batch, range(0, len(rows), _BATCH)))]


def _shape_codes(values: Any, name: str = "") -> Any:
    """For each value of an Arrow array a hash, which differs wherever `_shape` would."""
    import numpy
    from pyarrow import compute, types

    kind = values.type
    if types.is_dictionary(kind):
        return _shape_codes(values.dictionary_decode(), name)
    codes = numpy.zeros(len(values), numpy.int64)
    if types.is_struct(kind):
        for field, column in zip(kind, values.flatten(), strict=True):
            codes = _mixed(codes + _shape_codes(column, field.name))
    elif types.is_list(kind) or types.is_large_list(kind):
        lengths = compute.list_value_length(values).fill_null(0).to_numpy()
        ends = lengths.cumsum()
        items = _shape_codes(values.flatten())
        places = numpy.arange(len(items)) - numpy.repeat(ends - lengths, lengths)
        sums = numpy.concatenate([[0], _mixed(_mixed(items) + places).cumsum()])
        codes = sums[ends] - sums[ends - lengths]
    elif canonical(name) in _BY_VALUE and not (types.is_null(kind) or types.is_nested(kind)):
        codes += values.dictionary_encode().indices.fill_null(0).to_numpy()
    elif types.is_string(kind) or types.is_large_string(kind):
        text = compute.utf8_ltrim_whitespace(values.fill_null(""))
        is_json = compute.match_substring_regex(text, _JSON_START).to_numpy(zero_copy_only=False)
        # JSON inside text has a shape that only Python sees, so each such row gets its own code.
        is_blank = compute.binary_length(text).to_numpy() == 0
        codes = numpy.where(is_json, numpy.arange(len(values)) + 2, is_blank)
    is_null = values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    return numpy.where(is_null, -1, codes)


def _mixed(codes: Any) -> Any:
    codes = (codes + 2) * _MIX
    return codes ^ (codes >> 29)
