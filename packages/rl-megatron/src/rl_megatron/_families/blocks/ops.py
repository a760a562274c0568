"""`Ops`: all that a block's forward pass needs beyond plain torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from rl_megatron._families.blocks.declarations import KVPages, RecurrentState, WeightSpec
    from rl_megatron._families.blocks.rotary import Rotary


class Ops(Protocol):
    """Differentiable operations on this rank's tokens and this rank's part of the weights.

    They own the weights' gradients, which autograd never sees, and in exact mode they are
    batch-invariant. Between blocks each TP rank has a share of the tokens. After a "column"
    `Linear` it has all tokens and a share of the columns, until a "row" one turns that back.

    Attributes:
        tp: The number of TP ranks.
        is_exact: Whether sums must have the same order at every layout.
        positions: What `Input.positions` gave, for the tokens that follow a "column" `Linear`.
    """

    tp: int
    is_exact: bool
    positions: Tensor

    def linear(self, linear: Any, x: Tensor) -> Tensor:
        """Apply a `Linear` or a `Stack`, with its bias and its adapter, once in a pass."""

    def gated_linear(self, linear: Any, x: Tensor, activation: str) -> Tensor:
        """`linear` of `activation(gate) * up`, where `x` has the gate's columns and then up's.

        The activation is "silu", or "gelu" for GELU's tanh form.
        """

    def gate(self, x: Tensor, activation: str) -> Tensor:
        """`activation(gate) * up` alone, as `gated_linear` takes it."""

    def unstack(self, stack: Any, x: Tensor) -> Sequence[Tensor]:
        """Views of each part of a `Stack`'s output. `flatten(1)` gives a part's columns."""

    def embed(self, table: WeightSpec, ids: Tensor, scale: float = 1.0) -> Tensor:
        """The ids' rows, for this TP rank's share of the tokens."""

    def with_images(self, x: Tensor, level: int) -> Tensor:
        """Put a `Tower`'s features in images' tokens. Level 0 replaces them, and others add."""

    def rms_norm(
        self, gain: WeightSpec | None, x: Tensor, eps: float, offset: float = 0.0, copies: int = 1
    ) -> Tensor:
        """RMSNorm over the last dimension. `copies` neighbouring TP ranks have the same `x`."""

    def expand(self, weight: WeightSpec, like: Tensor) -> Tensor:
        """A vector, repeated to the shape of `like`, for use in any element-wise formula."""

    def scale(self, weight: WeightSpec, x: Tensor) -> Tensor:
        """`x` times a vector."""

    def shift(self, weight: WeightSpec, x: Tensor) -> Tensor:
        """`x` plus a vector."""

    def constant(self, weight: WeightSpec) -> Tensor:
        """This rank's part of a weight that is not trained."""

    def dot(self, weight: WeightSpec, bias: WeightSpec, x: Tensor) -> Tensor:
        """Each token's float32 dot product with a vector, plus a bias, as `[tokens, 1]`."""

    def row_sum(self, x: Tensor) -> Tensor:
        """The sum over the last dimension, repeated to the shape of `x`.

        torch's own sums, and the backward pass of its broadcasts, are not batch-invariant.
        """

    def scale_rows(self, x: Tensor, factors: Tensor) -> Tensor:
        """`x * factors` for float32 `[tokens, 1]` factors, whose gradient is batch-invariant."""

    def share_out(self, x: Tensor, copies: int) -> Tensor:
        """Like a "column" `Linear` whose output is that many copies of `x`, such as one a head."""

    def rotate(self, rotary: Rotary, x: Tensor) -> Tensor:
        """Rotary embedding of `[tokens, heads, head_dim]`."""

    def attend(
        self,
        pages: KVPages,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Each token's attention to those before it: in its tree, on CP ranks or in the cache.

        `v` may be narrower than `k`. `sinks` is `[tokens, heads]`, as `expand` gives it.
        """

    def recur(
        self,
        state: RecurrentState,
        x: Tensor,
        weight: WeightSpec,
        bias: WeightSpec | None,
        *gates: Tensor,
    ) -> Tensor:
        """A short convolution with SiLU, then a scan: in trees, on CP ranks or on a kept state.

        Args:
            x: `[tokens, groups, columns]`, with the parts of `state.group_widths` in each group.
            weight, bias: The convolution's, replicated, with all channels of one part together.
            gates: `[tokens, heads]`: the log decays and the strengths, and Mamba-2's skips.

        Returns:
            `[tokens, groups, heads in a group, value_dim]`.
        """

    def widen(self, x: Tensor, ranks: int, is_partial: bool = False) -> Tensor:
        """Join the columns of each run of that many TP ranks, on all of them.

        They must go on to compute the same, unless `is_partial`, which adds up their gradients.
        """

    def narrow(self, x: Tensor, ranks: int) -> Tensor:
        """Undo `widen`."""

    def mix(self, mixture: Any, x: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Route the tokens of a `Mixture`, run its experts on their EP ranks, and add up.

        The router sees `x`. So do the experts, unless they have `inputs` of their own.
        """
