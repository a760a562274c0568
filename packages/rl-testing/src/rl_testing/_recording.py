"""The rank's half of the collective check: it reports each call before making it.

It wraps the methods of `ProcessGroup`, through which every `torch.distributed` function goes,
however and whenever that function was imported.
"""

import inspect
import itertools
import math
import os
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from rl_testing._failures import is_harness_file
from rl_testing._matching import Call, Unmatchable, Waiting

_TORCH = os.path.dirname(torch.__file__) + os.sep
_SITE_FRAMES = 4
_ROOTED = {"broadcast", "reduce", "gather", "gather_single", "scatter"}
# Method: its public name, and the position of the argument whose tensors all ranks must agree on.
_COLLECTIVES: dict[str, tuple[str, int | None]] = {
    "allreduce": ("all_reduce", 0),
    "allreduce_coalesced": ("all_reduce_coalesced", 0),
    "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0),
    "allgather": ("all_gather", 0),
    "_allgather_base": ("all_gather_into_tensor", 1),
    "allgather_coalesced": ("all_gather_coalesced", 1),
    "allgather_into_tensor_coalesced": ("all_gather_into_tensor_coalesced", 1),
    "gather": ("gather", 1),
    "gather_single": ("gather_single", 1),
    "scatter": ("scatter", 0),
    "reduce_scatter": ("reduce_scatter", 1),
    "_reduce_scatter_base": ("reduce_scatter_tensor", 0),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter_tensor_coalesced", 0),
    "barrier": ("barrier", None),
    "monitored_barrier": ("monitored_barrier", None),
}
_OTHERS = ("alltoall", "alltoall_base", "send", "recv", "recv_anysource")
# Later releases of torch have a second name for these.
_ALIASES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "gather_into_tensor": "gather_single",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}


def record_collectives(send: Callable[[object], None]) -> None:
    """Report this process's communication through `send`, for the rest of its life."""
    recorder = _Recorder(send)
    for method in (*_COLLECTIVES, *_OTHERS, *_ALIASES):
        if hasattr(dist.ProcessGroup, method):
            setattr(dist.ProcessGroup, method, recorder.wrap(method))
    dist.Work.wait = recorder.wrap_wait()  # type: ignore[method-assign]


class _Recorder:
    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._numbers: dict[Hashable, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        self._calls: weakref.WeakKeyDictionary[dist.Work, Call] = weakref.WeakKeyDictionary()

    def wrap(self, method: str) -> Callable[..., Any]:
        original = getattr(dist.ProcessGroup, method)
        method = _ALIASES.get(method, method)

        def recorded(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            message = self._describe(group, method, [*args, *kwargs.values()])
            if message is not None:
                self._send(message)
            work = original(group, *args, **kwargs)
            if isinstance(message, Call) and work is not None:
                self._calls[work] = message
            return work

        return recorded

    def wrap_wait(self) -> Callable[..., Any]:
        original = dist.Work.wait

        def wait(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
            # A time limit or a second thread could still end the wait, so it is no deadlock.
            if args or kwargs or threading.active_count() > 1 or work not in self._calls:
                return original(work, *args, **kwargs)
            self._send(Waiting(self._calls[work]))
            try:
                return original(work)
            finally:
                self._send(Waiting(None))

        return wait

    def _describe(
        self, group: dist.ProcessGroup, method: str, args: list[Any]
    ) -> Call | Unmatchable | None:
        try:
            members = tuple(dist.get_process_group_ranks(group))
        except (KeyError, ValueError):  # Built by hand, so its members are unknown.
            return None
        channel: Hashable = (group.group_name, members)
        me = members[group.rank()]
        split_sizes = None
        signature: Hashable
        if method == "recv_anysource":
            return Unmatchable(frozenset((channel, peer, me, args[1]) for peer in members))
        if method in ("send", "recv"):
            tensors = _tensors(args[0])
            peer = members[args[1]]
            tag = args[2]
            # Messages keep their order for each sender, receiver and tag, so that is a channel.
            members = (me, peer) if method == "send" else (peer, me)
            channel = (channel, *members, tag)
            text = f"{method}({_shapes(tensors)}, tag={tag})"
            signature = tuple((tensor.dtype, tensor.numel()) for tensor in tensors)
        elif method in _COLLECTIVES:
            signature = text = _collective_text(method, args, members)
        else:
            split_sizes = _split_sizes(method, args, len(members))
            name = "all_to_all" if method == "alltoall" else "all_to_all_single"
            signature = (name, _tensors(args[1])[0].dtype)
            sends, gets = split_sizes
            text = f"{name}({_shapes(_tensors(args[1]))}, sends={sends}, gets={gets})"
        number = next(self._numbers[channel])
        return Call(channel, number, members, text, signature, _call_site(), split_sizes)


def _collective_text(method: str, args: list[Any], members: Sequence[int]) -> str:
    name, position = _COLLECTIVES[method]
    parts = [] if position is None else [_shapes(_tensors(args[position]))]
    if method == "allgather":  # Its outputs may be uneven, but one of them is this rank's input.
        outputs = _tensors(args[0])
        (mine,) = _tensors(args[1])
        if all(output.numel() == mine.numel() for output in outputs):
            parts = [_shapes([mine])]
    op: Any = dist.ReduceOp.SUM
    for arg in args:
        if isinstance(arg, dist.ReduceOp | dist.ReduceOp.RedOpType):
            op = arg
        op = getattr(arg, "reduceOp", op)
        if method in _ROOTED and isinstance(root := getattr(arg, "rootRank", arg), int):
            parts.append(f"root={members[root] if 0 <= root < len(members) else root}")
    if "reduce" in name:
        parts.append(f"op={getattr(op, 'op', op).name}")
    return f"{name}({', '.join(parts)})"


def _split_sizes(method: str, args: list[Any], size: int) -> tuple[list[int], list[int]]:
    def counts(tensors: Any, splits: Sequence[int]) -> list[int]:
        if method == "alltoall":
            return [tensor.numel() for tensor in tensors]
        row = math.prod(tensors.shape[1:])
        return [rows * row for rows in splits] if splits else [tensors.numel() // size] * size

    output_splits, input_splits = args[2:4] if method == "alltoall_base" else ([], [])
    # Padded, so that a list of the wrong length gets torch's error and not one of ours.
    sends, gets = counts(args[1], input_splits), counts(args[0], output_splits)
    return sends + [0] * (size - len(sends)), gets + [0] * (size - len(gets))


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _shapes(tensors: list[torch.Tensor]) -> str:
    return ", ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors)


def _call_site() -> tuple[tuple[str, int, str], ...]:
    frames = (
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(inspect.currentframe())
    )
    users = (
        frame
        for frame in frames
        if not (frame[0].startswith(_TORCH) or is_harness_file(frame[0]) or frame[0] == "<string>")
    )
    return tuple(itertools.islice(users, _SITE_FRAMES))[::-1]
