"""The `torch.distributed` backend "detcollective": gloo and NCCL, with the tree for their sums."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._collectives.api import DeterministicCollective
from .._collectives.arguments import Operation
from .._collectives.pieces import Combine
from .._collectives.work import Work
from .._tree.api import add_tree

NAME = "detcollective"
_Op = dist.ReduceOp
_Kind = dist.ProcessGroup.BackendType


class TreeGroup(dist.ProcessGroup):
    """A process group that sums along the tree, and leaves all else to gloo or NCCL."""

    def __init__(self, options: Any, nccl_options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._timeout = options.timeout
        self._collectives: dict[torch.device, DeterministicCollective] = {}
        # An ordinary group on the same backends, for the calls that are not sums.
        self._stock = dist.ProcessGroup(options.store, rank, size)
        self._carriers = {"cpu": self._stock}

        store = dist.PrefixStore("gloo/", options.store)
        gloo = dist.ProcessGroupGloo(store, rank, size, options.timeout)
        _serve("cpu", _Kind.GLOO, gloo, self, self._stock)
        if torch.cuda.is_available() and dist.is_nccl_available():
            _serve("cuda", _Kind.NCCL, _nccl("nccl/", options, nccl_options), self, self._stock)
            # A communicator of its own, since a coalescing block on the other would hold back
            # the pieces until after their addition.
            carrier = self._carriers["cuda"] = dist.ProcessGroup(options.store, rank, size)
            _serve("cuda", _Kind.NCCL, _nccl("tree/", options, nccl_options), carrier)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._stock.get_group_store()

    def allreduce(self, tensors: Any, *args: Any, **kwargs: Any) -> dist.Work:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        opts = _options(dist.AllreduceOptions, *args, **kwargs)
        if not _is_sum(tensors, opts):
            return self._stock.allreduce(tensors, opts)
        return self._sum("all_reduce", tensors, tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        opts = _options(dist.AllreduceCoalescedOptions, opts)
        if not _is_sum(tensors, opts):
            return self._stock.allreduce_coalesced(tensors, opts)
        return self._sum("all_reduce", tensors, tensors, opts)

    def reduce(self, tensors: Any, *args: Any, **kwargs: Any) -> dist.Work:  # type: ignore[override]
        if isinstance(tensors, Tensor):
            root = args[0] if args else kwargs.pop("root")
            tensors = [tensors]
            opts = _options(dist.ReduceOptions, *args[1:], **kwargs)
            opts.rootRank = root
        else:
            opts = _options(dist.ReduceOptions, *args, **kwargs)
        if not _is_sum(tensors, opts):
            return self._stock.reduce(tensors, opts)
        if not 0 <= opts.rootRank < self.size():
            raise ValueError(f"a group of {self.size()} has no rank {opts.rootRank}")
        # It runs as an all-reduce, whose result the other ranks throw away.
        outs = tensors if opts.rootRank == self.rank() else [torch.empty_like(t) for t in tensors]
        return self._sum("all_reduce", tensors, outs, opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> dist.Work:  # type: ignore[override]
        if isinstance(outputs, Tensor):
            outputs = [outputs]
            inputs = [inputs]
        opts = _options(dist.ReduceScatterOptions, *args, **kwargs)
        if not _is_sum(outputs, opts):
            return self._stock.reduce_scatter(outputs, inputs, opts)
        (output,) = outputs
        (parts,) = inputs
        # Parts of different sizes cannot be stacked, so every rank sums them all.
        if len(parts) == self.size() and len({part.shape for part in parts}) > 1:
            outs = [torch.empty_like(part) for part in parts]
            outs[self.rank()] = output
            return self._sum("all_reduce", parts, outs, opts)
        return self.reduce_scatter_tensor_coalesced(outputs, [torch.stack(parts)], opts)

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        opts = _options(dist.ReduceScatterOptions, opts)
        if not _is_sum([output], opts):
            return self._stock._reduce_scatter_base(output, input, opts)
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    def reduce_scatter_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        opts = _options(dist.ReduceScatterOptions, opts)
        if not _is_sum(outputs, opts):
            return self._stock.reduce_scatter_tensor_coalesced(outputs, inputs, opts)
        outs = [torch.atleast_1d(output) for output in outputs]
        # torch takes the ranks' parts stacked or joined. Any other size is refused further on.
        inputs = [
            x.reshape(self.size() * out.shape[0], *out.shape[1:])
            if x.numel() == self.size() * out.numel()
            else x
            for x, out in zip(inputs, outs, strict=True)
        ]
        return self._sum("reduce_scatter", inputs, outs, opts)

    # Later releases of torch call these two by other names.
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced

    def barrier(self, *args: Any, **kwargs: Any) -> dist.Work:
        for collective in self._collectives.values():
            # Background sums do not go through the stock group, so its barrier would overtake them.
            collective._queue.drain()
        return self._stock.barrier(*args, **kwargs)

    def shutdown(self) -> None:
        for collective in self._collectives.values():
            collective.close()
        for group in {self._stock, *self._carriers.values()}:
            group.shutdown()

    def abort(self) -> None:
        for group in {self._stock, *self._carriers.values()}:
            group.abort()

    def _sum(
        self, operation: Operation, inputs: list[Tensor], outs: list[Tensor], opts: Any
    ) -> Work:
        device = outs[0].device
        # Connecting is a collective itself. It is safe here, since all ranks make this call.
        if device not in self._collectives:
            carrier = self._carriers.get(device.type, self._stock)
            self._collectives[device] = DeterministicCollective(
                carrier, device, timeout=self._timeout
            )
        inputs, label, combine = summing(operation, inputs, opts.reduceOp)
        result = self._collectives[device]._call(
            operation, label, combine, inputs, outs, opts.asyncOp
        )
        return result if opts.asyncOp else Work._issued(outs)


def summing(operation: str, inputs: list[Tensor], op: Any) -> tuple[list[Tensor], str, Combine]:
    """The inputs, label and addition of a call with `SUM`, `AVG` or `PREMUL_SUM`."""
    if op == _Op.AVG:
        return inputs, f"{operation} average", _average
    if op == _Op.PREMUL_SUM:
        # torch offers no other way to read the factor.
        inputs = [x * op.__getstate__()[1] for x in inputs]
    return inputs, operation, add_tree


def _is_sum(tensors: Sequence[Tensor], opts: Any) -> bool:
    op = opts.reduceOp
    adds = op == _Op.SUM or op == _Op.AVG or op == _Op.PREMUL_SUM
    # Booleans combine exactly in any order, so the stock backend may have them.
    return adds and bool(tensors) and tensors[0].dtype != torch.bool


def _average(leaves: Sequence[Tensor], out: Tensor) -> None:
    add_tree(leaves, out)
    # CUDA multiplies by the reciprocal of a plain number, which rounds differently from the CPU.
    count = torch.full((), len(leaves), device=out.device)  # torch.tensor would wait for the GPU
    out.div_(count, rounding_mode=None if out.is_floating_point() else "trunc")


def _options(kind: type, op: Any = None, timeout: Any = None, opts: Any = None) -> Any:
    """A group's methods take options, a bare operation or nothing."""
    given = op if opts is None else opts
    if isinstance(given, kind):
        return given
    options = kind()
    if given is not None:
        options.reduceOp = given
    if timeout is not None:
        options.timeout = timeout
    return options


def _nccl(prefix: str, options: Any, nccl_options: Any) -> Any:
    nccl_options = nccl_options or dist.ProcessGroupNCCL.Options()
    nccl_options._timeout = options.timeout
    nccl_options.global_ranks_in_group = options.global_ranks_in_group
    nccl_options.group_name = options.group_id
    store = dist.PrefixStore(prefix, options.store)
    return dist.ProcessGroupNCCL(store, options.group_rank, options.group_size, nccl_options)


def _serve(device: str, kind: Any, backend: Any, *groups: dist.ProcessGroup) -> None:
    for group in groups:
        group._register_backend(torch.device(device), kind, backend)
        group._set_default_backend(kind)


def register() -> None:
    dist.Backend.register_backend(NAME, TreeGroup, extended_api=True, devices=["cpu", "cuda"])
