"""What a model is asked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_envs._prompts.messages import Message

_PLACE = re.compile(r"(?P<file>.+):(?:row )?(?P<line>\d+)")


@dataclass(frozen=True)
class Prompt:
    """What the model is asked, and whatever else its row of the file holds.

    Attributes:
        content: Text, or chat messages with a `role` and a `content` each.
        label: The expected answer as the file has it, or `None`.
        extra: Every column but the prompt's, under the file's own names.
        source: Where the row stands, such as `train.jsonl:12`.
        chat_template_kwargs: The row's own keywords for the chat template, `tools` among them.
        row: All of its row, as the file has it.
    """

    content: str | list[Message]
    label: Any = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    source: str = "the prompt"
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def file(self) -> str | None:
        """The file in `source`, or `None` if it names no row of a file."""
        return place["file"] if (place := _PLACE.fullmatch(self.source)) else None

    @property
    def line(self) -> int | None:
        """The line of that file on which the row starts, or Parquet's row. The first is 1."""
        return int(place["line"]) if (place := _PLACE.fullmatch(self.source)) else None
