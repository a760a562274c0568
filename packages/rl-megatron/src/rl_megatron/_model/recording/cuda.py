"""A function as a CUDA graph. This has run on a simulated device only."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class CudaGraph:
    """Captures the function's launches without running them.

    Graphs that share a `pool` overwrite each other's results, so each must be used at once.
    """

    def __init__(self, function: Callable[[], Tensor], pool: Any) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with (
            # After a capture that fails, torch would stay on the stream that it captured on.
            torch.cuda.stream(torch.cuda.current_stream()),
            # Other threads may use the device meanwhile, such as the one that saves a checkpoint.
            torch.cuda.graph(self._graph, pool=pool, capture_error_mode="thread_local"),
        ):
            self._result = function()

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._result
