"""The modules that Megatron's `GPTModel` is built from, in place of Transformer Engine's.

Each only holds a block's parameters for Megatron, and hands it the `RankOps`. Blocks are plain
objects, as a module's call takes longer than a few tokens' kernel. Megatron passes hidden states
as `[tokens, 1, width]`: a packed row is a batch of one.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rl_megatron._families.blocks.block import Block
from rl_megatron._model.ops import Binding, RankOps


class _BlockModule(nn.Module):
    def __init__(self, block: Block, binding: Binding, **_: Any) -> None:
        super().__init__()
        self.block = block
        self.held = nn.ParameterList(binding.bind(block))


class LayerModule(_BlockModule):
    def __init__(self, block: Block, binding: Binding, number: int, **_: Any) -> None:
        super().__init__(block, binding)
        self.layer_number = number + 1  # Megatron reads this

    def forward(
        self, hidden_states: Tensor, packed_seq_params: Any, **_: Any
    ) -> tuple[Tensor, None]:
        out = self.block.forward(hidden_states.squeeze(1), packed_seq_params.ops)
        return out.unsqueeze(1), None


class InputModule(_BlockModule):
    """Megatron passes on `position_ids` as they are, so that is how this gets its `RankOps`."""

    scatter_to_sequence_parallel = True  # tells GPTModel that the output is this rank's share

    def forward(self, input_ids: Tensor, position_ids: RankOps) -> Tensor:
        out = self.block.forward(input_ids[0], position_ids).unsqueeze(1)
        # After a frozen table too, autograd must run the layers' backward.
        return out.requires_grad_() if torch.is_grad_enabled() else out


class HeadModule(_BlockModule):
    """Hands on the hidden states. Megatron cannot give it a `RankOps`, so its caller runs it."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        return hidden, None


def run_stage(stage: Any, given: Tensor, ops: RankOps) -> Tensor:
    """A stage's forward pass for decoding, past Megatron's modules.

    It goes from token ids, or the previous stage's hidden states, to the next stage's, or to what
    the output matrix takes.
    """
    hidden = stage.embedding.block.forward(given, ops) if stage.pre_process else given
    for layer in stage.decoder.layers:
        hidden = layer.block.forward(hidden, ops)
    return stage.output_layer.block.forward(hidden, ops) if stage.post_process else hidden
