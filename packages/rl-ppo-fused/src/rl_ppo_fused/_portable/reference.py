"""torch's own functions, for devices that have no kernels. Their bits are not portable."""

import torch
from torch import Tensor


def evaluate(name: str, x: Tensor) -> Tensor:
    return torch.nn.functional.logsigmoid(x) if name == "log_sigmoid" else getattr(torch, name)(x)
