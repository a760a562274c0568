"""The kernels of `portable`, which take each function from plain float64 arithmetic."""
