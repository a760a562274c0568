"""Log-probabilities and entropy from logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _softmax
from ._checks import LOGIT_DTYPES, check_tensor
from ._group import Group, gather, rank_in
from ._kernels import kernels_for
from ._memory import allocate
from ._rows import (
    KeptIds,
    RowArguments,
    Rows,
    check_row_arguments,
    check_values,
    check_vocabulary,
    with_adjacent_columns,
)


class LogProbs(NamedTuple):
    """One float32 value per token. `entropy` is `None` unless it was asked for."""

    log_probs: Tensor
    entropy: Tensor | None


def log_probs(
    logits: Tensor,
    targets: Tensor,
    group: Group = None,
    temperature: float | Tensor = 1.0,
    keep_mask: Tensor | KeptIds | None = None,
    vocab_size: int | None = None,
    entropy: bool = False,
    *,
    overwrite_logits: bool = False,
) -> LogProbs:
    """Each target's log-probability under `softmax(logits / temperature)`, and the entropy.

    Args:
        logits: `[tokens, local_vocab]`, in float32, bfloat16 or float16.
        targets: `[tokens]`, ids of the whole vocabulary.
        group: The tensor-parallel group. Rank `r` holds the columns from `r * local_vocab` on,
            and every rank gets the whole result. `None` means not sharded.
        temperature: A positive number, or one per token. It applies to the entropy too.
        keep_mask: `[tokens, local_vocab]` booleans, or `KeptIds`. The log-probability is
            normalised over the kept columns and the target. The entropy ignores it.
        vocab_size: The true vocabulary. Columns beyond it get no probability and no gradient.
        entropy: Whether to return the entropy, which is differentiable.
        overwrite_logits: Lets the backward pass write the gradient over `logits`.
    """
    check_tensor("logits", logits, ("tokens", "local_vocab"), LOGIT_DTYPES)
    tokens, local_vocab = logits.shape
    vocab_size = check_vocabulary(local_vocab, vocab_size, group)
    arguments = check_row_arguments(
        targets, temperature, keep_mask, tokens, local_vocab, logits.device
    )
    values, entropies = _LogProbs.apply(
        logits, arguments, group, vocab_size, entropy, overwrite_logits
    )
    return LogProbs(values, entropies if entropy else None)


def real_columns(local_vocab: int, vocab_size: int, group: Group) -> slice:
    """This rank's columns that are not padding."""
    return slice(0, min(local_vocab, max(0, vocab_size - rank_in(group) * local_vocab)))


def forward_pass(
    logits: Tensor, arguments: RowArguments, group: Group, vocab_size: int, entropy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    check_values(arguments, vocab_size)
    tokens, local_vocab = logits.shape
    real = real_columns(local_vocab, vocab_size, group)
    rows = Rows.of(arguments, rank_in(group) * local_vocab, vocab_size).columns(real)
    if tokens and real.stop:
        kernels = kernels_for(logits.device)
        partials = kernels.partials(with_adjacent_columns(logits[:, real]), rows, entropy)
    else:
        partials = _softmax.empty_partials(tokens, logits.device)
    return _softmax.finish(gather(partials[None], group), rows)


def backward_pass(
    logits: Tensor,
    arguments: RowArguments,
    group: Group,
    vocab_size: int,
    normalizers: Tensor,
    grad_log_probs: Tensor | None,
    grad_entropy: Tensor | None,
    overwrite: bool = False,
) -> Tensor:
    tokens, local_vocab = logits.shape
    # Rows that share memory, as after `expand`, cannot each hold a gradient.
    if overwrite and logits.stride(1) == 1 and logits.stride(0) >= local_vocab:
        # Whatever else saved the logits, or a second backward pass, now raises an error.
        torch.autograd.graph.increment_version(logits)
        grad = logits.detach()
    else:
        grad = allocate((tokens, local_vocab), logits.dtype, logits.device)
    real = real_columns(local_vocab, vocab_size, group)
    if tokens and real.stop:
        rows = Rows.of(arguments, rank_in(group) * local_vocab, vocab_size).columns(real)
        kernels_for(logits.device).gradient(
            with_adjacent_columns(logits[:, real]),
            rows,
            _softmax.coefficients(normalizers, rows, grad_log_probs, grad_entropy),
            grad_entropy is not None,
            grad[:, real],
        )
    grad[:, real.stop :] = 0
    return grad


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        arguments: RowArguments,
        group: Group,
        vocab_size: int,
        entropy: bool,
        overwrite: bool,
    ) -> tuple[Tensor, Tensor]:
        values, entropies, normalizers = forward_pass(logits, arguments, group, vocab_size, entropy)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits, normalizers, *arguments)
        ctx.group, ctx.vocab_size, ctx.overwrite = group, vocab_size, overwrite
        return values, entropies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None) -> Any:
        logits, normalizers, *arguments = ctx.saved_tensors
        grad = backward_pass(
            logits,
            RowArguments(*arguments),
            ctx.group,
            ctx.vocab_size,
            normalizers,
            grad_log_probs,
            grad_entropy,
            ctx.overwrite,
        )
        return grad, None, None, None, None, None
