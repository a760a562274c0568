"""A stage's forward pass without Megatron's modules, which take longer than a few tokens do."""

from typing import Any

import torch
from torch import Tensor

from rl_megatron._model.row import Row


def run_stage(stage: Any, given: Tensor, row: Row) -> Tensor:
    """From token ids or the last stage's hidden states to the next's, or to the head's input."""
    # Inference mode halves the cost of a view, but gloo's threads cannot write its tensors.
    is_alone = row.ranks.tp.size() == row.ranks.ep.size() == 1
    with torch.inference_mode(is_alone), torch.no_grad():
        hidden = stage.embedding(given[None], row).squeeze(1) if stage.pre_process else given
        for layer in stage.decoder.layers:
            hidden = layer.run(hidden, row)
        return stage.decoder.final_layernorm(hidden) if stage.post_process else hidden
