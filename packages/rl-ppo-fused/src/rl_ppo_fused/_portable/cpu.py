"""The portable functions of a CPU tensor."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .._common.jobs import BLOCK, block_buffer, run_job
from .._common.simd import get_double, get_float, set_double, set_float
from .._runtime import llvm
from .._runtime.jit import helper, native_kernel
from .._runtime.memory import claim, get_int
from . import formulas
from .series import FUNCTIONS

EXP, EXPM1, LOG, LOG1P, SIGMOID, LOG_SIGMOID, TANH, SQRT, SIN, COS = range(len(FUNCTIONS))
# The fields of a job.
FUNCTION, SIZE, IS_DOUBLE, SOURCE, OUT = range(1, 6)

_PIECE = BLOCK // 2  # the float64 that a block holds
_TASK = 16 * _PIECE


def evaluate(name: str, x: Tensor) -> Tensor:
    is_double = x.dtype == torch.float64
    source = (x if is_double else x.float()).resolve_neg().contiguous()
    out = torch.empty_like(source)
    size = x.numel()
    # An element takes about as long as four logits do, so fewer are worth a thread.
    run_job(_job, -(-size // _TASK), 4 * size, FUNCTIONS.index(name), size, is_double, source, out)
    return out.to(x.dtype)


@llvm.operation(numba.types.CPointer(numba.float64))
def _doubles(b: Any, address: Any) -> Any:
    return llvm.pointer(b, address, llvm.F64)


@helper
def _in_place(function: int, x: Any, size: int) -> None:
    # A loop for each, so that each is vectorised. All but one of them are empty.
    for i in range(size if function == EXP else 0):
        x[i] = formulas.exp(x[i])
    for i in range(size if function == EXPM1 else 0):
        x[i] = formulas.expm1(x[i])
    for i in range(size if function == LOG else 0):
        x[i] = formulas.log(x[i])
    for i in range(size if function == LOG1P else 0):
        x[i] = formulas.log1p(x[i])
    for i in range(size if function == SIGMOID else 0):
        x[i] = formulas.sigmoid(x[i])
    for i in range(size if function == LOG_SIGMOID else 0):
        x[i] = formulas.log_sigmoid(x[i])
    for i in range(size if function == TANH else 0):
        x[i] = formulas.tanh(x[i])
    for i in range(size if function == SQRT else 0):
        x[i] = np.sqrt(x[i])
    for i in range(size if function >= SIN else 0):
        x[i] = formulas.sine(x[i], function - SIN)


@native_kernel
def _job(job: int) -> None:
    """Widens a piece at a time, so that the float64 never leave the cache."""
    source = get_int(job, SOURCE)
    out = get_int(job, OUT)
    is_double = get_int(job, IS_DOUBLE) != 0
    x = _doubles(block_buffer())
    while True:
        first = claim(job, 0) * _TASK
        end = min(first + _TASK, get_int(job, SIZE))
        if first >= end:
            return
        for start in range(first, end, _PIECE):
            count = min(_PIECE, end - start)
            for i in range(count):
                x[i] = get_double(source, start + i) if is_double else get_float(source, start + i)
            _in_place(get_int(job, FUNCTION), x, count)
            for i in range(count):
                if is_double:
                    set_double(out, start + i, x[i])
                else:
                    set_float(out, start + i, x[i])
