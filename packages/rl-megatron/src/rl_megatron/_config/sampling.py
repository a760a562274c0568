"""The `[sampling]` table."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from rl_megatron._config.section import Count, Positive, Section, Whole

# Every rank holds a whole step's episodes, so counts far past these could only run out of memory.
MAX_ANSWERS = 1 << 20
_STEPS_TO_FINISH = 4  # beyond the one that a group begins in, unless max_staleness is set
_Size = Annotated[Count, Field(le=65_536)]


class Sampling(Section):
    """How many answers a step draws, and how."""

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
    round_tokens: Whole = 0
    in_flight: _Size | None = None
    max_staleness: Annotated[Whole, Field(le=1024)] | None = None
    engine: Literal["built-in", "vllm", "sglang"] = "built-in"
    urls: tuple[str, ...] = ()
    servers: Annotated[Whole, Field(le=4096)] = 0
    server_python: Path | None = None
    server_tp: Annotated[Count, Field(le=64)] = 1
    server_args: tuple[str, ...] = ()
    share_devices: bool = False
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

    @field_validator("server_args", mode="before")
    @classmethod
    def _args_are_not_ours(cls, words: Any) -> Any:
        """As for `urls`, this comes before any check that would quote a key."""
        if found := re.search(r"--(host|port|(admin[-_])?api[-_]key)(?![\w-])", str(words)):
            raise ValueError(f"the run sets {found[0]} itself, and makes a fresh key")
        return words

    @model_validator(mode="after")
    def _settings_agree(self) -> "Sampling":
        if (answers := self.prompts_per_step * self.group_size) > MAX_ANSWERS:
            raise ValueError(
                f"prompts_per_step times group_size is {answers:,}, and the limit is "
                f"{MAX_ANSWERS:,} answers a step"
            )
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

    @model_validator(mode="after")
    def _servers_agree(self) -> "Sampling":
        if self.uses_servers and not (self.urls or self.servers):
            raise ValueError(
                f"engine = {self.engine!r} needs the servers' addresses in urls, or in servers how "
                "many the run is to start"
            )
        if self.urls and self.servers:
            raise ValueError("urls names running servers and servers starts new ones; give one")
        for key in ("urls", "servers", "stream_weights"):
            if getattr(self, key) and not self.uses_servers:
                raise ValueError(f'{key} needs engine = "vllm" or "sglang"')
        for key in ("server_python", "server_tp", "server_args", "share_devices"):
            if getattr(self, key) != type(self).model_fields[key].default and not self.servers:
                raise ValueError(f"{key} is for servers that the run starts, and servers is 0")
        if self.share_devices and self.stream_weights:
            raise ValueError(
                "stream_weights cannot go with share_devices, as NCCL takes one process for each "
                "GPU. To keep the weights off the disk, put weights_folder in /dev/shm"
            )
        return self

    @model_validator(mode="after")
    def _partial_rollouts_agree(self) -> "Sampling":
        for key in ("in_flight", "max_staleness"):
            if getattr(self, key) is not None and not self.round_tokens:
                raise ValueError(f"{key} is for partial rollouts, which round_tokens turns on")
        groups = self.groups_in_flight
        if self.staleness_limit < self.lag:
            raise ValueError(
                f"a lag of {self.lag} makes every token {self.lag} updates old, and "
                f"max_staleness is {self.staleness_limit}"
            )
        if groups < self.prompts_per_step:
            raise ValueError(
                f"in_flight is {groups}, and must be at least prompts_per_step "
                f"({self.prompts_per_step})"
            )
        if groups > self._most_in_flight:
            needed = math.ceil(groups / self.prompts_per_step) - 1 + self.lag
            raise ValueError(
                f"in_flight is {groups}, but steps of {self.prompts_per_step} prompts can train on "
                f"only {self._most_in_flight} groups before one is older than max_staleness "
                f"({self.staleness_limit}). Lower in_flight to that, or raise max_staleness to "
                f"{needed}"
            )
        if self.round_tokens and (answers := groups * self.group_size) > MAX_ANSWERS:
            raise ValueError(
                f"in_flight times group_size is {answers:,}, and the limit is {MAX_ANSWERS:,}"
            )
        return self

    @property
    def staleness_limit(self) -> int:
        """How many updates old a trained token may be, in partial rollouts."""
        return self.lag + _STEPS_TO_FINISH if self.max_staleness is None else self.max_staleness

    @property
    def groups_in_flight(self) -> int:
        if not self.round_tokens:
            return self.prompts_per_step
        return self.in_flight or min(2 * self.prompts_per_step, self._most_in_flight)

    @property
    def _most_in_flight(self) -> int:
        return self.prompts_per_step * (self.staleness_limit - self.lag + 1)

    @property
    def is_off_policy(self) -> bool:
        """Whether a step may train on tokens that older weights drew."""
        return bool(self.lag or self.round_tokens)

    @property
    def uses_servers(self) -> bool:
        return self.engine != "built-in"
