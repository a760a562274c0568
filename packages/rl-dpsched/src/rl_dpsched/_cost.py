"""What a sample costs to run: forward FLOPs from a model's shape, or a caller's function."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from rl_dpsched._checks import whole_number
from rl_dpsched._hf_config import shape_from_hf_config

Cost = Callable[[int], float]


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """Forward FLOPs of a causal transformer with gated MLPs. Call it with a length.

    Attributes:
        num_query_groups: Key and value heads; `num_heads` if None.
        head_dim: Channels in a head; `hidden_size // num_heads` if None.
        ffn_hidden_size: Width of a dense layer's MLP.
        moe_layers: How many of the layers have experts in place of the dense MLP.
        expert_ffn_hidden_size: Width of one routed expert.
        experts_per_token: Routed experts that a token passes through.
        shared_expert_ffn_hidden_size: Total width of the experts that every token passes through.
        sliding_window: Tokens that a query sees in a sliding layer.
        sliding_layers: How many of the layers slide; all of them if None and there is a window.
        attention_weights: Weights in one layer's attention projections, where the heads do not
            give that number, as in latent attention.
    """

    hidden_size: int
    num_layers: int
    num_heads: int
    ffn_hidden_size: int
    vocab_size: int
    num_query_groups: int | None = None
    head_dim: int | None = None
    moe_layers: int = 0
    expert_ffn_hidden_size: int = 0
    experts_per_token: int = 0
    shared_expert_ffn_hidden_size: int = 0
    sliding_window: int | None = None
    sliding_layers: int | None = None
    attention_weights: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                least = 0 if field.default == 0 or field.name == "sliding_layers" else 1
                object.__setattr__(self, field.name, whole_number(field.name, value, least=least))
        for name in ("moe_layers", "sliding_layers"):
            whole_number(name, getattr(self, name) or 0, least=0, most=self.num_layers)
        if self.moe_layers and not (self.expert_ffn_hidden_size and self.experts_per_token):
            raise ValueError("moe_layers needs expert_ffn_hidden_size and experts_per_token")
        if self.sliding_layers and self.sliding_window is None:
            raise ValueError("sliding_layers needs sliding_window")
        if self.head_dim is None and self.hidden_size < self.num_heads:
            raise ValueError("hidden_size is under num_heads, so head_dim must be given")

    @classmethod
    def from_hf_config(cls, config: Mapping[str, Any] | Any) -> Self:
        """Read the shape from a parsed `config.json` or a `transformers` config object."""
        return cls(**shape_from_hf_config(config))

    @functools.cached_property
    def _widths(self) -> tuple[int, int]:
        """The weights that a token passes through, and the channels of its queries."""
        head_dim = self.head_dim or self.hidden_size // self.num_heads
        q = self.num_heads * head_dim
        kv = (self.num_query_groups or self.num_heads) * head_dim
        projections = self.attention_weights or self.hidden_size * (2 * q + 2 * kv)
        expert_width = (
            self.experts_per_token * self.expert_ffn_hidden_size
            + self.shared_expert_ffn_hidden_size
        )
        dense_layers = self.num_layers - self.moe_layers
        mlp_width = dense_layers * self.ffn_hidden_size + self.moe_layers * expert_width
        weights = self.num_layers * projections + self.hidden_size * (
            3 * mlp_width + self.vocab_size
        )
        return weights, q

    def __call__(self, length: int) -> int:
        """Forward FLOPs for one sample of `length` tokens."""
        length = whole_number("length", length, least=0)
        weights, q = self._widths
        # Causal attention fills half a square; a window cuts off that triangle's far corner.
        squares = self.num_layers * length**2
        if self.sliding_window is not None and length > self.sliding_window:
            sliding = self.num_layers if self.sliding_layers is None else self.sliding_layers
            squares -= sliding * (length - self.sliding_window) ** 2
        return 2 * length * weights + 2 * q * squares


def sample_costs(cost: Cost | None, lengths: Sequence[int]) -> list[float]:
    """Each length's cost, from one call of `cost` for each distinct length."""
    if cost is None:
        return list(map(float, lengths))
    if not callable(cost):
        raise TypeError(
            f"cost must be a CostModel or a function of a length, got {type(cost).__name__}"
        )
    known = {
        length: checked_cost(f"cost({length})", cost(length)) for length in dict.fromkeys(lengths)
    }
    return [known[length] for length in lengths]


def checked_cost(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    # The ceiling keeps every sum of costs finite.
    if not 0 <= (value if isinstance(value, int) else float(value)) <= 1e200:
        raise ValueError(f"{name} must be from 0 to 1e200, got {value!r}")
    return float(value)
