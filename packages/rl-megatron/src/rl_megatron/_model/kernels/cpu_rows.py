"""Writing a CPU kernel over rows: `row_kernel`, and the helpers that such kernels share.

LLVM vectorises the loops. Without `fastmath` it neither reorders nor fuses, so a loop's tail is
rounded as its body, and one processor rounds as another.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic, overload
from numba.np.arrayobj import populate_array
from numpy import float32, int32, ndarray
from torch import Tensor

# rl-megatron always comes with rl-ppo-fused, so it needs no copy of the kernel runtime.
from rl_ppo_fused._runtime import jit, llvm, threads
from rl_ppo_fused._runtime.exp import clamped_exp
from rl_ppo_fused._runtime.memory import claim, get_int, reinterpret

#: Decorates a function that only row kernels call.
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, forceinline=True, _nrt=True)
# `_nrt` lets these allocate. They would otherwise inherit the ban from the threads' entry.
_compiled = numba.njit(error_model="numpy", no_cpython_wrapper=True, _nrt=True)

# Below this many elements, another thread costs more than it saves.
_LEAST_SHARED = 1 << 14
# A job's first words. Each tensor's address and size follow, and then the numbers.
_CLAIMED, _ROWS, _SHARE, _TENSORS = range(4)
_ELEMENTS = {
    torch.float32: numba.float32,
    torch.float64: numba.float64,
    torch.bfloat16: numba.uint16,  # NumPy has no bfloat16, so it goes as its bits
    torch.int64: numba.int64,
    torch.int32: numba.int32,
    torch.uint8: numba.uint8,
    torch.bool: numba.uint8,
}


class RowKernel:
    """A function of `(first, end, *arrays, *numbers)` that computes the rows from first to end.

    It gets each tensor as a flat array, and is compiled when it is first called with some dtypes.
    The threads enter it without Python, so a decoding step can record the call.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._entries: dict[tuple[Any, ...], tuple[Any, struct.Struct, Any]] = {}

    def __call__(
        self, rows: int, tensors: Sequence[Tensor], *numbers: float, work: int | None = None
    ) -> None:
        """Outputs must be contiguous. `work` counts elements, by default the first tensor's."""
        tensors = [x.contiguous() for x in tensors]
        threads.run(*self.prepare(rows, tensors, *numbers, work=work))

    def prepare(
        self, rows: int, tensors: Sequence[Tensor], *numbers: float, work: int | None = None
    ) -> tuple[Any, Any, int]:
        """The arguments for `threads.run`. All tensors must be contiguous."""
        dtypes = tuple(x.dtype for x in tensors)
        formats = "".join("q" if hasattr(number, "__index__") else "d" for number in numbers)
        if (dtypes, formats) not in self._entries:
            self._entries[dtypes, formats] = self._compile(dtypes, formats)
        entry, layout, words = self._entries[dtypes, formats]
        work = tensors[0].numel() if work is None else work
        wanted = min(rows, torch.get_num_threads()) if work >= _LEAST_SHARED else 1
        arrays = [word for x in tensors for word in (x.data_ptr(), x.numel())]
        share = max(1, -(-rows // max(wanted, 1)))
        job = words.from_buffer_copy(layout.pack(0, rows, share, *arrays, *numbers))
        return entry, job, wanted

    def _compile(self, dtypes: Sequence[torch.dtype], formats: str) -> Any:
        function = self._function
        arrays = [numba.types.Array(_ELEMENTS[dtype], 1, "C") for dtype in dtypes]
        numbers = [numba.int64 if kind == "q" else numba.float64 for kind in formats]
        names = {
            "_rows_function": _compiled(function),
            "_read_arguments": _reader(arrays, numbers),
        }
        # A closure over these two would be part of the cache's key, and differ in every process.
        # So they are the globals of a copy, whose name and module say what it was made from.
        name = "_".join([function.__name__, *(str(array.dtype) for array in arrays), formats])
        entry = FunctionType(_take_shares.__code__, globals() | names, name)
        entry.__module__ = function.__module__
        count = _TENSORS + 2 * len(arrays)
        layout = struct.Struct(f"{count}q{formats}")
        return jit.native_kernel(entry), layout, ctypes.c_int64 * (count + len(formats))


row_kernel = RowKernel
_rows_function: Any = None
_read_arguments: Any = None


def _take_shares(job: int) -> None:
    rows = get_int(job, _ROWS)
    share = get_int(job, _SHARE)
    while True:
        first = claim(job, _CLAIMED) * share
        if first >= rows:
            return
        _rows_function(first, min(first + share, rows), *_read_arguments(job))


def _reader(arrays: list[Any], numbers: list[Any]) -> Any:
    """What makes a kernel's arguments from its job."""
    kinds = numba.types.Tuple([*arrays, *numbers])

    def generate(context: Any, b: Any, _: Any, given: Any) -> Any:
        offsets = iter(range(8 * _TENSORS, 1 << 20, 8))
        values = []
        for kind in arrays:
            array = context.make_array(kind)(context, b)
            data = llvm.read(b, given[0], array.data.type, next(offsets))
            size = llvm.read(b, given[0], llvm.I64, next(offsets))
            item = llvm.I64(kind.dtype.bitwidth // 8)
            populate_array(array, data, [size], [item], item, meminfo=None)
            values.append(array._getvalue())  # noqa: SLF001 (numba's)
        for kind in numbers:
            values.append(llvm.read(b, given[0], context.get_value_type(kind), next(offsets)))
        return context.make_tuple(b, kinds, values)

    return intrinsic(lambda _, job: (kinds(numba.int64), generate))


def wide(stored: Any) -> Any:
    """An array's element as float32. bfloat16 is stored as its bits."""


def narrow(value: Any, like: Any) -> Any:
    """A float32 as an element of the array `like`, rounded to the nearest."""


@overload(wide)
def _wide_by_type(stored: Any) -> Any:
    def from_bits(stored: Any) -> Any:
        return reinterpret(int32(int32(stored) << 16))

    def unchanged(stored: Any) -> Any:
        return stored

    return from_bits if stored == numba.uint16 else unchanged


@overload(narrow)
def _narrow_by_type(value: Any, like: Any) -> Any:
    def to_bits(value: Any, like: Any) -> Any:
        bits = reinterpret(value)
        # Ties go to even. The carry could turn a NaN into infinity, so NaN is set apart.
        rounded = int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return np.uint16(rounded if value == value else 0x7FC0)

    def unchanged(value: Any, like: Any) -> Any:
        return value

    return to_bits if like.dtype == numba.uint16 else unchanged


@helper
def row_of(x: ndarray, row: int, width: int) -> ndarray:
    return x[row * width : (row + 1) * width]


@helper
def dot_scratch(width: int) -> ndarray:
    """Room for half of the power of two that `dot` pads a row to."""
    half = 1
    while 2 * half < width:
        half *= 2
    return np.empty(half, float32)


@numba.njit(error_model="numpy", no_cpython_wrapper=True, _nrt=False)
def dot(x: ndarray, y: ndarray, sums: ndarray) -> float32:
    """Adds the upper half of the products to the lower, in turn: one order at any vector width."""
    # Unsigned, or numba's check for a negative index would keep the loops from being vectorised.
    half = np.uint64(len(sums))
    for i in range(half):
        sums[i] = wide(x[i]) * wide(y[i])
    for i in range(np.uint64(len(x)) - half):
        sums[i] += wide(x[half + i]) * wide(y[half + i])
    while half > 1:
        half >>= np.uint64(1)
        for i in range(half):
            sums[i] += sums[half + i]
    return sums[0] + float32(0)  # -0 becomes 0, as it would if the padding were added


@helper
def sigmoid(x: float32) -> float32:
    e = clamped_exp(-abs(x))
    return (e if x < 0 else float32(1)) / (e + float32(1))
