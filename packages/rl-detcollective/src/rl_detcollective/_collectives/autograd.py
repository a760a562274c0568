"""Differentiable collectives. Each backward pass is another of them, so it has fixed bits too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .api import Group, collective_of

_Map = Callable[[Tensor], Tensor]


class _LinearMap(torch.autograd.Function):
    """A linear map across ranks, given with its transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: _Map, transpose: _Map) -> Tensor:
        ctx.backward_steps = transpose, apply
        return apply(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # Through autograd again, so that a second derivative works too.
        return _LinearMap.apply(grad, *ctx.backward_steps), None, None


def _unchanged(x: Tensor) -> Tensor:
    return x.view_as(x)


def _total(x: Tensor, group: Group, accumulate_float32: bool) -> _Map:
    return partial(collective_of(group, x.device).all_reduce, accumulate_float32=accumulate_float32)


def _scatter_and_gather(x: Tensor, group: Group, accumulate_float32: bool) -> tuple[_Map, _Map]:
    collective = collective_of(group, x.device)
    scatter = partial(collective.reduce_scatter, accumulate_float32=accumulate_float32)
    return scatter, collective.all_gather


def all_reduce(x: Tensor, group: Group = None, *, accumulate_float32: bool = False) -> Tensor:
    """The tree sum over the ranks. Its gradient is the tree sum of their gradients."""
    total = _total(x, group, accumulate_float32)
    return _LinearMap.apply(x, total, total)


def reduce_from_region(
    x: Tensor, group: Group = None, *, accumulate_float32: bool = False
) -> Tensor:
    """The tree sum, whose gradient passes unchanged: the end of a row-parallel layer."""
    return _LinearMap.apply(x, _total(x, group, accumulate_float32), _unchanged)


def copy_to_region(x: Tensor, group: Group = None, *, accumulate_float32: bool = False) -> Tensor:
    """`x` unchanged, whose gradient is tree-summed: the start of a column-parallel layer."""
    return _LinearMap.apply(x, _unchanged, _total(x, group, accumulate_float32))


def reduce_scatter(x: Tensor, group: Group = None, *, accumulate_float32: bool = False) -> Tensor:
    """This rank's share of the tree sum, along dimension 0. Its gradient is gathered."""
    return _LinearMap.apply(x, *_scatter_and_gather(x, group, accumulate_float32))


def all_gather(x: Tensor, group: Group = None, *, accumulate_float32: bool = False) -> Tensor:
    """The ranks' tensors joined along dimension 0. Its gradient is tree-summed and scattered."""
    scatter, gather = _scatter_and_gather(x, group, accumulate_float32)
    return _LinearMap.apply(torch.atleast_1d(x), gather, scatter)
