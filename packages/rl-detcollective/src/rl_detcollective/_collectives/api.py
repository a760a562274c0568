"""Collectives that add along the fixed tree."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar, overload

import torch
import torch.distributed as dist
from torch import Tensor

from .._transports.base import AllToAll
from .._transports.connect import connect, default_device
from .._transports.notes import CallMismatch, call_note
from .._tree.api import add_tree
from .arguments import Operation, Tensors
from .call import CollectiveCall
from .pieces import Combine, PieceByPiece
from .work import CallQueue, Work

DEFAULT_STAGING = 4 << 20
# A call returns what it was given: one tensor, or a sequence of them.
T = TypeVar("T", Tensor, Sequence[Tensor])


class DeterministicCollective:
    """Sums over a group that add rank values pairwise: `((v0 + v1) + (v2 + v3)) + ...`.

    The members of `group`, and only they, construct it together and make the same calls in the same
    order. Without a process group there is one rank. `max_size_bytes` bounds each staging buffer.
    `timeout`, in seconds, bounds each wait for another rank, and is the group's by default.

    Each call takes a tensor or a list of them, returns the same, and writes to `out` if given. With
    `async_op` it returns a `Work`. Autograd does not see these calls; it sees the package's
    functions of the same names.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        *,
        max_size_bytes: int = DEFAULT_STAGING,
        timeout: float | timedelta | None = None,
        shared_memory: bool = True,
    ) -> None:
        group = _process_group(group)
        # Making a tensor turns "cuda" into a device with an index, as tensors have.
        self.device = torch.empty(
            0, device=default_device(group) if device is None else device
        ).device
        transport = connect(group, self.device, max_size_bytes, timeout, shared_memory)
        # A collective that is cached for a group must not keep that group alive.
        self._group_ref = weakref.ref(group) if group and group.size() > 1 else lambda: None
        self.rank = transport.rank
        self.world_size = transport.world_size
        self.transport = transport.name
        self._pieces: PieceByPiece | None = PieceByPiece(transport, self.device)
        self._unusable_because = "it is closed"
        self._release = weakref.finalize(self, transport.close)
        self._release.atexit = False  # the system does that, and a forked child must not
        # A transport on the user's own group must be called in program order, so it gets no thread.
        threaded = self.device.type == "cpu" and not isinstance(transport, AllToAll)
        self._queue = CallQueue(self.device, threaded)

    @overload
    def all_reduce(
        self,
        x: T,
        *,
        out: T | None = ...,
        accumulate_float32: bool = ...,
        async_op: Literal[False] = ...,
    ) -> T: ...
    @overload
    def all_reduce(
        self, x: T, *, out: T | None = ..., accumulate_float32: bool = ..., async_op: Literal[True]
    ) -> Work: ...
    def all_reduce(
        self,
        x: Tensors,
        *,
        out: Tensors | None = None,
        accumulate_float32: bool = False,
        async_op: bool = False,
    ) -> Tensors | Work:
        """The sum over the ranks, with the same bits on each."""
        label, combine = _summing("all_reduce", accumulate_float32)
        return self._call("all_reduce", label, combine, x, out, async_op)

    @overload
    def reduce_scatter(
        self,
        x: T,
        *,
        out: T | None = ...,
        accumulate_float32: bool = ...,
        async_op: Literal[False] = ...,
    ) -> T: ...
    @overload
    def reduce_scatter(
        self, x: T, *, out: T | None = ..., accumulate_float32: bool = ..., async_op: Literal[True]
    ) -> Work: ...
    def reduce_scatter(
        self,
        x: Tensors,
        *,
        out: Tensors | None = None,
        accumulate_float32: bool = False,
        async_op: bool = False,
    ) -> Tensors | Work:
        """This rank's equal share, along dimension 0, of `all_reduce`."""
        label, combine = _summing("reduce_scatter", accumulate_float32)
        return self._call("reduce_scatter", label, combine, x, out, async_op)

    @overload
    def all_gather(self, x: T, *, out: T | None = ..., async_op: Literal[False] = ...) -> T: ...
    @overload
    def all_gather(self, x: T, *, out: T | None = ..., async_op: Literal[True]) -> Work: ...
    def all_gather(
        self, x: Tensors, *, out: Tensors | None = None, async_op: bool = False
    ) -> Tensors | Work:
        """The ranks' tensors, joined along dimension 0."""
        return self._call("all_gather", "all_gather", add_tree, x, out, async_op)

    @overload
    def all_to_all(self, x: T, *, out: T | None = ..., async_op: Literal[False] = ...) -> T: ...
    @overload
    def all_to_all(self, x: T, *, out: T | None = ..., async_op: Literal[True]) -> Work: ...
    def all_to_all(
        self, x: Tensors, *, out: Tensors | None = None, async_op: bool = False
    ) -> Tensors | Work:
        """Every rank's equal share, along dimension 0, for this rank, joined in rank order."""
        return self._call("all_to_all", "all_to_all", add_tree, x, out, async_op)

    def close(self) -> None:
        """Finish the calls in progress and free the staging memory. The group stays open."""
        self._queue.close()
        self._pieces = None
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _group(self) -> dist.ProcessGroup | None:
        self._usable()
        return self._group_ref()

    def _all_max(self, x: Tensor, label: str = "maximum") -> Tensor:
        return self._call("all_reduce", label, _maximum, x, None, False)

    def _call(
        self,
        operation: Operation,
        label: str,
        combine: Combine,
        x: Tensors,
        out: Tensors | None,
        async_op: bool,
    ) -> Any:
        self._usable()
        try:
            call = CollectiveCall(
                operation, label, combine, x, out, self.device, self.rank, self.world_size
            )
        except (TypeError, ValueError) as error:
            self._refuse(error)
            raise
        announce = functools.partial(self._guarded, call.announce)
        move = functools.partial(self._guarded, call.move)
        if async_op:
            return self._queue.start(announce, move, call.tensors, call.result)
        self._queue.run(announce, move, call.tensors)
        return call.result

    def _refuse(self, error: Exception) -> None:
        """Take this rank's turn, so that the others hear of its error and do not wait."""
        note = call_note(f"refused: {error}")
        with contextlib.suppress(CallMismatch, dist.DistError):
            self._queue.run(
                lambda: self._guarded(lambda pieces: pieces.transport.announce(note)),
                lambda: self._guarded(lambda pieces: pieces.transport.settle()),
                [],
            )

    def _usable(self) -> PieceByPiece:
        if self._pieces is None:
            raise dist.DistError(f"this collective cannot be used: {self._unusable_because}")
        return self._pieces

    def _guarded(self, step: Callable[[PieceByPiece], None]) -> None:
        """Run a step. If it fails the ranks are out of step, so close the collective."""
        pieces = self._usable()
        try:
            with torch.inference_mode():  # the one mode that may write to every kind of tensor
                step(pieces)
        # Every rank raised it at the same point, so they are still in step.
        except CallMismatch:
            raise
        except BaseException as error:
            # Hanging up makes the other ranks fail now, and not at their timeout.
            self._pieces = None
            self._unusable_because = f"an earlier call failed with {error!r}"
            self._release()
            if isinstance(error, OSError | RuntimeError):
                raise dist.DistError(f"a collective failed on rank {self.rank}: {error}") from error
            raise


Group = dist.ProcessGroup | DeterministicCollective | None

_CACHE: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, DeterministicCollective]]
_CACHE = weakref.WeakKeyDictionary()


def collective_of(group: Group, device: torch.device) -> DeterministicCollective:
    """The collective that serves a group, made at first use and freed with the group."""
    if isinstance(group, DeterministicCollective):
        return group
    group = _process_group(group)
    by_device = {} if group is None else _CACHE.setdefault(group, {})
    if device not in by_device:
        by_device[device] = DeterministicCollective(group, device)
    return by_device[device]


def _process_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    if group is None:
        return dist.group.WORLD
    if isinstance(group, dist.ProcessGroup):
        return group
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of the group")
    raise TypeError(f"group must be a process group, not {type(group).__name__}")


def _summing(operation: str, accumulate_float32: bool) -> tuple[str, Combine]:
    if accumulate_float32:
        return f"{operation} in float32", functools.partial(add_tree, accumulate_float32=True)
    return operation, add_tree


def _maximum(leaves: Sequence[Tensor], out: Tensor) -> None:
    out.copy_(functools.reduce(torch.maximum, leaves))
