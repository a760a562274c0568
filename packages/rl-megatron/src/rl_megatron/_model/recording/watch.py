"""Telling whether a function could be repeated without running its Python again.

It could if Python only ever looks at tensors' shapes, strides and dtypes.
"""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# These hand a tensor's memory to Python without going through an operator.
_READERS = frozenset({"tolist", "numpy", "__array__", "__dlpack__"})
# Their CPU kernels all start through `threads.run`, which tells the recorder.
_OUR_PACKAGES = ("rl_attention.", "rl_detcollective.", "rl_ppo_fused.", "rl_megatron.")
_PUTS = (aten.index_put, aten.index_put_)
_MOVE_MEMORY = (aten.resize_, aten.resize_as_, aten.set_)


def tensors_in(*values: Any) -> Iterator[Tensor]:
    """Of an operator's arguments or results. torch's `tree_leaves` takes several times as long."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


class Watch(TorchDispatchMode):
    """Runs every operator as it is, and notes the first thing that could not be repeated.

    Attributes:
        obstacle: That thing and where it is, in words, or None.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self._is_cpu = device.type == "cpu"

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self, _Reads(self, self._is_cpu):
            yield

    def refuse(self, what: str) -> None:
        if self.obstacle is None:
            frames = reversed(traceback.extract_stack())
            at = next(x for x in frames if not {"torch", "recording"} & {*x.filename.split("/")})
            self.obstacle = f"{what} at {at.filename}:{at.lineno}"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.obstacle is not None or func.namespace == "profiler":
            return result
        if func.is_view and func is not aten.lift_fresh.default:
            return result
        if self._is_repeatable(func, args, kwargs, result):
            return self.note(func, args, kwargs, result)
        self.refuse(str(func))
        return result

    def note(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Told of each operator that can be repeated. Returns what its caller is to get."""
        return result

    def hold(self, x: Tensor) -> None:
        """Told of each tensor whose address one of our CPU kernels is given."""

    def _is_repeatable(self, func: Any, args: Any, kwargs: Any, result: Any) -> bool:
        if func.namespace == "c10d":
            return not self._is_cpu and dist.get_backend() == "nccl"
        # Another library's operator need not say whether its results' shapes follow its values.
        if func.namespace != "aten" or func.overloadpacket in _MOVE_MEMORY:
            return False
        # A mask becomes a list of indices, whose length the host must read.
        if func is aten.index.Tensor or (func.overloadpacket in _PUTS and not self._is_cpu):
            if any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(args[1])):
                return False
        elif kwargs.get("output_size") is None and (
            torch.Tag.dynamic_output_shape in func.tags
            or torch.Tag.data_dependent_output in func.tags
        ):
            return False
        tensors = list(tensors_in(args, tuple(kwargs.values()), result))
        if self._is_cpu:
            return all(x.is_cpu and x.layout is torch.strided for x in tensors)
        # A graph would copy from host memory that has long been freed.
        if func is aten.lift_fresh.default:
            return result.is_cpu
        return len({x.device for x in tensors if x.dim() or func is aten._to_copy.default}) <= 1  # noqa: SLF001


class _Reads(TorchFunctionMode):
    def __init__(self, watch: Watch, is_cpu: bool) -> None:
        super().__init__()
        self._watch = watch
        self._is_cpu = is_cpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READERS:
            self._watch.refuse(f"Tensor.{name}")
        elif name == "data_ptr" and self._is_cpu:  # a CUDA graph captures anyone's kernels
            caller = sys._getframe(1).f_globals.get("__name__", "")  # noqa: SLF001
            if not caller.startswith(_OUR_PACKAGES):
                self._watch.refuse("Tensor.data_ptr")
            self._watch.hold(args[0])
        return func(*args, **kwargs or {})
