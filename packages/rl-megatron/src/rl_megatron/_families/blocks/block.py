"""`Block`, and how to find what one declares."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops

T = TypeVar("T")


class Block:
    """A part of a model: a token mixer, a feed-forward, a norm, or a whole layer. Blocks nest.

    A block declares things by keeping them in attributes, or in lists there: other blocks,
    `WeightSpec`s, `KVPages` and `Rotary` tables. Loading, sharding, adapters, checkpoints, the
    sampler's cache and `estimate` all follow from those.

        class Shift(Block):
            def __init__(self, name, width):
                self.bias = WeightSpec(name, (width,))

            def forward(self, x, ops):
                return ops.shift(self.bias, x)
    """

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        """From `[tokens, width]` to the same tokens' outputs, in training and in decoding.

        The tokens come from any samples, so only `ops` may combine two of them.
        """
        raise NotImplementedError

    def tp_sizes(self) -> dict[str, int]:
        """What every TP size must divide, such as `{"heads": 8}`, beside its weights' sizes."""
        return {}

    def extra_inputs(self, tp: int) -> int:
        """For a layer, the columns that the one before it passes on beyond the model's width."""
        return 0

    def flops(self) -> int:
        """A token's forward cost, for balancing ranks. `KVPages` accounts for attention's own."""
        return sum(block.flops() for block in _held(self, Block))

    def activations(self, tp: int) -> int:
        """The numbers that all TP ranks together keep of a token for the backward pass."""
        return sum(block.activations(tp) for block in _held(self, Block))


def declared(block: Block, kind: type[T]) -> list[T]:
    """The block's things of one kind, at any depth, in the order of the attributes."""

    def walk(value: Any) -> Iterator[T]:
        if isinstance(value, kind):
            yield value
        for held in _held(value, (Block, kind)) if isinstance(value, Block) else ():
            yield from walk(held)

    return list(dict.fromkeys(walk(block)))


def _held(block: Block, kinds: Any) -> Iterator[Any]:
    def within(value: Any) -> Iterator[Any]:
        if isinstance(value, kinds):
            yield value
        elif type(value) in (list, tuple, dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from within(item)

    return within(vars(block))
