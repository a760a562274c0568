"""torch's commonest operators as native calls with the same bits. Others replay through torch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_megatron._model.recording import cpu_elements as elements
from rl_megatron._model.recording import cpu_routing
from rl_megatron._model.recording.cpu_calls import NativeCall
from rl_megatron._model.recording.cpu_elements import FLOATS, elementwise

Calls = list[NativeCall | None]
# These give the same values whatever is in their tensors.
_CONSTANTS = {"arange", "full", "ones", "scalar_tensor", "zero", "zeros"}
_CONSTANTS |= {form.format(x) for x in ("full", "ones", "zeros") for form in ("new_{}", "{}_like")}
_CASTS = {(torch.int64, torch.float32), (torch.float64, torch.int64)}
_MOST_FOLDED = 64  # rows, since each is a call
_ARITHMETIC = {
    "add": (elements.ADD, elements.ADD_INTEGERS),
    "sub": (elements.SUBTRACT, elements.SUBTRACT_INTEGERS),
    "mul": (elements.MULTIPLY, None),
    "div": (elements.DIVIDE, None),
}


def native_calls(
    func: Any, args: Any, kwargs: dict[str, Any], out: Any, fault: Tensor
) -> list[NativeCall] | None:
    """The calls that put the operator's result in `out`, if we have them.

    A call that meets an index out of range sets `fault`.
    """
    name = func.__name__.partition(".")[0].strip("_")
    calls: Calls = [None]
    if name in _FOLDS and not kwargs and _is_short_stack(*args):
        calls = _FOLDS[name](out, args[0])
    elif func.__name__ in cpu_routing.TRANSLATIONS and (name == "sort" or not kwargs):
        calls = _routing(func, args, kwargs, out, fault)
    elif not isinstance(out, Tensor) or out.is_complex() or "out" in kwargs:
        return None
    elif name in _CONSTANTS and not any(isinstance(x, Tensor) for x in args[1:]):
        calls = [_constant(out, out.clone())]
    elif name in _ARITHMETIC and len(args) == 2 and not kwargs:
        calls = [_arithmetic(name, out, *args)]
    elif name in ("index", "index_select"):
        calls = [_pick_rows(out, fault, *args)]
    elif name in _TRANSLATIONS:
        calls = _TRANSLATIONS[name](out, *args)
    found = [call for call in calls if call is not None]
    return found if len(found) == len(calls) else None


def copy(out: Tensor, x: Tensor) -> NativeCall | None:
    if x.is_neg():
        return None
    if x.dtype == out.dtype:
        return elementwise(elements.COPY, out, x)
    are_floats = x.dtype in FLOATS and out.dtype in FLOATS
    is_covered = are_floats or (x.dtype, out.dtype) in _CASTS
    return elementwise(elements.CONVERT, out, x) if is_covered else None


def _routing(func: Any, args: Any, kwargs: dict[str, Any], out: Any, fault: Tensor) -> Calls:
    x, *rest = args
    calls: Calls = []
    if not x.is_contiguous() and x is not out:
        dense = x.contiguous()
        call = copy(dense, x)
        calls.append(call and call._replace(keep=dense))
        x = dense
    return [*calls, cpu_routing.TRANSLATIONS[func.__name__](fault, out, x, *rest, **kwargs)]


def _with_number(
    kind: int, out: Tensor, x: Tensor, number: Any, dtype: torch.dtype
) -> NativeCall | None:
    constant = torch.tensor(number, dtype=dtype)
    call = elementwise(kind, out, x, constant)
    return call and call._replace(keep=constant)


def _arithmetic(name: str, out: Tensor, x: Any, y: Any) -> NativeCall | None:
    on_floats, on_integers = _ARITHMETIC[name]
    if not isinstance(x, Tensor):
        return None
    if on_integers is not None and out.dtype == torch.int64:
        return _on_integers(on_integers, out, x, y)
    if x.dtype not in FLOATS or out.dtype not in FLOATS:
        return None
    if isinstance(y, Tensor):
        # torch may first round a tensor without axes to the other's dtype.
        is_plain = x.dtype == y.dtype or (y.dtype in FLOATS and x.dim() and y.dim())
        return elementwise(on_floats, out, x, y) if is_plain else None
    # torch multiplies bfloat16 by a float32 number, but rounds one that it adds.
    is_wide = x.dtype == torch.bfloat16 and name in ("mul", "div")
    return _with_number(on_floats, out, x, y, torch.float32 if is_wide else x.dtype)


def _on_integers(kind: int, out: Tensor, x: Tensor, y: Any) -> NativeCall | None:
    if x.dtype != torch.int64:
        return None
    if isinstance(y, Tensor):
        return elementwise(kind, out, x, y) if y.dtype == torch.int64 else None
    return _with_number(kind, out, x, y, torch.int64) if type(y) is int else None


def _pick_rows(out: Tensor, fault: Tensor, table: Tensor, *how: Any) -> NativeCall | None:
    match how:
        case (0, Tensor() as picks):  # `index_select`
            wraps = False
        case ([Tensor() as picks],):  # `table[picks]`
            wraps = True
        case _:
            return None
    is_dense = picks.is_contiguous() and out.is_contiguous() and out.numel()
    if picks.dtype != torch.int64 or not is_dense or table.dim() not in (1, 2):
        return None
    table = table if table.dim() == 2 else table[:, None]
    return elements.pick_rows(out.view(picks.numel(), -1), table, picks, wraps, fault)


def _cat(out: Tensor, parts: list[Tensor], axis: int = 0) -> Calls:
    parts = [part for part in parts if part.dim() == out.dim()]  # torch lets `[]` join any shape
    places = out.split([part.shape[axis] for part in parts], axis)
    return list(map(copy, places, parts))


def _pad(out: Tensor, x: Tensor, pads: list[int], value: float = 0) -> Calls:
    if min(pads, default=0) < 0:
        return [None]
    inside = out
    for axis, before in enumerate(pads[::2], 1):
        inside = inside.narrow(-axis, before, x.shape[-axis])
    return [_constant(out, torch.full((), value, dtype=out.dtype)), copy(inside, x)]


def _constant(out: Tensor, values: Tensor) -> NativeCall | None:
    call = copy(out, values)
    return call and call._replace(keep=values)


def _clamp(out: Tensor, x: Tensor, least: Any = None, most: Any = None) -> Calls:
    if x.dtype not in FLOATS:
        return [
            _on_integers(elements.AT_LEAST, out, x, least),
            _on_integers(elements.AT_MOST, out, out, most),
        ]
    if isinstance(least, Tensor) or isinstance(most, Tensor):
        return [None]
    return [
        _with_number(elements.LARGER, out, x, -math.inf if least is None else least, x.dtype),
        _with_number(elements.SMALLER, out, out, math.inf if most is None else most, x.dtype),
    ]


def _relu(out: Tensor, x: Tensor) -> Calls:
    return [_with_number(elements.LARGER, out, x, 0, x.dtype) if x.dtype in FLOATS else None]


def _reciprocal(out: Tensor, x: Tensor) -> Calls:
    one = x.new_ones(())
    call = elementwise(elements.DIVIDE, out, one, x) if x.dtype in FLOATS else None
    return [call and call._replace(keep=one)]


def _repeat(out: Tensor, x: Tensor, counts: list[int]) -> Calls:
    if len(counts) != x.dim() or not out.is_contiguous():
        return [None]
    # Each axis becomes two: which copy, and the place in it.
    pairs = [size for pair in zip(counts, x.shape, strict=True) for size in pair]
    return [copy(out.view(pairs), x[(None, slice(None)) * x.dim()])]


def _is_short_stack(x: Tensor, axes: Any = None, *rest: Any) -> bool:
    """Whether it is to be reduced over a few rows, as the parts of a draw's softmax are."""
    # torch adds narrower floats in float64, and does not round between two of them.
    is_plain = x.dtype == torch.float64 and axes in (0, [0]) and not rest
    return is_plain and x.dim() > 0 and 0 < len(x) <= _MOST_FOLDED


