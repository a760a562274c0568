"""Making Triton's interpreter round as a GPU does, so that tests can compare bits."""

from typing import Any


def round_as_a_gpu() -> None:
    """For the rest of this process, fuse float32 multiply-adds, and take products as their chains.

    The interpreter's own `fma` rounds twice, and its product is BLAS's, in any order.
    """
    import numpy as np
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

    def dot(_: Any, a: Any, b: Any, total: Any, *options: Any) -> Any:
        sums = total.data
        for k in np.flatnonzero(a.data.any(0) | b.data.any(1)):  # padding changes nothing
            sums = fused(a.data[:, k, None], b.data[k], sums)
        return TensorHandle(sums, total.dtype.scalar)

    InterpreterBuilder.create_fma = fma
    InterpreterBuilder.create_dot = dot
