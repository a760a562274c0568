"""The forward and backward pass over stored logits."""

import torch
from torch import Tensor

from . import _softmax
from ._group import Group, rank_in
from ._kernels import kernels_for
from ._memory import allocate
from ._rows import RowArguments, Rows, with_adjacent_columns
from ._verdict import Verdict


def real_columns(local_vocab: int, vocab_size: int, group: Group) -> slice:
    """This rank's columns that are not padding."""
    return slice(0, min(local_vocab, max(0, vocab_size - rank_in(group) * local_vocab)))


def forward_pass(
    logits: Tensor, arguments: RowArguments, group: Group, vocab_size: int, entropy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, local_vocab = logits.shape
    verdict = Verdict(arguments, local_vocab, vocab_size)
    if verdict.fault:
        verdict.share(group, _softmax.empty_partials(tokens, logits.device))  # raises
    real = real_columns(local_vocab, vocab_size, group)
    rows = Rows.of(arguments, rank_in(group) * local_vocab, vocab_size).columns(real)
    if tokens and real.stop:
        kernels = kernels_for(logits.device)
        partials = kernels.partials(with_adjacent_columns(logits[:, real]), rows, entropy)
    else:
        partials = _softmax.empty_partials(tokens, logits.device)
    return _softmax.finish(verdict.share(group, partials), rows)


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
