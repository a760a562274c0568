"""Timing and memory for the benchmarks, on CPU or GPU."""

import importlib.util
import math
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
HAS_LIGER = ON_GPU and importlib.util.find_spec("liger_kernel") is not None


def best_times(contestants: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Seconds, as the best of interleaved rounds. The first of them also warms up."""
    best = dict.fromkeys(contestants, math.inf)
    for _ in range(rounds + 1):
        for name, run in contestants.items():
            _synchronize()
            start = time.perf_counter()
            run()
            _synchronize()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def peak_mib(run: Callable[[], object]) -> float:
    """How far memory in use rises during `run`; on CPU, the resident set as Linux reports it."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    try:
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    except OSError:
        return math.nan
    before = _status_kib("VmRSS")
    run()
    return (_status_kib("VmHWM") - before) / 1024


def _status_kib(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()
