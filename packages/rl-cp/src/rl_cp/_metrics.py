"""Logged numbers that merge exactly over micro-batches and ranks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from ._exact import accumulate_each, carry, to_fraction
from ._inputs import mask_problem

Values: TypeAlias = Tensor | Sequence[float] | float


class _MetricState(NamedTuple):
    """One metric's state on one device of one rank, as plain Python data."""

    name: str
    kind: str
    state: list[Any]


class Metrics:
    """Collects a step's metrics on each rank; `reduce` merges them.

    Each recording method takes a tensor of any shape, a list or a number, and may be called any
    number of times with one name. Entries whose `mask` is 0 are not read. Recording neither
    communicates nor waits for the device, and keeps no autograd graph.

    Sums are kept as integers and rounded once, in `reduce`. So a result's bits depend only on the
    values recorded, not on their order or their ranks. To keep that, record the tokens' values and
    not a sum that you made of them, and record a value that several ranks hold on only one.
    """

    def __init__(self) -> None:
        self._kinds: dict[str, str] = {}
        self._states: dict[tuple[str, torch.device], Tensor] = {}

    def sum(self, name: str, values: Values, *, mask: Tensor | None = None) -> None:
        """Report the sum. For any average of `token_weights`, pass `weights * values`."""
        self._add(name, "sum", *_flatten(name, values, mask))

    def mean(
        self,
        name: str,
        values: Values,
        *,
        mask: Tensor | None = None,
        count: Tensor | float | None = None,
    ) -> None:
        """Report total sum / total count. `count` replaces the number of values in this call."""
        terms, found = _flatten(name, values, mask)
        if isinstance(count, Tensor):
            if count.numel() != 1:
                raise ValueError(f"metric {name!r}: count has shape {list(count.shape)}")
            found = count.detach().to(found).reshape(1)
        elif count is not None:
            found.fill_(count)
        self._add(name, "mean", terms, found)

    def std(
        self, name: str, values: Values, *, mask: Tensor | None = None, unbiased: bool = True
    ) -> None:
        """Report the standard deviation of all values; that of a single value is 0."""
        terms, count = _flatten(name, values, mask)
        squares = terms * terms  # exact for float32 and narrower
        if getattr(values, "dtype", None) not in (torch.float32, torch.bfloat16, torch.float16):
            # Split into halves of 26 bits, whose products are exact too.
            scaled = terms * (2**27 + 1)
            high = scaled - (scaled - terms)
            low = terms - high
            squares = torch.cat([high * high, 2 * high * low, low * low])
        self._add(name, "std" if unbiased else "biased std", terms, count, squares)

    def min(self, name: str, values: Values, *, mask: Tensor | None = None) -> None:
        """Report the least value, or NaN if any is NaN."""
        terms, count = _flatten(name, values, mask, fill=math.inf)
        self._update_max(name, "min", -terms, count)

    def max(self, name: str, values: Values, *, mask: Tensor | None = None) -> None:
        """Report the greatest value, or NaN if any is NaN."""
        self._update_max(name, "max", *_flatten(name, values, mask, fill=-math.inf))

    def reduce(self, group: dist.ProcessGroup | None, *, empty: float = 0.0) -> dict[str, float]:
        """Every metric that any rank of `group` recorded, sorted by name, the same on each rank.

        `None` means this process alone. It is one `all_gather_object`, whatever was recorded, and
        clears nothing. A mean, deviation, minimum or maximum of no values is reported as `empty`.
        """
        parts = [
            _MetricState(name, self._kinds[name], state.tolist())
            for (name, _), state in self._states.items()
        ]
        # A gather of objects, not an all-reduce: the ranks need not have recorded the same names.
        if group is not None and dist.get_world_size(group) > 1:
            gathered: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(gathered, parts, group=group)
            parts = [part for rank in gathered for part in rank]
        by_name = defaultdict(list)
        for part in parts:
            by_name[part.name].append(part)
        return {name: _merge(by_name[name], empty) for name in sorted(by_name)}

    def _add(self, name: str, kind: str, *rows: Tensor) -> None:
        """Add to the metric's running sums: of values, of counts and perhaps of squares."""
        key = self._register(name, kind, rows[0])
        self._states[key] = carry(accumulate_each(rows) + self._states.get(key, 0))

    def _update_max(self, name: str, kind: str, terms: Tensor, count: Tensor) -> None:
        key = self._register(name, kind, terms)
        # The padding gives an empty tensor a maximum. A minimum is kept as that of the negatives.
        peak = torch.nn.functional.pad(terms, (0, 1), value=-math.inf).amax(0, keepdim=True)
        state = torch.cat([peak, count])
        self._states[key] = state.maximum(self._states.get(key, state))

    def _register(self, name: str, kind: str, terms: Tensor) -> tuple[str, torch.device]:
        if not isinstance(name, str):
            raise TypeError(f"a metric's name is a string, not {name!r}")
        _one_kind(name, {kind, self._kinds.setdefault(name, kind)})
        return name, terms.device


def _flatten(
    name: str, values: Values, mask: Tensor | None, fill: float = 0
) -> tuple[Tensor, Tensor]:
    """The values as a float64 row with `fill` where masked, and the count of the others."""
    try:
        terms = torch.as_tensor(values, dtype=torch.float64).detach()
    except (TypeError, ValueError) as error:
        raise TypeError(f"metric {name!r} must be numbers: {error}") from None
    if problem := mask_problem(terms, mask):
        raise ValueError(f"metric {name!r}: {problem}")
    if mask is None:
        return terms.flatten(), terms.new_full((1,), terms.numel())
    keep = mask.to(terms.device, torch.bool)
    return torch.where(keep, terms, fill).flatten(), keep.count_nonzero().double().view(1)


def _one_kind(name: str, kinds: set[str]) -> str:
    if len(kinds) > 1:
        raise ValueError(f"metric {name!r} is recorded as both {' and '.join(sorted(kinds))}")
    return kinds.pop()


def _merge(parts: list[_MetricState], empty: float) -> float:
    kind = _one_kind(parts[0].name, {part.kind for part in parts})
    by_row = list(zip(*(part.state for part in parts), strict=True))
    if kind in ("min", "max"):
        peaks, counts = by_row
        if any(map(math.isnan, peaks)):
            return math.nan
        # Adding 0.0 settles the tie between 0.0 and -0.0.
        return (max(peaks) if kind == "max" else -max(peaks)) + 0.0 if any(counts) else empty
    total, count, *squares = (
        to_fraction([sum(cell) for cell in zip(*row, strict=True)]) for row in by_row
    )
    if kind == "sum":
        return _rounded(total)
    if count == 0:
        return empty
    if kind == "mean":
        return _rounded(total / count)
    if isinstance(total, float) or isinstance(squares[0], float):
        return math.nan
    # E[x²] - E[x]² is safe here, because fractions do not round.
    divisor = max(count - (kind == "std"), 1)
    return math.sqrt(max(_rounded((squares[0] - total * total / count) / divisor), 0.0))


def _rounded(value: Fraction | float) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
