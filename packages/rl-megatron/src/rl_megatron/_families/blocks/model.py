"""A whole model: an input, layers of blocks and a head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops
    from rl_megatron._families.blocks.tower import Tower

# What a classifier's files call its head, and the tensor there for each weight of our heads.
SCORE_WEIGHT = "score.weight"
SCORE_BIAS = "score.bias"
STORED_HEAD = {
    SCORE_WEIGHT: SCORE_WEIGHT,
    "value_head.weight": SCORE_WEIGHT,
    "value_head.bias": SCORE_BIAS,
}


class Input(Block):
    """From token ids to the first layer's hidden states, and to the positions that blocks see.

    Attributes:
        tower: In a vision-language model, what gives the hidden states of images' tokens.
    """

    tower: Tower | None = None

    def __init__(self, name: str, vocab_size: int, width: int, *, scale: float = 1.0) -> None:
        self.table = WeightSpec(name, (vocab_size, width), "column", kind="table")
        self.scale = scale

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        x = ops.embed(self.table, x, self.scale)
        return x if self.tower is None else ops.with_images(x, 0)

    def positions(self, indices: Tensor) -> Tensor:
        """From each token's index in its sample to its position: `Ops.positions`.

        A tower with a grid has set the indices: they are `[3, tokens]` beside an image, and fall
        behind after one.
        """
        return indices


class Head(Block):
    """From the last layer's hidden states to log-probabilities.

    `forward` stops short of the output matrix. The loss and the sampler apply that a tile at a
    time, so that no logits are stored.

    Args:
        name, loaded_name: Of the output matrix, as in `WeightSpec`.
        tied: Whether that is the input's table.
        logit_cap: The logits become `logit_cap * tanh(logits / logit_cap)`.
    """

    def __init__(
        self,
        norm: Block,
        name: str,
        *,
        tied: bool,
        loaded_name: str | None = None,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
    ) -> None:
        self.norm = norm
        self.name = name
        self.tied = tied
        self.loaded_name = loaded_name
        self.logit_scale = logit_scale
        self.logit_cap = logit_cap

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return self.norm.forward(x, ops)


class ScoreHead(Block):
    """A reward model's head. A sample's score is this head's output at its last token."""

    def __init__(self, head: Head, width: int) -> None:
        self.head = head
        self.weight = WeightSpec(SCORE_WEIGHT, (1, width))

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        x = self.head.forward(x, ops)
        # In float32, since bfloat16 would give many answers the same score.
        return ops.row_sum(x.float() * ops.expand(self.weight, x).float())[:, :1].contiguous()


class ValueHead(Block):
    """A critic's head: a value for each token, in place of the output matrix."""

    def __init__(self, head: Head, width: int) -> None:
        self.head = head
        self.weight = WeightSpec("value_head.weight", (width,))
        self.bias = WeightSpec("value_head.bias", (1,))

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.dot(self.weight, self.bias, self.head.forward(x, ops))


class Model(Block):
    """What a family makes of a config. Pipeline stages are cut between its layers."""

    def __init__(
        self, input: Input, layers: Sequence[Block], head: Head, *, context_length: int
    ) -> None:
        self.input = input
        self.layers = list(layers)
        self.head = head
        self.output = input.table
        if not head.tied:
            self.output = WeightSpec(
                head.name, input.table.shape, "column", kind="table", loaded_name=head.loaded_name
            )
        self.context_length = context_length
