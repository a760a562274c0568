"""The modules that Megatron's `GPTModel` is built from, in place of Transformer Engine's.

Megatron passes hidden states as `[tokens, 1, width]`: a packed row is a batch of one. Inside a
layer there are only plain objects, as a module's call takes longer than a few tokens' kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_megatron._families.tensors import TensorSpec
from rl_megatron._model.arithmetic import Arithmetic
from rl_megatron._model.attention import Attention
from rl_megatron._model.feed_forward import GatedMLP, Mixture
from rl_megatron._model.functions import Lookup, Norm, Value, apply
from rl_megatron._model.row import Row
from rl_megatron._model.weights import VALUE_HEAD, WeightMaker


class _Block(NamedTuple):
    norm_before: Norm | None
    compute: Callable[[Tensor, Row], Tensor]
    norm_after: Norm | None


class Layer(nn.Module):
    def __init__(self, make: WeightMaker, math: Arithmetic, number: int, **_: Any) -> None:
        super().__init__()
        spec, first = make.spec, len(make.weights)
        self.number, self.layer_number = number, number + 1
        self._scale = spec.options.residual_scale

        def norm(part: str) -> Norm | None:
            return Norm(make, math, part, number) if (part, number) in spec.tensors else None

        feed_forward = Mixture if number in spec.expert_layers else GatedMLP
        self._blocks = [
            _Block(norm(f"{name}_norm"), kind(make, math, number), norm(f"after_{name}_norm"))
            for name, kind in (("attention", Attention), ("mlp", feed_forward))
        ]
        self.held = nn.ParameterList(weight.param for weight in make.weights[first:])

    def forward(
        self, hidden_states: Tensor, packed_seq_params: Any, **_: Any
    ) -> tuple[Tensor, None]:
        return self.run(hidden_states.squeeze(1), packed_seq_params.row).unsqueeze(1), None

    def run(self, hidden: Tensor, row: Row) -> Tensor:
        """`hidden` is this TP rank's share of the tokens."""
        for before, compute, after in self._blocks:
            out = compute(hidden if before is None else before(hidden), row)
            out = out if after is None else after(out)
            out = out if self._scale == 1 else out * self._scale
            # In place leaves no gap on the heap, but autograd forbids it on a function's view.
            hidden = out.add_(hidden) if out._base is None else out + hidden  # noqa: SLF001
        return hidden


class FinalNorm(nn.Module):
    def __init__(self, make: WeightMaker, math: Arithmetic, **_: Any) -> None:
        super().__init__()
        self._norm = Norm(make, math, "final_norm", None)
        self.weight = self._norm.param

    def forward(self, x: Tensor) -> Tensor:
        return self._norm(x)


class Embedding(nn.Module):
    """Megatron passes on `position_ids` as they are, so that is how this gets its `Row`."""

    scatter_to_sequence_parallel = True  # tells GPTModel that the output is this rank's share

    def __init__(self, weight: nn.Parameter, scale: float, math: Arithmetic) -> None:
        super().__init__()
        self.weight, self._math = weight, math
        self._scale = torch.tensor(scale, dtype=weight.dtype).item()

    def forward(self, input_ids: Tensor, position_ids: Row) -> Tensor:
        rows = input_ids[0] - len(self.weight) * self._math.ranks.tp.rank()
        out = apply(Lookup, self.weight, rows, self._math, position_ids.chunks or ())
        out = (out if self._scale == 1 else out * self._scale).unsqueeze(1)
        # After a frozen table too, autograd must run the layers' backward.
        return out.requires_grad_() if torch.is_grad_enabled() else out


class PolicyHead(nn.Module):
    """Hands on the hidden states: the loss applies the weight, so that no logits are stored."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        return hidden, None


class ValueHead(nn.Module):
    """A critic's last layer. It starts at zero, and each TP rank applies it to its own tokens."""

    def __init__(self, make: WeightMaker, math: Arithmetic) -> None:
        super().__init__()
        self._math = math
        self.weight = make.added(TensorSpec(VALUE_HEAD + "weight", (make.spec.width,)), None).param
        self.bias = make.added(TensorSpec(VALUE_HEAD + "bias", (1,)), None).param

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        values = apply(Value, hidden.squeeze(1), self.weight, self.bias, self._math)
        return values.unsqueeze(1), None
