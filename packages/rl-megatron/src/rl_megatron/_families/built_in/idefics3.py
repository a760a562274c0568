"""Idefics3 and SmolVLM: Llama behind a SigLIP tower, which sees an image as square tiles."""

import copy
from collections.abc import Mapping
from typing import Any

from rl_megatron._errors import InputError
from rl_megatron._families.blocks.model import Model
from rl_megatron._families.blocks.tower import Tower
from rl_megatron._families.family import Family, Nesting

_AROUND = "<fake_token_around_image>"


class TileTower(Tower):
    def build(self) -> Any:
        from torch import nn
        from transformers.models.idefics3 import modeling_idefics3 as modeling

        tower = modeling.Idefics3VisionTransformer(copy.deepcopy(self.config.vision_config))
        connector = modeling.Idefics3Connector(self.config)
        return nn.ModuleDict({"vision_model": tower, "connector": connector})

    def encode(self, layers: Any, inputs: Mapping[str, Any]) -> Any:
        import torch

        # All tiles have one size, so none is padded. One at a time, they stay in the cache.
        tiles = inputs["pixel_values"][0].to(layers.vision_model.dtype).split(1)
        outputs = (layers.vision_model(tile).last_hidden_state for tile in tiles)
        return torch.cat(list(map(layers.connector, outputs)), 1)

    def tokens(self, processor: Any, width: int, height: int) -> int:
        rows, columns = _tiles(processor, width, height)
        return (rows * columns + 1) * self._tile_tokens(processor)

    def text(self, processor: Any, width: int, height: int, placeholder: str) -> str:
        rows, columns = _tiles(processor, width, height)
        tile = placeholder * self._tile_tokens(processor)
        lines = [
            "".join(f"{_AROUND}<row_{row + 1}_col_{at + 1}>{tile}" for at in range(columns)) + "\n"
            for row in range(rows)
        ]
        # The last tile is the whole image, scaled down.
        return "".join(lines) + "\n" * bool(rows) + f"{_AROUND}<global-img>{tile}{_AROUND}"

    def check(self, processor: Any, settings: Mapping[str, Any]) -> None:
        side = processor.max_image_size["longest_edge"]
        if side % (step := self.config.vision_config.patch_size * self.config.scale_factor):
            raise InputError(f"max_image_size must be a multiple of {step}, not {side}")
        if settings.get("image_seq_len", tokens := self._tile_tokens(processor)) != tokens:
            raise InputError(
                f"a tile of {side} pixels has {tokens} tokens, so image_seq_len must be {tokens}"
            )

    def _tile_tokens(self, processor: Any) -> int:
        patches = processor.max_image_size["longest_edge"] // self.config.vision_config.patch_size
        return (patches // self.config.scale_factor) ** 2


def _tiles(processor: Any, width: int, height: int) -> tuple[int, int]:
    """The rows and columns of them, which are 0 for an image that is not split."""
    return processor.get_number_of_image_patches(height, width, {})[1:]


def _with_tower(config: Any, model: Model) -> Model:
    model.input.tower = TileTower(config, "model.")
    return model


FAMILY = Family(
    "idefics3",
    "Idefics3ForConditionalGeneration",
    nesting=Nesting({"model.": "model.text_model."}, extend=_with_tower),
)
