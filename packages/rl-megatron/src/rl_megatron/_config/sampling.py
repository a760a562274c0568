"""The `[sampling]` table."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from rl_megatron._config.section import Count, Positive, Section, Whole

# Every rank holds a whole step's episodes, so counts far past these could only run out of memory.
MAX_ANSWERS = 1 << 20
_Size = Annotated[Count, Field(le=65_536)]


class Sampling(Section):
    """How many answers a step draws, and how."""

    model_config = ConfigDict(hide_input_in_errors=True)  # see `_urls_hold_no_secret`

    prompts_per_step: _Size = 8
    group_size: _Size = 8
    max_new_tokens: Count = 256
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    batch_size: _Size = 64
    max_turns: Count = 8
    top_k: Count | None = None
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    cache_gib: Positive | None = None
    speculate: bool = True
    lag: Annotated[Whole, Field(le=64)] = 0
    engine: Literal["built-in", "vllm", "sglang"] = "built-in"
    urls: tuple[str, ...] = ()
    weights_folder: Path | None = None
    stream_weights: bool = False
    probe_tolerance: Positive | None = None
    timeout: Positive = 1200.0
    patience: Positive = 120.0
    dynamic: bool = False
    dynamic_limit: Annotated[Count, Field(le=1024)] = 10
    overlong_tokens: Whole = 0
    overlong_penalty: Positive = 1.0
    mask_truncated: bool = False
    max_calls: _Size = 256

    @field_validator("urls", mode="before")
    @classmethod
    def _urls_hold_no_secret(cls, urls: Any) -> Any:
        """Settings are stored and shown, so this comes before any check that quotes the value."""
        if any(mark in str(urls) for mark in "@?#"):
            raise ValueError(
                "an address must not hold a user, a password or a query; put the servers' key in "
                "RL_CLIENTS_API_KEY"
            )
        return urls

    @model_validator(mode="after")
    def _settings_agree(self) -> "Sampling":
        if (answers := self.prompts_per_step * self.group_size) > MAX_ANSWERS:
            raise ValueError(
                f"prompts_per_step times group_size is {answers:,}, and the limit is "
                f"{MAX_ANSWERS:,} answers a step"
            )
        if self.uses_servers and not self.urls:
            raise ValueError(f"engine = {self.engine!r} needs the servers' addresses in urls")
        if self.urls and not self.uses_servers:
            raise ValueError('urls needs engine = "vllm" or "sglang"')
        if self.stream_weights and self.engine != "sglang":
            raise ValueError('stream_weights needs engine = "sglang"')
        if self.uses_servers and self.top_p < 1 and self.top_k is None:
            raise ValueError(
                "on servers top_p needs a top_k too, such as 1024, or they do not return the ids "
                "that they kept, which training needs"
            )
        if self.overlong_tokens > self.max_new_tokens:
            raise ValueError("overlong_tokens is the last part of max_new_tokens, and is above it")
        if self.dynamic and self.group_size == 1:
            raise ValueError("dynamic keeps groups whose rewards differ, and group_size is 1")
        return self

    @property
    def uses_servers(self) -> bool:
        return self.engine != "built-in"
