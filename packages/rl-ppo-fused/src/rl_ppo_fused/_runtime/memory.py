# Generated from kernel_runtime/memory.py by `make runtime`. Do not edit.
"""Raw memory and bits, for kernels to use. An address is a plain integer."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .llvm import I8, I64, operation, pointer


def accessors(number: Any, element: Any) -> tuple[Any, Any]:
    """`get(address, index)` and `set(address, index, value)`, for a numba type and its LLVM one."""

    def get(b: Any, address: Any, index: Any) -> Any:
        return b.load(b.gep(pointer(b, address, element), [index]))

    def put(b: Any, address: Any, index: Any, value: Any) -> None:
        b.store(value, b.gep(pointer(b, address, element), [index]))

    return operation(number)(get), operation(types.void, types.int64, types.int64, number)(put)


get_int, set_int = accessors(types.int64, I64)


@operation(types.int64)
def claim(b: Any, address: Any, index: Any) -> Any:
    """Add 1 to the int64 at `index`, which threads share, and return what it held before."""
    # It orders no other memory: a task's inputs were written before the threads started.
    return b.atomic_rmw("add", b.gep(pointer(b, address, I64), [index]), I64(1), "monotonic")


@operation()
def copy_bytes(b: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(b, pointer(b, target, I8), pointer(b, source, I8), count, 1)


@intrinsic
def reinterpret(_: Any, number: Any) -> Any:
    """A float's bits as a signed integer of the same width, or the reverse."""
    pairs = [(types.float32, types.int32), (types.float64, types.int64)]
    result = dict(pairs + [pair[::-1] for pair in pairs])[number]
    return result(number), lambda c, b, _, given: b.bitcast(given[0], c.get_value_type(result))
