"""What a block can declare beside other blocks: its weights, and what it keeps while decoding."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from rl_megatron._errors import InputError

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
        float32: Whether a trained weight is too, in a bfloat16 model.
        loaded_name: Its name in `transformers`' model, if loading renames or fuses it.
        kind: A "vector", of any shape, gets a gradient term from each token and no weight decay.
            A "matrix" or an embedding "table" gets its gradient from products.
        lora: Whether LoRA targets it by default, only when it is named, or never.
        is_bare: `transformers` holds it outside any `nn.Linear`, so PEFT wraps its owner.
        is_transposed: The files, and `transformers`, hold this matrix as `[inputs, outputs]`.
        part: Tells it from the others that are stacked in the same stored tensor.
    """

    name: str
    shape: tuple[int, ...]
    sharding: Sharding = "replicated"
    _: KW_ONLY
    trained: bool = True
    float32: bool = False
    loaded_name: str | None = None
    kind: Literal["vector", "matrix", "table"] = "vector"
    lora: LoraUse = "never"
    is_bare: bool = False
    is_transposed: bool = False
    part: str | None = None

    def __post_init__(self) -> None:
        if not self.shape or not all(isinstance(size, int) and size > 0 for size in self.shape):
            raise InputError(f"{self.name}: sizes must be positive integers, not {self.shape}")
        allowed = [x for x in get_args(Sharding) if x != "row" or self.kind != "vector"]
        if self.sharding not in allowed:
            raise InputError(f"{self.name}: the sharding must be one of {', '.join(allowed)}")

    @property
    def is_always_float32(self) -> bool:
        return self.float32 or not self.trained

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


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """Declares that a block keeps a state of a fixed size while decoding. `Ops.recur` takes it.

    That is a `[key_dim, value_dim]` matrix for each head, and a convolution's last inputs.

    Attributes:
        rule: How a token changes the matrix.
        heads: Over all TP ranks.
        groups: The heads of a group share a query and a key. TP and CP share out whole groups.
        conv_size: How many tokens the convolution sees, its own included.
        copies: Each run of this many groups is one group in the model's files.
    """

    rule: Literal["delta", "mamba2"]
    heads: int
    groups: int
    key_dim: int
    value_dim: int
    conv_size: int
    copies: int = 1

    def __post_init__(self) -> None:
        if self.rule not in ("delta", "mamba2"):
            raise InputError(f'a recurrent rule is "delta" or "mamba2", not {self.rule!r}')
        sizes = self.heads, self.groups, self.key_dim, self.value_dim, self.conv_size
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise InputError(f"a recurrent layer's sizes must be positive integers: {self}")
        if self.heads % self.groups:
            raise InputError(f"{self.heads} recurrent heads do not fall into {self.groups} groups")

    @property
    def shared_parts(self) -> tuple[bool, ...]:
        """Which parts of the input all heads of a group share: `q, k, v`, or `x, B, C`."""
        return (True, True, False) if self.rule == "delta" else (False, True, True)

    @property
    def group_widths(self) -> tuple[int, ...]:
        """A group's columns of each of those parts."""
        values = self.heads // self.groups * self.value_dim
        return tuple(self.key_dim if is_shared else values for is_shared in self.shared_parts)

    @property
    def numbers(self) -> int:
        """The float32 numbers that all TP ranks together keep of a sequence."""
        tail = (self.conv_size - 1) * self.groups * sum(self.group_widths)
        return self.heads * self.key_dim * self.value_dim + tail
