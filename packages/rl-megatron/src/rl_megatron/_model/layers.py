"""The modules that Megatron's `GPTModel` is built from, in place of Transformer Engine's.

Megatron passes hidden states as `[tokens, 1, width]`: a packed row is a batch of one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_megatron._dist.megatron import TransformerConfig
from rl_megatron._model import functions
from rl_megatron._model.arithmetic import Arithmetic, Chunks, Matrix
from rl_megatron._model.functions import apply


@dataclass(frozen=True)
class Row:
    """What the layers need to know about one micro-batch's packed tokens.

    The real tokens come first; filler brings the row to a multiple of TP. `angles` are
    the real tokens' rotary cosines and sines. `attend` takes a layer's
    number and the real tokens' queries, keys and values: it knows which keys each token sees.
    """

    attend: Callable[[int, Tensor, Tensor, Tensor], Tensor]
    angles: Tensor
    chunks: Chunks


class Context:
    """Shared by one model's layers, since Megatron passes a linear layer nothing but its input."""

    row: Row

    def __init__(self, math: Arithmetic, device: torch.device) -> None:
        self.math, self.device = math, device


class _Layer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.context: Context = config.context
        self._dtype, self._tp = config.params_dtype, config.tensor_model_parallel_size

    def _zeros(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.zeros(shape, dtype=self._dtype, device=self.context.device))

    def _multiply(self, function: Any, x: Tensor, matrix: Matrix) -> Tensor:
        math, chunks = self.context.math, self.context.row.chunks
        return apply(function, x.squeeze(1), matrix.param, matrix, math, chunks)


class RMSNorm(_Layer):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(config)
        self.eps, self.weight = eps, self._zeros(hidden_size)
        # Each TP rank sees its own tokens or heads, so Megatron must add up their gradients.
        vars(self.weight)["sequence_parallel"] = True

    def forward(self, x: Tensor) -> Tensor:
        return apply(functions.Normalize, x, self.weight, self.eps, self.context.math)


class QueryKeyValue(_Layer):
    def __init__(
        self, width: int, columns: int, *, config: TransformerConfig, bias: bool, **_: Any
    ) -> None:
        super().__init__(config)
        self.weight = self._zeros(columns // self._tp, width)
        self.bias = self._zeros(columns // self._tp) if bias else None

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        out = self._multiply(functions.Expand, x, Matrix(self.weight))
        if self.bias is not None:
            out = apply(functions.AddBias, out, self.bias, self.context.math)
        return out.unsqueeze(1), None


class PackedAttention(_Layer):
    """Rotary embedding, then the row's own attention."""

    def __init__(self, config: TransformerConfig, layer_number: int, **_: Any) -> None:
        super().__init__(config)
        self._layer = layer_number - 1

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        row, filler = self.context.row, len(q) - len(self.context.row.angles)
        q, k, v = (x.squeeze(1)[:-filler] if filler else x.squeeze(1) for x in (q, k, v))
        q, k = (apply(functions.Rotate, x, row.angles) for x in (q, k))
        out = row.attend(self._layer, q, k, v).flatten(1)
        return (F.pad(out, (0, 0, 0, filler)) if filler else out).unsqueeze(1)


class AttentionOutput(_Layer):
    def __init__(self, columns: int, width: int, *, config: TransformerConfig, **_: Any) -> None:
        super().__init__(config)
        self.weight = self._zeros(width, columns // self._tp)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return self._multiply(functions.Contract, x, Matrix(self.weight, 1)).unsqueeze(1), None


class GatedMLP(_Layer):
    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__(config)
        held = config.ffn_hidden_size // self._tp
        self.gate_up = self._zeros(2 * held, config.hidden_size)
        self.down = self._zeros(config.hidden_size, held)

    def forward(self, x: Tensor, **_: Any) -> tuple[Tensor, None]:
        wide = self._multiply(functions.Expand, x, Matrix(self.gate_up, parts=2))
        out = self._multiply(functions.GatedContract, wide, Matrix(self.down, 1))
        return out.unsqueeze(1), None


class Embedding(_Layer):
    """Takes over Megatron's vocabulary-parallel table, which its tied-weight code looks for."""

    scatter_to_sequence_parallel = True  # tells GPTModel that the output is this rank's share

    def __init__(self, config: TransformerConfig, word_embeddings: Any) -> None:
        super().__init__(config)
        self.word_embeddings = word_embeddings

    def forward(self, input_ids: Tensor, **_: Any) -> Tensor:
        table, context = self.word_embeddings, self.context
        rows = input_ids[0] - table.vocab_start_index
        out = apply(functions.Lookup, table.weight, rows, context.math, context.row.chunks)
        return out.unsqueeze(1)


class PolicyHead(nn.Module):
    """Hands on the hidden states: the loss applies the weight, so that no logits are stored."""

    def __init__(self, weight: nn.Parameter | None) -> None:
        super().__init__()
        self.weight = weight  # None where this stage's embedding serves

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        return hidden, None


class ValueHead(_Layer):
    """A critic's last layer. It starts at zero, and each TP rank applies it to its own tokens."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.weight, self.bias = self._zeros(config.hidden_size), self._zeros(1)
        for param in self.parameters():
            vars(param)["sequence_parallel"] = True

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        values = apply(functions.Dot, hidden.squeeze(1), self.weight, self.context.math)
        return apply(functions.AddBias, values, self.bias, self.context.math).unsqueeze(1), None
