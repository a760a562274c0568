"""Pickling of calls and results, which only ever pass between a caller and its own ranks."""

import io
import marshal
import sys
from types import CodeType, FunctionType
from typing import IO, Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle drops the file name, and tracebacks would lose their source lines.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, FunctionType | type):
            self.modules.add(obj.__module__)
        torch = sys.modules.get("torch")
        # torch can pickle float8 and wide unsigned tensors, but cannot load them again.
        if torch and type(obj) is torch.Tensor and obj.dtype in torch.storage._new_dtypes():
            words = obj.detach().view(getattr(torch, f"int{8 * obj.element_size()}"))
            return _view_as, (words, obj.dtype, obj.requires_grad)
        return super().reducer_override(obj)


def _view_as(words: Any, dtype: Any, requires_grad: bool) -> Any:
    return words.view(dtype).requires_grad_(requires_grad)


def dump(value: object, file: IO[bytes]) -> set[str]:
    """Write `value`, and return the modules that define its functions and classes."""
    pickler = _Pickler(file)
    pickler.dump(value)
    return pickler.modules


def first_unpicklable(values: dict[str, object]) -> str | None:
    for name, value in values.items():
        try:
            dump(value, io.BytesIO())
        except Exception:
            return name
    return None
