"""A function on a CPU as a fixed list of calls over fixed buffers."""

import ctypes
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from rl_megatron._model.recording.cpu_calls import CallList, NativeCall
from rl_megatron._model.recording.cpu_memory import BufferPool
from rl_megatron._model.recording.cpu_operators import native_calls
from rl_megatron._model.recording.watch import Watch, tensors_in

aten = torch.ops.aten
_ALLOCATIONS = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
)


class PythonCall(NamedTuple):
    """A call for which we have no kernel. Its new results are copied to where they first were."""

    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    targets: list[Tensor | None]

    def __call__(self) -> None:
        results = tensors_in(self.function(*self.args, **self.kwargs))
        for target, result in zip(self.targets, results, strict=True):
            if target is not None:
                target.copy_(result)


class CpuRecording:
    """Runs the function once, and notes its calls. Calling this makes them again.

    Attributes:
        result: The function's. The next recording or replay in the same pool may overwrite it.
        obstacle: If this is not None, the result is right, but nothing can be replayed.
        parts: Each run of native calls, and each call between those that needs Python.
    """

    def __init__(self, function: Callable[[], Tensor], pool: BufferPool) -> None:
        self._recorder = recorder = _Recorder(pool)  # it keeps the memory alive
        with recorder.watching():
            result = function()
        self.result: Tensor = pool.alias(result)
        self.obstacle = recorder.obstacle
        self._fault = recorder.fault.numpy()
        self.parts: list[Any] = []
        for kind, group in itertools.groupby(recorder.calls, type):
            calls: list[Any] = list(group)
            self.parts += [CallList(calls)] if kind is NativeCall else calls

    def __call__(self) -> Tensor:
        for part in self.parts:
            part()
        if self._fault[0]:
            self._fault[0] = 0
            raise IndexError(
                "a block used an index that is out of range, in a recorded decoding step"
            )
        return self.result


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class _Recorder(Watch):
    def __init__(self, pool: BufferPool) -> None:
        super().__init__(torch.device("cpu"))
        self.calls: list[NativeCall | PythonCall] = []
        self.fault = torch.zeros(1, dtype=torch.int64)
        self._pool = pool
        self._others: dict[int, torch.UntypedStorage] = {}  # outside the pool
        self._constants: dict[int, Tensor] = {}  # from `torch.tensor`, by their addresses

    def record_kernel(self, function: Any, job: Any, wanted: int, keep: object) -> None:
        """`threads.run` calls this."""
        if isinstance(job, ctypes.Array):
            self.calls.append(NativeCall(function, bytes(job), wanted, keep))
        else:
            self.refuse("a kernel whose job is a bare address")

    def record_call(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Call a function without looking inside. Each replay calls it again."""
        with torch._C.DisableTorchFunction(), _disable_current_modes():  # noqa: SLF001
            result = self._in_fixed_memory(function(*args), set())
            self._record_python(function, args, {}, result, set())
        return result

    def hold(self, x: Tensor) -> None:
        # A block might drop a tensor of its own, such as a table that it makes again larger.
        if not self._pool.holds(storage := x.untyped_storage()):
            self._others[storage.data_ptr()] = storage

    def note(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        if func.overloadpacket in _ALLOCATIONS:
            return self._pool.like(result)
        if func is aten.lift_fresh.default:
            self._constants[_address(result)] = result
            return result
        given = set()
        for x in tensors_in(args, tuple(kwargs.values())):
            self.hold(x)
            given.add(_address(x))
        if not func._schema.is_mutable:  # noqa: SLF001 (torch's)
            if all(_address(x) in given for x in tensors_in(result)):
                return result  # a view, though it does not say so
        elif torch.Tag.inplace_view in func.tags:
            return result
        elif any(_address(x) in self._constants for x in tensors_in(result)):
            self.refuse(f"{func} on a tensor from Python's numbers")  # no replay would reset it
        result = self._in_fixed_memory(result, given)
        if (calls := native_calls(func, args, kwargs, result, self.fault)) is not None:
            self.calls += calls
        else:
            self._record_python(func, args, kwargs, result, given)
        return result

    def _in_fixed_memory(self, result: Any, given: set[int]) -> Any:
        if isinstance(result, list | tuple):
            return type(result)([self._in_fixed_memory(x, given) for x in result])
        if not isinstance(result, Tensor) or _address(result) in given:
            return result
        return self._pool.like(result).copy_(result)

    def _record_python(
        self, function: Any, args: Any, kwargs: Any, result: Any, given: set[int]
    ) -> None:
        alias = self._pool.alias
        targets = [None if _address(x) in given else alias(x) for x in tensors_in(result)]
        kwargs = {name: alias(value) for name, value in kwargs.items()}
        self.calls.append(PythonCall(function, alias(args), kwargs, targets))
