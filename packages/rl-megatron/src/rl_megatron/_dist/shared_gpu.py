"""Ranks that share a GPU, which NCCL refuses. They use gloo, which is slow, so this is for checks.

gloo takes CUDA tensors in most collectives. In the others it would read a device's address as the
host's, so those get copies in host memory.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

# The methods of a group that need it, with how many lists of tensors each takes, and whether it
# writes the first. Pipeline stages send and receive, and the distributed optimizer gathers.
_HOST_ONLY = {"send": (1, False), "recv": (1, True), "allgather_into_tensor_coalesced": (2, True)}


def copy_for_gloo() -> None:
    """For the rest of this process. It changes the class, since Megatron makes its own groups."""
    for name, (lists, writes) in _HOST_ONLY.items():
        method = getattr(dist.ProcessGroup, name)
        setattr(dist.ProcessGroup, name, _through_host(method, lists, writes))


def _through_host(method: Callable[..., Any], lists: int, writes: bool) -> Callable[..., Any]:
    def call(group: dist.ProcessGroup, *arguments: Any) -> Any:
        if not arguments[0][0].is_cuda:
            return method(group, *arguments)
        copies = [[x.detach().cpu() for x in tensors] for tensors in arguments[:lists]]
        work = method(group, *copies, *arguments[lists:])
        return _CopyBack(work, arguments[0], copies[0]) if writes else work

    return call


class _CopyBack:
    """Stands for gloo's work. Waiting at once would hang two stages that both receive first."""

    def __init__(self, work: dist.Work, targets: list[Tensor], copies: list[Tensor]) -> None:
        self._work = work
        self._pairs = list(zip(targets, copies, strict=True))

    def wait(self) -> bool:
        if self._pairs:  # a second wait of gloo's would be for a second message
            self._work.wait()
        while self._pairs:
            target, copy = self._pairs.pop()
            target.data.copy_(copy)  # unseen by autograd, as a collective's own write is
        return True
