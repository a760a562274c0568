"""Reading the arguments that the recurrent functions share."""

from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._packing import Integers, Packing
from .segments import Segments, StateStep

#: How the tokens follow each other: in a training batch, its `cu_seqlens`, or a decoding step.
Sequences: TypeAlias = Packing | Integers | StateStep
_DTYPES = torch.float32, torch.bfloat16, torch.float16


def read_sequences(
    sequences: Sequences, states: Tensor | None, tensors: dict[str, Tensor]
) -> Packing | StateStep:
    """Also checks that each of `tensors` has a row for every token, and is like the first."""
    if not isinstance(sequences, Packing | StateStep):
        sequences = Packing(sequences)
    if isinstance(sequences, StateStep) == (states is None):
        raise ValueError("`states` and a StateStep go together")
    first = next(iter(tensors.values()))
    for name, x in tensors.items():
        check_floats(name, x, first)
        if x.shape[:1] != (sequences.tokens,):
            raise ValueError(
                f"there are {sequences.tokens} tokens, but {name} has shape {list(x.shape)}"
            )
    return sequences


def check_floats(name: str, x: Any, like: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dtype not in _DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, not {x.dtype}")
    if x.device != like.device:
        raise ValueError(f"{name} is on {x.device}, and the first tensor on {like.device}")


def step_segments(step: StateStep, states: Any, shape: tuple[int, ...], like: Tensor) -> Segments:
    """The step's table, once `states` is known to be slots of that shape."""
    check_floats("states", states, like)
    if states.shape[1:] != shape or states.dtype != torch.float32 or not states.is_contiguous():
        raise ValueError(
            f"states must be contiguous float32 slots of shape {list(shape)}, "
            f"not {states.dtype} of shape {list(states.shape)}"
        )
    segments = step._segments_for(len(states))
    if segments.table.device != like.device:
        raise ValueError(f"the step is on {segments.table.device}, not on {like.device}")
    return segments


def with_adjacent_columns(x: Tensor) -> Tensor:
    """The kernels take any strides but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


@cache
def kernels_for(operation: str, device: torch.device) -> Any:
    """Importing a compiler is slow, so it waits for a call."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"the recurrent kernels run on a CPU or on CUDA, not on {device}")
    return import_module(f".{operation}.{device.type}", __package__)
