"""A vision tower, and the block that adds its features to a layer's output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import WeightSpec

if TYPE_CHECKING:
    from torch import Tensor, nn

    from rl_megatron._families.blocks.ops import Ops


class Tower(Block):
    """Turns one image into features, which take the place of its placeholders' embeddings.

    It runs on `transformers`' own layers, outside the packed rows, so a subclass only says how to
    build and call those. Each rank of the first pipeline stage holds all of its weights. A
    `processor` is the model's image processor, and a size is in pixels.

    Args:
        config: The whole model's.
        prefix: What comes before the names of `build`'s parameters, in the model's files.

    Attributes:
        placeholder: The id that stands for one of an image's features.
        reserved_ids: Those that are never drawn.
    """

    def __init__(self, config: Any, prefix: str) -> None:
        import torch

        self.config = config
        self.placeholder: int = config.image_token_id
        ids = self.placeholder, getattr(config, "video_token_id", None)
        self.reserved_ids = tuple(id_ for id_ in ids if id_ is not None)
        with torch.device("meta"):
            shapes = {name: tuple(x.shape) for name, x in self.build().named_parameters()}
        self.weights = {
            name: WeightSpec(prefix + name, shape, kind="matrix" if len(shape) > 1 else "vector")
            for name, shape in shapes.items()
        }

    def build(self) -> nn.Module:
        """The layers, with any weights."""
        raise NotImplementedError

    def encode(self, layers: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """From what the processor gives for one image, to `[levels, tokens, width]`.

        Level 0 is for the `Input`, and each other one for an `ImageFeatures` block.
        """
        raise NotImplementedError

    def tokens(self, processor: Any, width: int, height: int) -> int:
        """How many placeholders an image has."""
        raise NotImplementedError

    def text(self, processor: Any, width: int, height: int, placeholder: str) -> str:
        """What stands for an image in a prompt."""
        return placeholder * self.tokens(processor, width, height)

    def grid(self, processor: Any, width: int, height: int) -> tuple[int, int] | None:
        """The rows and columns of an image's tokens, if its positions have those axes."""
        return None

    def axes(self, frequencies: int) -> list[int]:
        """With a `grid`, the axis that turns each rotary frequency: 0 time, 1 row or 2 column."""
        raise NotImplementedError

    def check(self, processor: Any, settings: Mapping[str, Any]) -> None:
        """Raise `InputError` if the processor and its `processor_config.json` do not fit it."""


class ImageFeatures(Block):
    """Adds one further level of the tower's features to the hidden states of images' tokens."""

    def __init__(self, level: int) -> None:
        self.level = level

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.with_images(x, self.level)
