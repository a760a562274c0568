"""The `[lora]` table."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, model_validator

from rl_megatron._config.section import Count, Positive, Section


class Lora(Section):
    """Train low-rank adapters on frozen weights. It is off without a `rank` or an `adapter`.

    Attributes:
        alpha: An adapter's output is scaled by `alpha / rank`. By default, twice the rank.
        targets: Projections under their last name in the model, such as `q_proj`. By default, all
            but a mixture's router.
        adapter: A PEFT adapter's folder to start from, which brings the other three settings.
        quantize: Hold the frozen projections in this many bits: 8 as integers, or 4 as MXFP4.
            The embedding and the output layer get 8 either way.
    """

    rank: Count | None = None
    alpha: Positive | None = None
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    adapter: Path | None = None
    quantize: Literal[8, 4] | None = None

    @model_validator(mode="after")
    def _settings_agree(self) -> "Lora":
        if not self.is_on and (self.alpha or self.targets):
            raise ValueError("alpha and targets need a rank")
        if not self.is_on and self.quantize:
            raise ValueError("quantize needs a rank or an adapter, as quantised weights are frozen")
        return self

    @property
    def is_on(self) -> bool:
        return self.rank is not None or self.adapter is not None
