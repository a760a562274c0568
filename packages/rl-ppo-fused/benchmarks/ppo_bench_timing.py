"""Timing and memory for the benchmarks, on CPU or GPU."""

import argparse
import importlib.util
import math
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

# Every benchmark takes these two flags, and its other defaults follow from them.
COMMON = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
COMMON.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
COMMON.add_argument("--quick", action="store_true", help="toy sizes, and no torch.compile")
_given = COMMON.parse_known_args()[0]
DEVICE, QUICK = torch.device(_given.device), _given.quick
ON_GPU = DEVICE.type == "cuda"
HAS_LIGER = ON_GPU and importlib.util.find_spec("liger_kernel") is not None


def size(quick: object, cpu: object, gpu: object) -> object:
    return quick if QUICK else gpu if ON_GPU else cpu


def machine() -> str:
    return torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} thread(s)"


def row_product() -> Callable[..., torch.Tensor] | None:
    """A `FixedOrder.product`, if the package that has a fast one is installed."""
    if importlib.util.find_spec("rl_detcollective") is None:
        return None
    return importlib.import_module("rl_detcollective").matmul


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
