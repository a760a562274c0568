"""Ministral 3: Mistral, with queries that grow with the position. It is published in `mistral3`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from rl_megatron._families.family import Family, Nesting

if TYPE_CHECKING:
    from torch import Tensor

# The files of `mistral3` and `gemma3` keep the names that LLaVA once had.
LLAVA = Nesting(
    stored={"": "language_model."},
    loaded={"model.": "model.language_model."},
)
LLAVA_VISION = "*vision_tower.*", "*multi_modal_projector.*"


def _query_scale(beta: float, length: int, positions: Tensor) -> Tensor:
    from rl_ppo_fused import portable

    return 1 + beta * portable.log1p((positions // length).float())


def _options(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    numbers = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
    return {"query_scale": functools.partial(_query_scale, *numbers)}


FAMILY = Family("ministral3", "Ministral3ForCausalLM", options=_options)
PUBLISHED = Family(
    "mistral3", "Mistral3ForConditionalGeneration", nesting=LLAVA, carried_tensors=LLAVA_VISION
)
