"""Qwen3-VL: Qwen3 behind a tower that takes any size of image, with positions of three axes."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.layers import Sequential
from rl_megatron._families.blocks.model import Model
from rl_megatron._families.blocks.tower import ImageFeatures, Tower
from rl_megatron._families.built_in import qwen3
from rl_megatron._families.family import Family, Nesting


class GridTower(Tower):
    """Qwen3.5's too.

    Args:
        sections: The model's default for `mrope_section`.
    """

    def __init__(self, config: Any, sections: tuple[int, int, int]) -> None:
        super().__init__(config, "model.visual.")
        self._sections = config.text_config.rope_parameters.get("mrope_section", sections)

    def build(self) -> Any:
        from transformers import AutoModel

        return AutoModel.from_config(copy.deepcopy(self.config.vision_config))

    def encode(self, layers: Any, inputs: Mapping[str, Any]) -> Any:
        import torch

        found = layers(inputs["pixel_values"], inputs["image_grid_thw"])
        return torch.stack([found.pooler_output, *getattr(found, "deepstack_features", ())])

    def tokens(self, processor: Any, width: int, height: int) -> int:
        rows, columns = self.grid(processor, width, height)
        return rows * columns

    def grid(self, processor: Any, width: int, height: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        step = processor.patch_size * processor.merge_size
        if processor.do_resize:
            least, most = processor.size["shortest_edge"], processor.size["longest_edge"]
            height, width = smart_resize(height, width, step, least, most)
        return height // step, width // step

    def axes(self, frequencies: int) -> list[int]:
        # The axes take turns. Time gets the frequencies that are left over.
        return [at % 3 if at < 3 * self._sections[at % 3] else 0 for at in range(frequencies)]

    def check(self, processor: Any, settings: Mapping[str, Any]) -> None:
        tower = self.config.vision_config
        sizes = {"patch_size": tower.patch_size, "merge_size": tower.spatial_merge_size}
        for key, size in (sizes | {"temporal_patch_size": tower.temporal_patch_size}).items():
            if getattr(processor, key) != size:
                raise InputError(f"{key} is {getattr(processor, key)}, and the tower's is {size}")


def _with_tower(config: Any, model: Model) -> Model:
    model.input.tower = GridTower(config, (24, 20, 20))
    # Features from inside the tower ("DeepStack") join the outputs of the first layers.
    for at in range(min(len(config.vision_config.deepstack_visual_indexes), len(model.layers))):
        model.layers[at] = Sequential(model.layers[at], ImageFeatures(at + 1))
    return model


TEXT = dataclasses.replace(
    qwen3.FAMILY,
    model_type="qwen3_vl_text",
    architecture="Qwen3VLTextModel",
    only={"mrope_interleaved": (True,)},  # `transformers` ignores it, but servers do not
    ignored_keys=["mrope_section"],  # the tower reads it
)
FAMILY = Family(
    "qwen3_vl",
    "Qwen3VLForConditionalGeneration",
    nesting=Nesting({"model.": "model.language_model."}, extend=_with_tower),
)
