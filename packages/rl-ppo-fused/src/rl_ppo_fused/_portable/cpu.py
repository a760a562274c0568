"""The portable functions of a CPU tensor."""

import numpy as np
import torch
from torch import Tensor

from .._runtime.jit import kernel
from . import formulas
from .series import FUNCTIONS

EXP, EXPM1, LOG, LOG1P, SIGMOID, LOG_SIGMOID, TANH, SQRT, SIN, COS = range(len(FUNCTIONS))


def evaluate(name: str, x: Tensor) -> Tensor:
    wide = x.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    _in_place(FUNCTIONS.index(name), wide.numpy().reshape(-1))
    return wide.to(x.dtype)


@kernel
def _in_place(function: int, x: np.ndarray) -> None:
    # A loop for each, so that each is vectorised. All but one of them are empty.
    for i in range(len(x) if function == EXP else 0):
        x[i] = formulas.exp(x[i])
    for i in range(len(x) if function == EXPM1 else 0):
        x[i] = formulas.expm1(x[i])
    for i in range(len(x) if function == LOG else 0):
        x[i] = formulas.log(x[i])
    for i in range(len(x) if function == LOG1P else 0):
        x[i] = formulas.log1p(x[i])
    for i in range(len(x) if function == SIGMOID else 0):
        x[i] = formulas.sigmoid(x[i])
    for i in range(len(x) if function == LOG_SIGMOID else 0):
        x[i] = formulas.log_sigmoid(x[i])
    for i in range(len(x) if function == TANH else 0):
        x[i] = formulas.tanh(x[i])
    for i in range(len(x) if function == SQRT else 0):
        x[i] = np.sqrt(x[i])
    for i in range(len(x) if function >= SIN else 0):
        x[i] = formulas.sine(x[i], function - SIN)