def _largest_row(out: Tensor, x: Tensor) -> Calls:
    return [copy(out, x[0]), *(elementwise(elements.LARGER, out, out, row) for row in x[1:])]


def _running_sums(out: Tensor, x: Tensor) -> Calls:
    later = (elementwise(elements.ADD, out[at], out[at - 1], x[at]) for at in range(1, len(x)))
    return [_with_number(elements.ADD, out[0], x[0], 0, x.dtype), *later]


def _masked_fill(out: Tensor, x: Tensor, mask: Tensor, value: Any) -> Calls:
    is_zero = repr(value) in ("0", "0.0")  # and not -0.0
    return [elementwise(elements.ZERO_WHERE, out, x, mask) if is_zero else None]


_FOLDS = {"amax": _largest_row, "cumsum": _running_sums}
_TRANSLATIONS: dict[str, Callable[..., Calls]] = {
    "cat": _cat,
    "clamp": _clamp,
    "clone": lambda out, x: [copy(out, x)],
    "constant_pad_nd": _pad,
    "copy": lambda out, _, x, *__: [copy(out, x) if isinstance(x, Tensor) else None],
    "masked_fill": _masked_fill,
    "ne": lambda out, x, y: [_on_integers(elements.DIFFERS, out, x, y)],
    "neg": lambda out, x: [_arithmetic("mul", out, x, -1.0)],
    "reciprocal": _reciprocal,
    "relu": _relu,
    "repeat": _repeat,
    "stack": lambda out, parts, axis=0: list(map(copy, out.unbind(axis), parts)),
    "to_copy": lambda out, x: [copy(out, x)],
}
