"""Products of many matrices in one call, each with its own run of tokens, as experts have."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from .._bins.formats import Bins
from .._runtime.threads import recorder
from . import api
from .deferred import Deferred, opened


def grouped_matmul(
    a: Tensor,
    b: Tensor | Deferred,
    bounds: Tensor,
    *,
    dtype: torch.dtype = torch.float32,
    paired: bool = False,
) -> Tensor:
    """Rows `bounds[g]` to `bounds[g + 1]` of `a` times `b[g]`, with the bits of `matmul`.

    Autograd does not see it. The gradient of `a` is `grouped_matmul(grad, b.mT, bounds)`, and
    `add_grouped_products` gives that of `b`.

    Args:
        a: `[M, K]`, float32 or bfloat16, with any strides.
        b: `[groups, K, N]`, likewise.
        bounds: `groups + 1` integers on the same device, which run from 0 to M and never fall.
            On CUDA their values are not checked, so that the host need not wait. There they may
            end before M, and the result's rows after them are left unwritten.
        dtype: As for `matmul`.
        paired: As for `matmul`.
    """
    b, deferred = opened(b)
    if not isinstance(b, Tensor) or b.dim() != 3 or not len(b):
        raise ValueError(f"b must be a tensor [groups, K, N], not {getattr(b, 'shape', type(b))}")
    rows, inner, columns = api.check_operands(a, b[0])
    bounds = _checked_bounds(bounds, a, rows)
    if len(bounds) != len(b) + 1:
        raise ValueError(f"{len(b)} groups need {len(b) + 1} bounds, not {len(bounds)}")
    api.check_dtype(dtype)
    out = a.new_empty(rows, columns, dtype=dtype)
    if inner == 0:
        out.zero_()
    elif rows and columns:
        _kernels(a.device).multiply_groups(a, b, out, bounds, *api.options(a, paired, deferred))
    return out


def add_grouped_products(
    out: Tensor, a: Tensor, b: Tensor, bounds: Tensor, *, paired: bool = False
) -> None:
    """Add `a[:, i:j] @ b[i:j]` to `out[g]`, where i and j are `bounds[g]` and `bounds[g + 1]`.

    `out` is contiguous float32 `[groups, M, N]`. For the gradient of experts' weights, `a` is
    `grad.T` and `b` is the input. `ExactSum` has a method of the same name. `paired` is as for
    `matmul`.
    """
    if not isinstance(out, Tensor) or out.dtype != torch.float32 or not out.is_contiguous():
        raise TypeError("out must be a contiguous float32 tensor")
    bounds = check_terms(out.shape, out.device, a, b, bounds)
    if len(bounds) != len(out) + 1:
        raise ValueError(f"{len(out)} groups need {len(out) + 1} bounds, not {len(bounds)}")
    add_terms(out, a, b, bounds, len(out), paired)


def check_terms(
    shape: torch.Size, device: torch.device, a: Tensor, b: Tensor, bounds: Tensor
) -> Tensor:
    """Check a grouped sum's operands, and return the bounds as the kernels take them."""
    rows, inner, columns = api.check_operands(a, b)
    if shape[1:] != (rows, columns) or not shape[0] or a.device != device:
        raise ValueError(
            f"products of shape {rows, columns} on {a.device} do not fit {tuple(shape)} on {device}"
        )
    bounds = _checked_bounds(bounds, a, inner)
    if (len(bounds) - 1) % shape[0]:
        raise ValueError(f"{len(bounds)} bounds do not give {shape[0]} groups equally many chunks")
    return bounds


def add_terms(
    to: Bins | Tensor, a: Tensor, b: Tensor, bounds: Tensor, groups: int, paired: bool = False
) -> None:
    if a.numel() and b.numel():
        _kernels(a.device).add_grouped_products(to, a, b, bounds, groups, *api.options(a, paired))


def _checked_bounds(bounds: Tensor, beside: Tensor, tokens: int) -> Tensor:
    if not isinstance(bounds, Tensor) or bounds.dtype not in (torch.int32, torch.int64):
        raise TypeError("bounds must be an int32 or int64 tensor")
    if bounds.dim() != 1 or not len(bounds) or bounds.device != beside.device:
        raise ValueError(f"bounds must be a vector on {beside.device}")
    # A recorded call is repeated with other values, which no Python code then sees.
    if not bounds.is_cpu or recorder() is not None:
        return bounds.long().clamp(0, tokens)  # no value can lead a kernel out of its tensors
    edges = bounds.tolist()
    if edges[0] != 0 or edges[-1] != tokens or edges != sorted(edges):
        raise ValueError(f"bounds must run from 0 to {tokens}, and never fall")
    return bounds.long().contiguous()


@functools.cache
def _kernels(device: torch.device) -> ModuleType:
    return importlib.import_module(f"{api.kernels(device).__name__}_groups")
