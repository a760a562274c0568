"""`Block`, and the things that a block can declare."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

from rl_megatron._errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.ops import Ops

T = TypeVar("T")

# TP ranks share out a weight's outputs ("column") or its inputs ("row"), and EP ranks its experts.
Sharding = Literal["replicated", "column", "row", "expert"]
LoraUse = Literal["default", "on request", "never"]


@dataclass(frozen=True, eq=False)
class WeightSpec:
    """Declares a tensor of the model's files: `WeightSpec("model.norm.bias", (width,))`.

    `Linear`, `Input` and `Head` declare their matrices themselves.

    Attributes:
        name: As it is stored. `{expert}` stands for the number, if each expert has its own tensor.
        shape: Of the whole tensor. With "expert" sharding, the experts come first.
        sharding: "column" splits the first dimension over TP, and "row" the second.
        trained: If not, it is a constant, which is held and saved in float32.
        loaded_name: Its name in `transformers`' model, if loading renames or fuses it.
        kind: A "vector", of any shape, gets a gradient term from each token and no weight decay.
            A "matrix" or an embedding "table" gets its gradient from products.
        lora: Whether LoRA targets it by default, only when it is named, or never.
        is_bare: `transformers` holds it outside any `nn.Linear`, so PEFT wraps its owner.
        part: Tells it from the others that are stacked in the same stored tensor.
    """

    name: str
    shape: tuple[int, ...]
    sharding: Sharding = "replicated"
    _: KW_ONLY
    trained: bool = True
    loaded_name: str | None = None
    kind: Literal["vector", "matrix", "table"] = "vector"
    lora: LoraUse = "never"
    is_bare: bool = False
    part: str | None = None

    def __post_init__(self) -> None:
        if not self.shape or not all(isinstance(size, int) and size > 0 for size in self.shape):
            raise InputError(f"{self.name}: sizes must be positive integers, not {self.shape}")
        allowed = get_args(Sharding)[: 2 if self.kind == "vector" else None]
        if self.sharding not in allowed:
            raise InputError(f"{self.name}: the sharding must be one of {', '.join(allowed)}")

    @property
    def row_dim(self) -> int:
        """The dimension along which it is stacked with others."""
        return int(self.sharding == "expert")

    @property
    def split_dim(self) -> int:
        return int(self.sharding == "row")


@dataclass(frozen=True, eq=False)
class KVPages:
    """Declares that a block keeps keys and values while decoding. `Ops.attend` takes it.

    Attributes:
        heads, kv_heads: The query heads and the key-value heads, over all TP ranks.
        window: How many keys a token sees, its own included. By default, all.
    """

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None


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
