"""Trying another library's kernels against ours, before they are chosen by default."""

import logging
from functools import cache

import torch
from torch import Tensor

from ._backend import Backend
from ._packing import Packing
from ._plan import UNBOUNDED

_log = logging.getLogger(__name__)
# Of the largest value. Rounding to bfloat16 gives a quarter of this, and a wrong mask far more.
_TOLERANCE = 0.03
# How far back and ahead a query sees: causal or not, with a window or none.
_REACHES = ((UNBOUNDED, 0), (20, 0), (UNBOUNDED, UNBOUNDED), (20, 20))
# A sample that lies in two pieces has fewer queries than keys, as under context parallelism.
_POSITIONS = [*range(80, 150), *range(80), *range(33)]
_BOUNDS = [0, 150, 183]


@cache
def agrees(
    theirs: Backend, ours: Backend, device: torch.device, dtype: torch.dtype, head_dim: int
) -> bool:
    """Whether both give the same outputs and gradients. It warns, once, if they do not."""
    try:
        error = _largest_error(theirs, ours, device, dtype, head_dim)
    except (RuntimeError, TypeError) as failure:
        reason = f"it failed: {failure}"
    else:
        if error <= _TOLERANCE:
            return True
        reason = f"its results differ from those of {ours.name!r} by {error:.2g} of the largest"
    _log.warning("rl-attention will not choose the back end %r here, as %s", theirs.name, reason)
    return False


def _largest_error(
    theirs: Backend, ours: Backend, device: torch.device, dtype: torch.dtype, head_dim: int
) -> float:
    # The first call may come under any of the caller's modes. Activation checkpointing counts the
    # tensors that are saved, and would miss the trial's when it runs the layer again.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
    ):
        random = torch.Generator().manual_seed(0)  # so the caller's random numbers stay as they are
        shapes = [(len(_POSITIONS), heads, head_dim) for heads in (4, 2, 2, 4)]
        drawn = [torch.randn(shape, generator=random, device="cpu") for shape in shapes]
        q, k, v, d_out = (x.to(device, dtype).requires_grad_() for x in drawn)
        placement = Packing(_BOUNDS, positions=_POSITIONS)._placement

        def results(backend: Backend, before: int, after: int) -> list[Tensor]:
            plan = placement.route(before, after, device).pairing.plan
            out = backend(q, k, v, plan, 1.5 * head_dim**-0.5)  # not the usual scale
            return [x.detach().float() for x in (out, *torch.autograd.grad(out, (q, k, v), d_out))]

        errors = [
            (found - expected).abs().max() / expected.abs().max()
            for reach in _REACHES
            for found, expected in zip(results(theirs, *reach), results(ours, *reach), strict=True)
        ]
        return torch.stack(errors).max().item()
