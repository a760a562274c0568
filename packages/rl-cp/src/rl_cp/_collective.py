"""The one collective behind every differentiable reduction, and its autograd wrapper."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Map = Callable[[Tensor], Tensor]

_PEER_FAILED = "another rank of the group passed bad input to this call; its error says what"


class Exchange:
    """Sums over a group for one call and its backward pass.

    Two flags ride on the first message. One says that a rank's input is bad: that rank still
    takes part, and then all raise, where raising at once would leave the others waiting. The other
    says that a rank needs a gradient, so that a rank with no tokens knows to join the backward.
    """

    def __init__(self, group: dist.ProcessGroup | None, values: Tensor, problem: str | None):
        self.group = group if group is not None and dist.get_world_size(group) > 1 else None
        if problem and self.group is None:
            raise ValueError(problem)
        self._problem = problem
        self._needs_grad = values.requires_grad and torch.is_grad_enabled()
        self._flags: Tensor | None = None

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over the group. `tensor` is left as it is."""
        if self.group is None:
            return tensor
        # Back ends do not add booleans or int16, and narrow integers could wrap the flags.
        narrow = not tensor.is_floating_point() and tensor.element_size() < 4
        dtype = torch.int32 if narrow else tensor.dtype
        message = tensor.new_empty(tensor.numel() + 2, dtype=dtype)
        message[:-2].view(tensor.shape).copy_(tensor)
        message[-2].fill_(self._problem is not None)
        message[-1].fill_(self._needs_grad)
        dist.all_reduce(message, group=self.group)
        if self._flags is None:
            self._flags = message[-2:].clone()
            self._raise_if_any_failed(message[-2])
        return message[:-2].view(tensor.shape).to(tensor.dtype)

    def _raise_if_any_failed(self, failures: Tensor) -> None:
        if self._problem:
            raise ValueError(self._problem)
        if failures.device.type != "cpu":
            torch._assert_async(failures == 0, _PEER_FAILED)  # reading it would stall the host
        elif failures:
            raise ValueError(_PEER_FAILED)

    def linear(self, values: Tensor, forward: Map, transpose: Map) -> Tensor:
        """`forward(values)`, a linear map over the group, whose backward is `transpose`."""
        with torch.no_grad():
            results = [forward(values)]
        if self._is_idle_in_a_backward(values):
            values = values.detach().requires_grad_()
        return _Linear.apply(values, lambda _: results.pop(), forward, transpose)

    def _is_idle_in_a_backward(self, values: Tensor) -> bool:
        if values.numel() or values.requires_grad or not values.is_floating_point():
            return False
        return self._flags is not None and torch.is_grad_enabled() and bool(self._flags[1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, compute: Map, forward: Map, transpose: Map) -> Tensor:
        ctx.maps = (transpose, transpose, forward)
        # Detached, because autograd forbids in-place changes to a view made in here.
        return compute(values).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Linear.apply(grad, *ctx.maps), None, None, None
