"""Rows of a slime rollout dump, read without running any of the file's code."""

import io
import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rl_envs.support import Row, UserFile
from rl_megatron._data.sample import plain
from rl_megatron._errors import InputError, shown


def dump_rows(file: UserFile) -> Iterator[Row]:
    dump = _load(file)
    samples = dump.get("samples") if isinstance(dump, dict) else None
    if not isinstance(samples, list | tuple):
        raise InputError(
            f"{file.name}: not a slime rollout dump, which is a dict with a list under 'samples'"
        )
    # The dump's own rollout_id counts training steps, so no sample inherits it.
    for index, sample in enumerate(samples):
        source = f"{file.name}:samples[{index}]"
        if not isinstance(sample, dict):
            raise InputError(f"{source}: a sample must be a dict, not {shown(sample)}")
        yield source, sample


def as_stored(value: Any) -> Any:
    """A value of a row, where one of NumPy's stays an array."""
    return value.array() if isinstance(value, _Array) else value


def _load(file: UserFile) -> Any:
    import torch

    try:
        with _only_stand_ins(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(io.BytesIO(file.data), map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused:
            raise InputError(
                f"{file.name}: the dump holds a Python object, {refused[1]}, and loading that "
                "could run code; save only dicts, lists, text, numbers and tensors "
                "(weights_only=True)"
            ) from None
        raise InputError(
            f"{file.name}: cannot load it as a slime rollout dump; it is damaged, cut short or "
            f"not from torch.save ({type(error).__name__})"
        ) from error


@contextmanager
def _only_stand_ins() -> Iterator[None]:
    """Megatron, once imported, has allowed NumPy's own unpicklers for the whole process."""
    from torch import serialization

    allowed = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        with serialization.safe_globals(_NUMPY_STAND_INS):
            yield
    finally:
        serialization.add_safe_globals(allowed)


# Reward functions and Parquet metadata leave NumPy values in dumps. NumPy's own unpicklers trust
# the file with memory layouts, so these take their place and only ever read bytes as numbers.


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code
        self.byte_order = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _Array:
    def __init__(self, *_: object) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def tolist(self) -> Any:
        return plain(self.array())

    def array(self) -> Any:
        import numpy

        try:
            _, shape, dtype, fortran, data = self.state
            if isinstance(data, list):
                return data
            code = dtype.byte_order + dtype.code
            if re.fullmatch(r"[<>=|][biufU]\d+", code):
                values = numpy.frombuffer(data, code)
                return values.reshape(shape, order="F" if fortran else "C")
        except (ValueError, TypeError, AttributeError):
            pass
        raise InputError("a NumPy value in the sample holds neither numbers nor text")


def _scalar(dtype: _Dtype, data: bytes) -> _Array:
    scalar = _Array()
    scalar.state = (1, (), dtype, False, data)
    return scalar


_NUMPY_STAND_INS: list[Any] = [
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    (_Array, "numpy.core.multiarray._reconstruct"),
    (_Array, "numpy._core.multiarray._reconstruct"),
    (_scalar, "numpy.core.multiarray.scalar"),
    (_scalar, "numpy._core.multiarray.scalar"),
    (bytes, "builtins.bytes"),  # How an empty array's data is pickled.
]
