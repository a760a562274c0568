"""The `[data]` table."""

import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import JsonValue, field_validator

from rl_megatron._config.section import Count, Positive, Section
from rl_megatron._errors import shown


class Data(Section):
    """Where prompts come from, what answers the model, and how it is scored."""

    prompts: Path
    eval_prompts: Path | None = None
    prompt_key: str | None = None
    label_key: str | None = None
    reward: str | tuple[str, ...] = "exact"
    pattern: str | None = None
    chat_template: bool = True
    shuffle: bool = True
    reward_weights: tuple[float, ...] | None = None
    env: str | None = None
    tools: str | None = None
    chat_template_kwargs: dict[str, JsonValue] | None = None
    skip_special_tokens: bool = True
    reward_timeout: Positive = 600.0
    on_reward_error: Literal["stop", "skip"] = "stop"
    concurrency: Count = 1024
    date: datetime.date | None = None
    encoding: str | None = None
    long_prompts: Literal["stop", "skip"] = "stop"
    max_prompt_tokens: Count | None = None

    def __hash__(self) -> int:
        """Settings serve as keys, and pydantic's hash would fail on `chat_template_kwargs`."""
        return hash(self.prompts)

    @field_validator("reward", mode="before")
    @classmethod
    def _one_name_or_several(cls, given: Any) -> Any:
        names = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(name, str) for name in names):
            raise ValueError(f"the value should be a name or a list of names, not {shown(given)}")
        return given
