"""A function on a CPU as a fixed list of calls over fixed buffers."""

import collections
import ctypes
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from rl_megatron._model.recording.cpu_calls import CallList, NativeCall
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
        result: The function's, which each replay overwrites.
        obstacle: If this is not None, the result is right, but nothing can be replayed.
        parts: Each run of native calls, and each call between those that needs Python.
    """

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self._recorder = recorder = _Recorder()  # it holds the memory
        with recorder.watching():
            self.result = function()
        self.obstacle = recorder.obstacle
        self.parts: list[Any] = []
        for kind, group in itertools.groupby(recorder.calls, type):
            calls: list[Any] = list(group)
            self.parts += [CallList(calls)] if kind is NativeCall else calls

    def __call__(self) -> Tensor:
        for part in self.parts:
            part()
        if self._recorder.fault:
            self._recorder.fault.zero_()
            raise IndexError(
                "a block took a row that its tensor lacks, in a recorded decoding step"
            )
        return self.result


class _Memory:
    """Buffers that are handed out again once no tensor uses them, as in a CUDA graph's pool.

    A replay reads and writes them in the same order, so the reuse is right there too. It keeps a
    step's activations in the processor's cache, and their size independent of the model's depth.
    """

    def __init__(self) -> None:
        self._by_size: dict[int, list[torch.UntypedStorage]] = collections.defaultdict(list)
        self._addresses: set[int] = set()

    def like(self, x: Tensor) -> Tensor:
        size = x.untyped_storage().nbytes()
        if not size:
            return x
        for storage in self._by_size[size]:
            if torch._C._storage_Use_Count(storage._cdata) == 1:  # noqa: SLF001 (only this list's)
                break
        else:
            self._by_size[size].append(storage := torch.UntypedStorage(size))
            self._addresses.add(storage.data_ptr())
        return _on_storage(x, storage)

    def alias(self, x: Any) -> Any:
        """An argument for a replay, which does not count as a use of its buffer."""
        if isinstance(x, list | tuple):
            return [self.alias(item) for item in x]
        if not isinstance(x, Tensor):
            return x
        storage = x.untyped_storage()
        if storage.data_ptr() not in self._addresses:
            return x.detach()
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        return _on_storage(x, torch.frombuffer(memory, dtype=torch.uint8).untyped_storage())


def _on_storage(x: Tensor, storage: torch.UntypedStorage) -> Tensor:
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class _Recorder(Watch):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.calls: list[NativeCall | PythonCall] = []
        self.fault = torch.zeros(1, dtype=torch.int64)
        self._memory = _Memory()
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

    def note(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        if func.overloadpacket in _ALLOCATIONS:
            return self._memory.like(result)
        if func is aten.lift_fresh.default:
            self._constants[_address(result)] = result
            return result
        given = {_address(x) for x in tensors_in(args, tuple(kwargs.values()))}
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
        return self._memory.like(result).copy_(result)

    def _record_python(
        self, function: Any, args: Any, kwargs: Any, result: Any, given: set[int]
    ) -> None:
        alias = self._memory.alias
        targets = [None if _address(x) in given else alias(x) for x in tensors_in(result)]
        kwargs = {name: alias(value) for name, value in kwargs.items()}
        self.calls.append(PythonCall(function, alias(args), kwargs, targets))
