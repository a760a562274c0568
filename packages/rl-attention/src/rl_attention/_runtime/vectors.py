# Generated from kernel_runtime/vectors.py by `make runtime`. Do not edit.
"""Vectors of floats as values in a kernel.

The kernel chooses the number of lanes, and LLVM spreads them over whatever registers there are. So
the order of a sum does not follow the processor's vector width.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from . import llvm


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(name=f"{dtype}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


#: `llvm.operation` for a result of the same type as the first argument.
same_type = llvm.operation(lambda first: first)
_to_scalar = llvm.operation(lambda first: first.dtype)


def _fold(b: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine the lower half of the lanes with the upper half, until one lane is left."""
    while half := x.type.count // 2:
        x = combine(*(llvm.shuffle(b, x, x, range(first, first + half)) for first in (0, half)))
    return b.extract_element(x, llvm.I32(0))


# The second operand of these three may also be a scalar.
add = same_type(lambda b, x, y: b.fadd(x, llvm.splat(b, y, x.type.count)))
subtract = same_type(lambda b, x, y: b.fsub(x, llvm.splat(b, y, x.type.count)))
multiply = same_type(lambda b, x, y: b.fmul(x, llvm.splat(b, y, x.type.count)))
fma = same_type(llvm.fma)
maximum = same_type(llvm.larger)
lane_sum = _to_scalar(lambda b, x: _fold(b, x, b.fadd))
lane_max = _to_scalar(lambda b, x: _fold(b, x, lambda low, high: llvm.larger(b, low, high)))
