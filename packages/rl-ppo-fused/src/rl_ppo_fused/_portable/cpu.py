"""The portable functions of a CPU tensor."""

import ctypes
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .._runtime import llvm, threads
from .._runtime.jit import native_kernel
from .._runtime.memory import get_int
from . import formulas
from .series import FUNCTIONS

EXP, EXPM1, LOG, LOG1P, SIGMOID, LOG_SIGMOID, TANH, SQRT, SIN, COS = range(len(FUNCTIONS))


def evaluate(name: str, x: Tensor) -> Tensor:
    wide = x.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    job = (ctypes.c_int64 * 3)(FUNCTIONS.index(name), wide.data_ptr(), wide.numel())
    threads.run(_in_place, job, 1)
    return wide.to(x.dtype)


@llvm.operation(numba.types.CPointer(numba.float64))
def _doubles(b: Any, address: Any) -> Any:
    return llvm.pointer(b, address, llvm.F64)


@native_kernel
def _in_place(job: int) -> None:
    function = get_int(job, 0)
    x = _doubles(get_int(job, 1))
    size = get_int(job, 2)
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
