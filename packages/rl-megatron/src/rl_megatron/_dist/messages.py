"""Work and its results, as the bytes that pass between a command and the ranks that it started."""

import io
import marshal
import pickle
import types
from typing import Any

import cloudpickle
import numpy as np
import torch

from rl_megatron._errors import InputError


def pack(value: Any, *, shares_script: bool = False) -> bytes:
    """Pickle it, lambdas included. Tensors arrive as copies in host memory.

    With `shares_script` the reader has imported the running script too, so the script's functions
    go by name, and may use globals that cannot be pickled.
    """
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, shares_script).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"what goes to the ranks must be pickled, and this failed: {error}"
        ) from None
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, shares_script: bool) -> None:
        super().__init__(file)
        self._shares_script = shares_script

    def reducer_override(self, value: Any) -> Any:
        # torch's own form names a device that the reader may lack, and with some versions of
        # Megatron it cannot be read back at all.
        if type(value) is torch.Tensor and value.layout == torch.strided:
            # Not `view`, which keeps a lone element's stride, and bytes need a stride of 1.
            flat = value.detach().cpu().contiguous().as_strided([value.numel()], [1])
            raw = flat.view(torch.uint8).numpy() if len(flat) else None
            return _tensor, (raw, value.dtype, tuple(value.shape))
        if isinstance(value, types.CodeType):  # cloudpickle drops the file, which errors must name
            return marshal.loads, (marshal.dumps(value),)
        if self._shares_script and _is_named_in_script(value):
            return NotImplemented
        return super().reducer_override(value)


def _is_named_in_script(value: Any) -> bool:
    is_code = isinstance(value, type | types.FunctionType)
    return is_code and value.__module__ == "__main__" and "<" not in value.__qualname__


def _tensor(raw: np.ndarray | None, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if raw is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(raw).view(dtype).view(shape)
