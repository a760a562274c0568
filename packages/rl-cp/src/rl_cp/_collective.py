"""The all-reduce behind every differentiable reduction, and its autograd wrapper."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._inputs import is_placeholder

LinearMap = Callable[[Tensor], Tensor]

_PEER_FAILED = "another rank of the group passed bad input to this call; its error says what"


def on_group_device(values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Move a plain empty tensor to the current accelerator, if `group` takes no CPU tensors."""
    if group is None or not is_placeholder(values):
        return values
    # The config reads like "cpu:gloo,cuda:nccl".
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return values if "cpu" in devices else values.to(devices[0])


class AllReduce:
    """Sums tensors over a process group, for one call and its backward pass.

    The first message carries two flags. One says that a rank's input is bad: that rank still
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
        message = tensor.new_empty(tensor.numel() + 2, dtype=_message_dtype(tensor))
        message[:-2].view(tensor.shape).copy_(tensor)
        message[-2].fill_(self._problem is not None)
        message[-1].fill_(self._needs_grad)
        dist.all_reduce(message, group=self.group)
        if self._flags is None:  # only the forward pass's first message can bring news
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

    def linear(self, values: Tensor, forward: LinearMap, transpose: LinearMap) -> Tensor:
        """Apply `forward`, a linear map over the group, with `transpose` as its backward pass."""
        # It runs before autograd sees it, since its flags say whether this rank needs a graph.
        with torch.no_grad():
            results = [forward(values)]
        if self._must_join_backward(values):
            values = values.detach().requires_grad_()
        # `pop`, so that the graph does not keep the result alive.
        return _Linear.apply(values, lambda _: results.pop(), forward, transpose)

    def _must_join_backward(self, values: Tensor) -> bool:
        """Whether this rank has no tokens and no graph, while others will all-reduce gradients."""
        if values.numel() or values.requires_grad or not values.is_floating_point():
            return False
        return self._flags is not None and torch.is_grad_enabled() and bool(self._flags[1])


def _message_dtype(tensor: Tensor) -> torch.dtype:
    if tensor.element_size() >= 4:
        return tensor.dtype
    if not tensor.is_floating_point():
        return torch.int32  # back ends do not add booleans or int16, and the flags could wrap
    # A rank that passed a plain empty tensor sends float32. Wider rows it could not match anyway.
    return torch.float32 if tensor.dim() == 1 else tensor.dtype


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, compute: LinearMap, forward: LinearMap, transpose: LinearMap
    ) -> Tensor:
        # The backward pass is linear too, so this class also gives second derivatives.
        ctx.maps = (transpose, transpose, forward)
        # Detached, because autograd forbids in-place changes to a view made in here.
        return compute(values).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Linear.apply(grad, *ctx.maps), None, None, None
