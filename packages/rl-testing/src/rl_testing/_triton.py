"""Making Triton's interpreter round as a GPU does, so that tests can compare bits."""

from typing import Any


def round_as_a_gpu() -> None:
    """For the rest of this process, fuse float32 multiply-adds, and take products as their chains.

    The interpreter's own `fma` rounds twice, and its product is BLAS's, in any order. It also
    truncates to bfloat16, and multiplies that type's bits as integers. A product of bfloat16 now
    has the right value, though a tensor core adds in an order of its own.
    """
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    @np.errstate(all="ignore")
    def fused(x: Any, y: Any, z: Any) -> Any:
        product = x.astype(np.float64) * y  # exact: there is room for two float32 significands
        total = product + z
        part = total - product
        error = (product - (total - part)) + (z - part)
        # An inexact sum moves to its odd neighbour, so the second rounding meets no false tie.
        moves = (abs(error) > 0) & (total.view(np.int64) & 1 == 0)
        return np.where(moves, np.nextafter(total, error * np.inf), total).astype(np.float32)

    def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
        return TensorHandle(fused(x.data, y.data, z.data), z.dtype.scalar)

    def values(x: Any) -> Any:
        is_bits = x.dtype.scalar == tl.bfloat16
        return (x.data.astype(np.uint32) << 16).view(np.float32) if is_bits else x.data

    def cast(builder: Any, x: Any, to: Any, other: Any = InterpreterBuilder.cast_impl) -> Any:
        if (x.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            return TensorHandle(values(x), tl.float32)
        if (x.dtype.scalar, to.scalar) != (tl.float32, tl.bfloat16):
            return other(builder, x, to)
        bits = x.data.view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # a tie goes to the even neighbour
        rounded = np.where(np.isnan(x.data), 0x7FFF, nearest)
        return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)

    def dot(_: Any, a: Any, b: Any, total: Any, *options: Any) -> Any:
        left, right = values(a), values(b)
        sums = total.data
        for k in np.flatnonzero(left.any(0) | right.any(1)):  # padding changes nothing
            sums = fused(left[:, k, None], right[k], sums)
        return TensorHandle(sums, total.dtype.scalar)

    def binary(builder: Any, *operands: Any, other: Any = InterpreterBuilder.binary_op) -> Any:
        # A comparison keeps its operands' type, which Triton 3.9 then refuses in a mask.
        result = other(builder, *operands)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    InterpreterBuilder.binary_op = binary
    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.create_fma = fma
    InterpreterBuilder.create_dot = dot
