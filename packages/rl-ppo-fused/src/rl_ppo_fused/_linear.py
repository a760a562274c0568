"""Log-probabilities and entropy from hidden states, without storing the logits."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._checks import LOGIT_DTYPES, check_count, check_tensor
from ._group import Group, size_of
from ._head import Head
from ._head_settings import HeadSettings
from ._log_probs import LogProbs
from ._operators import outside_graph, score_in_graph
from ._order import FixedOrder, check_order
from ._refusal import SharedRefusal
from ._rows import KeptIds, RowArguments, check_row_arguments, check_vocabulary


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    group: Group = None,
    temperature: float | Tensor = 1.0,
    keep_mask: Tensor | KeptIds | None = None,
    vocab_size: int | None = None,
    entropy: bool = False,
    *,
    sequence_parallel: bool = False,
    tile_tokens: int | None = None,
    order: FixedOrder | None = None,
) -> LogProbs:
    """`log_probs(hidden @ weight.T, ...)`, holding one tile of logits at a time.

    The gradient of `hidden` is summed over `group` here, so this replaces Megatron's output layer
    with its copy region. If `weight` has a `main_grad` buffer, its gradient is added to that.

    Args:
        hidden: `[tokens, width]`.
        weight: `[local_vocab, width]`, in the dtype of `hidden`.
        sequence_parallel: `hidden` holds only this rank's equal, consecutive share of the tokens.
            All other arguments, and the result, still cover every token.
        tile_tokens: Tokens in a tile; by default it follows from the vocabulary and the device.
        order: Makes the bits independent of the layout. Its chunks are the tiles.
    """
    arguments, settings = check_head(
        hidden, weight, targets, group, temperature, keep_mask, vocab_size, entropy,
        sequence_parallel, tile_tokens, order,
    )  # fmt: skip
    # A compiled graph cannot hold a gradient that goes anywhere but to autograd.
    if torch.compiler.is_compiling() and order is None and not hasattr(weight, "main_grad"):
        values, entropies = score_in_graph(
            hidden, weight, arguments, group, settings.vocab_size, entropy, sequence_parallel,
            tile_tokens,
        )  # fmt: skip
    else:
        values, entropies = outside_graph(_LinearLogProbs.apply)(
            hidden, weight, arguments, settings
        )
    return LogProbs(values, entropies if entropy else None)


def check_head(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    group: Group,
    temperature: float | Tensor,
    keep_mask: Tensor | KeptIds | None,
    vocab_size: int | None,
    entropy: bool,
    sequence_parallel: bool,
    tile_tokens: int | None,
    order: FixedOrder | None,
) -> tuple[RowArguments, HeadSettings]:
    with SharedRefusal(group, hidden, weight) as refusal:
        check_tensor("hidden", hidden, ("tokens", "width"), LOGIT_DTYPES)
        check_tensor(
            "weight", weight, ("local_vocab", hidden.shape[1]), (hidden.dtype,), hidden.device
        )
        if (main_grad := getattr(weight, "main_grad", None)) is not None:
            check_tensor(
                "weight.main_grad", main_grad, tuple(weight.shape), LOGIT_DTYPES, weight.device
            )
        local_vocab = refusal.local_vocab = weight.shape[0]
        vocab_size = check_vocabulary(local_vocab, vocab_size, group)
        tokens = hidden.shape[0] * (size_of(group) if sequence_parallel else 1)
        arguments = check_row_arguments(
            targets, temperature, keep_mask, tokens, local_vocab, hidden.device
        )
        if tile_tokens is not None:
            check_count("tile_tokens", tile_tokens)
        if order is not None:
            if tile_tokens is not None:
                raise ValueError("order.chunks are the tiles, so tile_tokens cannot be given too")
            check_order(order, tokens, local_vocab, group)
    return arguments, HeadSettings(
        group, vocab_size, entropy, sequence_parallel, tile_tokens, order
    )


class _LinearLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, arguments: RowArguments, settings: HeadSettings
    ) -> tuple[Tensor, Tensor]:
        values, entropies, normalizers = Head(hidden, weight, arguments, settings).score_all()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, normalizers, *arguments)
        # Saved-tensor hooks may hand back a copy of the weight, without its main_grad.
        ctx.settings, ctx.parameter = settings, weight
        return values, entropies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None) -> Any:
        hidden, weight, normalizers, *arguments = ctx.saved_tensors
        head = Head(hidden, weight, RowArguments(*arguments), ctx.settings, checked=True)
        grads = head.new_grads(getattr(ctx.parameter, "main_grad", None), *ctx.needs_input_grad[:2])
        head.backpropagate_all(normalizers, grad_log_probs, grad_entropy, grads)
        return *grads.for_autograd(), None, None
