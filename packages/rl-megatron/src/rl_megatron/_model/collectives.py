"""The layers' collectives in which all ranks' shares are equal, along dimension 0.

On a CPU they are rl-detcollective's, whose shared memory takes a fraction of gloo's time for the
small messages of decoding. On CUDA they are torch's, since rl-detcollective would first compare the
ranks' calls, and so wait for the device.

A `start_` function's exchange runs beside whatever is launched on CUDA until its result is read.
"""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from rl_detcollective._collectives.api import collective_of
from rl_megatron._model.recording import as_one_call

Group = dist.ProcessGroup
Pending = Callable[[], Tensor]  # waits for an exchange, and returns its result


def all_reduce_(x: Tensor, group: Group) -> None:
    if x.is_cpu:
        collective_of(group, x.device).all_reduce(x, out=x)
    else:
        dist.all_reduce(x, group=group)


def all_gather(share: Tensor, group: Group) -> Tensor:
    return start_all_gather(share, group, overlap=False)()


def reduce_scatter(partial: Tensor, group: Group) -> Tensor:
    return start_reduce_scatter(partial, group, overlap=False)()


def all_to_all(sent: Tensor, group: Group) -> Tensor:
    return start_all_to_all(sent, group, overlap=False)()


def start_all_gather(share: Tensor, group: Group, overlap: bool) -> Pending:
    if share.is_cpu:
        return _on_cpu(collective_of(group, share.device).all_gather, share)
    return _on_cuda(dist.all_gather_into_tensor, share, len(share) * group.size(), group, overlap)


def start_reduce_scatter(partial: Tensor, group: Group, overlap: bool) -> Pending:
    """Only a CPU's sum has a fixed order, which is the tree's."""
    if partial.is_cpu:
        return _on_cpu(collective_of(group, partial.device).reduce_scatter, partial)
    rows = len(partial) // group.size()
    return _on_cuda(dist.reduce_scatter_tensor, partial, rows, group, overlap)


def start_all_to_all(sent: Tensor, group: Group, overlap: bool) -> Pending:
    if sent.is_cpu:
        return _on_cpu(collective_of(group, sent.device).all_to_all, sent)
    return _on_cuda(dist.all_to_all_single, sent, len(sent), group, overlap)


def _on_cpu(collective: Callable[[Tensor], Tensor], x: Tensor) -> Pending:
    result = as_one_call(collective, x)
    return lambda: result


def _on_cuda(
    collective: Callable[..., dist.Work | None], x: Tensor, rows: int, group: Group, overlap: bool
) -> Pending:
    result = x.new_empty(rows, *x.shape[1:])
    work = collective(result, x.contiguous(), group=group, async_op=overlap)

    def wait() -> Tensor:
        if work is not None:
            work.wait()  # under NCCL only the device's stream waits, not the host
        return result

    return wait
