"""What every table of settings shares."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

Count = Annotated[int, Field(ge=1, strict=True)]
Whole = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


def names_code(name: str) -> bool:
    """Whether this has the form `file.py:name`."""
    file, _, attribute = name.rpartition(":")
    return file.endswith(".py") and bool(attribute)


def without_passwords(value: Any) -> Any:
    """A setting's value to show, with the credentials and the query of any address starred out."""
    if isinstance(value, dict):
        return {key: without_passwords(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_passwords, value))
    if isinstance(value, str):
        # Up to the last @, since a password that was not percent-encoded may hold anything.
        value = re.sub(r"(?s)(?<=://).*@|(?<![\w.-])[\w.-]+:(?!//).*@", "***@", value)
        return re.sub(r"(?s)(://[^?#]*[?#]).+", r"\1***", value)
    return value


def _check_code_name(name: str) -> str:
    if not names_code(name):
        raise ValueError(f"{name!r} does not have the form 'file.py:name'")
    return name


CodeName = Annotated[str, AfterValidator(_check_code_name)]
# A folder or a hub name. The folder may be given as a Path.
ModelName = Annotated[
    str, BeforeValidator(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x)
]


class Section(BaseModel):
    # An input may hold a password, and pydantic's own messages would show it.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True
    )
