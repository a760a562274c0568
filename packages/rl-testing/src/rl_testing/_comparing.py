"""Compares two values, and says where they first differ and by how many ulps."""

import math
from dataclasses import dataclass
from typing import Any

import torch

# (rtol, atol), as documented for `torch.testing.assert_close`. Other dtypes must be equal.
_DEFAULT_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Tolerance:
    exact: bool
    rtol: float | None
    atol: float | None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and self.exact:
                raise ValueError(f"exact=True compares bits, so it takes no {name}")
            if value is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and at least 0, not {value}")

    def for_dtype(self, dtype: torch.dtype) -> tuple[float, float]:
        if self.rtol is None and self.atol is None:
            return _DEFAULT_TOLERANCES.get(dtype, (0.0, 0.0))
        return self.rtol or 0.0, self.atol or 0.0


def describe_difference(value: Any, reference: Any, tolerance: Tolerance) -> str | None:
    """Return None if the two agree."""
    got, want = _as_tensor(value), _as_tensor(reference)
    if got is None or want is None:
        agree = got is None and want is None and value == reference
        return None if agree else f"{value!r} against {reference!r}"
    if got.dtype != want.dtype:
        return f"dtype {got.dtype} against {want.dtype}"
    if got.shape != want.shape:
        return f"shape {list(got.shape)} against {list(want.shape)}"
    if got.is_complex():  # The last index is then 0 for the real part, and 1 for the imaginary.
        got, want = torch.view_as_real(got), torch.view_as_real(want)
    if tolerance.exact or not got.is_floating_point():
        differs = _bits(got) != _bits(want)
        how = "in their bits" if tolerance.exact else "at all"
    else:
        rtol, atol = tolerance.for_dtype(got.dtype)
        differs = ~torch.isclose(got.double(), want.double(), rtol=rtol, atol=atol)
        how = f"beyond rtol={rtol:g}, atol={atol:g}"
    if not differs.any():
        return None
    first = differs.flatten().byte().argmax()
    index = tuple(int(i) for i in torch.unravel_index(first, got.shape)) if got.ndim else ()
    a, b = got[index], want[index]
    return (
        f"first at index {list(index)}, {a.item()!r} against {b.item()!r}, {_distance(a, b)}; "
        f"{int(differs.sum())} of {differs.numel()} {str(got.dtype).removeprefix('torch.')} "
        f"elements differ {how}"
    )


def _as_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().to_dense().resolve_conj().resolve_neg()
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    if isinstance(value, complex):
        return torch.tensor(value, dtype=torch.complex128)
    if hasattr(value, "__array__"):
        return torch.from_numpy(value.__array__().copy())
    return None


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])


def _distance(a: torch.Tensor, b: torch.Tensor) -> str:
    if not a.is_floating_point():
        ulps = abs(int(a.item()) - int(b.item()))
    elif math.isnan(a.item()) or math.isnan(b.item()):
        return "and NaN has no distance in ulps"
    else:
        ulps = abs(_steps_from_zero(a) - _steps_from_zero(b))
    return f"{ulps} ulp{'' if ulps == 1 else 's'} apart"


def _steps_from_zero(x: torch.Tensor) -> int:
    """Floats are stored as sign and magnitude, and the magnitude counts representable values."""
    word = int(_bits(x))
    magnitude = word & ((1 << (8 * x.element_size() - 1)) - 1)
    return -magnitude if word < 0 else magnitude
