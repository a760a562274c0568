"""The `[sampling]` table."""

from typing import Annotated

from pydantic import Field

from rl_megatron._config.section import Count, Positive, Section


class Sampling(Section):
    """How many answers a step draws, and how."""

    prompts_per_step: Count = 8
    group_size: Count = 8
    max_new_tokens: Count = 256
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    batch_size: Count = 64
    max_turns: Count = 8
    top_k: Count | None = None
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    cache_gib: Positive | None = None
