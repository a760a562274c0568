"""A stage's forward pass as bare kernel calls, for the sampler.

It does what `layers.py` does under Megatron's modules, with the same kernels and so the same
bits. Those modules take longer than the arithmetic when a step has only a few tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_megatron._model import kernels
from rl_megatron._model.arithmetic import Arithmetic, Matrix
from rl_megatron._model.layers import Row


class BareLayer:
    def __init__(self, layer: Any, math: Arithmetic) -> None:
        attention, config = layer.self_attention, layer.config
        self.number, self._math, self._eps = layer.layer_number - 1, math, config.layernorm_epsilon
        self._attention_norm = _weight(layer.input_layernorm)
        self._qkv = Matrix(_weight(attention.linear_qkv))
        self._qkv_bias = attention.linear_qkv.bias
        self._head_norms = None
        if attention.q_layernorm is not None:
            self._head_norms = _weight(attention.q_layernorm), _weight(attention.k_layernorm)
        self._output = Matrix(_weight(attention.linear_proj), 1)
        self._mlp_norm = _weight(layer.pre_mlp_layernorm)
        self._gate_up = Matrix(layer.mlp.gate_up.detach(), parts=2)
        self._down = Matrix(layer.mlp.down.detach(), 1)
        # Each key-value head's rows are its queries', then its key's and its value's.
        self._queries = config.num_attention_heads // config.num_query_groups
        self._head_dim = config.kv_channels

    def __call__(self, hidden: Tensor, row: Row) -> Tensor:
        """`hidden` is this rank's share of the tokens, `[share, width]`. It is changed in place."""
        math, eps = self._math, self._eps
        normal = kernels.normalize(hidden, self._attention_norm, eps)
        qkv = math.expand(math.gather_tokens(normal), self._qkv)
        if self._qkv_bias is not None:
            qkv += self._qkv_bias
        hidden += math.contract(self._attend(qkv, row), self._output)
        normal = kernels.normalize(hidden, self._mlp_norm, eps)
        wide = math.expand(math.gather_tokens(normal), self._gate_up)
        hidden += math.contract(kernels.swiglu(wide), self._down)
        return hidden

    def _attend(self, qkv: Tensor, row: Row) -> Tensor:
        (count, _), tokens, size = qkv.shape, row.angles.shape[0], self._head_dim
        heads = (qkv[:tokens] if count > tokens else qkv).view(tokens, -1, self._queries + 2, size)
        q, k, v = heads.split_with_sizes((self._queries, 1, 1), 2)
        q, k = q.reshape(tokens, -1, size), k.squeeze(2)
        if self._head_norms is not None:
            q = kernels.normalize(q, self._head_norms[0], self._eps)
            k = kernels.normalize(k, self._head_norms[1], self._eps)
        q, k = kernels.rotate(q, row.angles), kernels.rotate(k, row.angles)
        out = row.attend(self.number, q, k, v.squeeze(2)).flatten(1)
        return F.pad(out, (0, 0, 0, count - tokens)) if count > tokens else out


class BareStage:
    """From token ids or the last stage's hidden states to the next's, or to the head's input."""

    def __init__(self, stage: Any, math: Arithmetic) -> None:
        self.layers = [BareLayer(layer, math) for layer in stage.decoder.layers]
        self.is_first, self.is_last = stage.pre_process, stage.post_process
        self._stage = stage
        # Inference mode halves the cost of a view, but gloo's threads cannot write its tensors.
        self._is_alone = math.ranks.tp.size() == 1

    def __call__(self, given: Tensor, row: Row) -> Tensor:
        with torch.inference_mode(self._is_alone), torch.no_grad():
            hidden = self._stage.embedding(given[None]).squeeze(1) if self.is_first else given
            for layer in self.layers:
                hidden = layer(hidden, row)
            return self._stage.decoder.final_layernorm(hidden) if self.is_last else hidden


def _weight(module: Any) -> Any:
    return module.weight.detach()
