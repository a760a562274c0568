"""Running a function of fixed buffers again, without its Python: as native calls, or a CUDA graph.

Decoding takes this way, since a step's kernels are so short that Python would be much of its time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_megatron._model.recording.cpu_memory import BufferPool
from rl_megatron._model.recording.watch import Watch
from rl_ppo_fused._runtime import threads


class Recorded:
    """A function that is recorded at its second call, and replayed from then on.

    It must take its inputs from tensors that stay where they are. The next call may overwrite its
    result. The first call is a plain one, in which kernels compile and whatever is made once is
    made.

    Attributes:
        obstacle: Why the function cannot be recorded, once that is known. It then runs as it is.
        replay: The recording, once there is one.
    """

    def __init__(self, function: Callable[[], Tensor], device: torch.device, pool: Any) -> None:
        """`pool` is from `memory_pool`."""
        self.function = function
        self.obstacle: str | None = None
        self.replay: Callable[[], Tensor] | None = None
        self._device = device
        self._pool = pool
        self._is_warm = False

    def __call__(self) -> Tensor:
        if self.replay is not None:
            return self.replay()
        if self.obstacle is not None:
            return self.function()
        return self._on_cpu() if self._device.type == "cpu" else self._on_cuda()

    def check(self) -> bool:
        """Whether a replay has the function's bits on the present inputs. If not, it is dropped.

        This finds what no recorder sees, such as a C++ extension's kernel. Both run whatever has
        been found so far, since other ranks that take part in them may have found nothing.
        """
        replayed, plain = (
            run().contiguous().view(torch.uint8).clone() for run in (self, self.function)
        )
        if not torch.equal(replayed, plain):
            self.obstacle = self.obstacle or "something that a replay misses"
            self.replay = None
        return self.obstacle is None

    def _on_cpu(self) -> Tensor:
        if not self._is_warm:
            self._is_warm = True
            return self.function()
        from rl_megatron._model.recording.cpu import CpuRecording

        recording = CpuRecording(self.function, self._pool)
        self.obstacle = recording.obstacle
        self.replay = recording if self.obstacle is None else None
        return recording.result

    def _on_cuda(self) -> Tensor:
        from rl_megatron._model.recording.cuda import CudaGraph

        if self._is_warm:
            try:
                self.replay = CudaGraph(self.function, self._pool)
            except RuntimeError as error:  # a capture runs nothing, so the plain call can follow
                reason = str(error).partition("\n")[0]
                self.obstacle = f"something that CUDA cannot capture ({reason})"
            return self()
        # A wait for the device would spoil a capture, so the first call looks for one.
        self._is_warm = True
        watch = Watch(self._device)
        with watch.watching():
            result = self.function()
        self.obstacle = watch.obstacle
        return result


def memory_pool(device: torch.device) -> Any:
    """For recordings that take turns, and whose results are used at once."""
    return torch.cuda.graph_pool_handle() if device.type == "cuda" else BufferPool()


def as_one_call(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, for a collective: on a CPU a replay calls it again, whatever it does inside.

    It must return a new tensor, whose shape follows from that of `x`.
    """
    recorder = threads.recorder()
    return function(x) if recorder is None else recorder.record_call(function, x)
