"""The `[data]` table, and the sources in it."""

import datetime
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from rl_megatron._config.section import Count, ModelName, NonNegative, Positive, Section
from rl_megatron._errors import shown


class HubDataset(Section):
    """A Hugging Face data set, by its name on the hub or its folder."""

    dataset: ModelName
    config: str | None = None
    split: str | None = None
    revision: str | None = None


def _places(given: Any) -> Any:
    """Left to a union, a mistake would be told once for each of its members."""
    is_list = isinstance(given, list | tuple)
    if is_list and not given:
        raise ValueError("the list is empty")
    places = []
    for place in given if is_list else [given]:
        if not isinstance(place, str | os.PathLike | dict | HubDataset):
            raise ValueError(f"the value should be a path, not {shown(place)}")
        places.append(HubDataset.model_validate(place) if isinstance(place, dict) else place)
    return places if is_list else places[0]


Place = Path | HubDataset  # the path of a file or a folder, or a glob
Places = Annotated[Place | tuple[Place, ...], BeforeValidator(_places)]
Command = Annotated[tuple[str, ...], Field(min_length=1)]  # a program and its arguments


class _SourceKeys(Section):
    """Where prompts come from, what answers the model, and how it is scored."""

    prompts: Places | None = None
    eval_prompts: Places | None = None
    prompt_key: str | None = None
    label_key: str | None = None
    reward: str | tuple[str, ...] = "exact"
    pattern: str | None = None
    chat_template: bool = True
    shuffle: bool = True
    reward_weights: tuple[float, ...] | None = None
    reward_model: ModelName | None = None
    reward_model_weight: float = 1.0
    env: str | None = None
    tools: str | Command | None = None
    agent: str | None = None
    agent_command: Command | None = None
    agent_host: str = "127.0.0.1"
    sequential_agent: bool = False
    chat_template_kwargs: dict[str, JsonValue] | None = None
    skip_special_tokens: bool = True
    reward_timeout: Positive = 600.0
    on_reward_error: Literal["stop", "skip"] = "stop"
    concurrency: Count = 1024
    date: datetime.date | None = None
    encoding: str | None = None
    long_prompts: Literal["stop", "skip"] = "stop"
    max_prompt_tokens: Count | None = None
    skip_solved: bool = False
    rest_epochs: Annotated[Count, Field(le=64)] = 4

    def __hash__(self) -> int:
        """Settings serve as keys, and pydantic's hash would fail on a table."""
        return hash(self.prompts)

    @field_validator("reward", mode="before")
    @classmethod
    def _one_name_or_several(cls, given: Any) -> Any:
        names = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(name, str) for name in names):
            raise ValueError(f"the value should be a name or a list of names, not {shown(given)}")
        return given

    @field_validator("tools", mode="before")
    @classmethod
    def _file_or_command(cls, given: Any) -> Any:
        words = given if isinstance(given, list | tuple) else [given]
        if given is not None and not (words and all(isinstance(word, str) for word in words)):
            raise ValueError(f"the value should be a file or a command's list, not {shown(given)}")
        return given


class Source(_SourceKeys):
    """One of a run's sources of prompts. A key that it leaves out is that of `[data]`."""

    weight: NonNegative = 1.0
    max_new_tokens: Count | None = None
    max_turns: Count | None = None

    __hash__ = _SourceKeys.__hash__

    @model_validator(mode="after")
    def _has_prompts(self) -> "Source":
        if self.prompts is None and self.eval_prompts is None:
            raise ValueError("a source needs prompts, or eval_prompts")
        return self

    @model_serializer(mode="wrap")
    def _only_its_own(self, dump: SerializerFunctionWrapHandler) -> Any:
        """A stored default would be read back as the source's own choice."""
        own = {*self.model_fields_set, "weight"}
        return {key: value for key, value in dump(self).items() if key in own}


class Data(_SourceKeys):
    """The keys of a run's only source of prompts, or else the defaults of its `sources`."""

    sources: dict[str, Source] | None = None

    __hash__ = _SourceKeys.__hash__

    @field_validator("sources")
    @classmethod
    def _names_are_plain(cls, sources: dict[str, Source] | None) -> Any:
        for name in sources or ():
            if not name.replace("-", "").replace("_", "").isalnum():
                raise ValueError(f"a source's name has letters, digits, - and _, not {shown(name)}")
        return sources

    @model_validator(mode="after")
    def _has_prompts(self) -> "Data":
        if self.sources is None and self.prompts is None:
            raise ValueError("data.prompts is required, unless there are data.sources")
        for key in ("prompts", "eval_prompts"):
            if self.sources is not None and getattr(self, key) is not None:
                flag = ", or eval's --source NAME" if key == "eval_prompts" else ""
                raise ValueError(
                    f"with sources, say whose {key} these are: data.sources.NAME.{key}{flag}"
                )
        if self.sources is not None and not self.sources:
            raise ValueError("sources is empty")
        return self

    @property
    def has_held_out(self) -> bool:
        return any(each.eval_prompts is not None for each in (self, *(self.sources or {}).values()))
