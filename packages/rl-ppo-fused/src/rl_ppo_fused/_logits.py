"""The forward and backward pass over stored logits."""

import torch
from torch import Tensor

from . import _softmax
from ._arguments import RowArguments
from ._kernels import kernels_for
from ._memory import allocate
from ._rows import Rows, with_adjacent_columns
from ._settings import Settings
from ._verdict import Verdict


def forward_pass(
    logits: Tensor, arguments: RowArguments, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    verdict = Verdict.on(arguments, settings)
    if verdict.fault:
        verdict.share(_softmax.empty_partials(len(logits), logits.device))  # raises
    rows = Rows.of(arguments, settings)
    real = with_adjacent_columns(logits[:, : settings.real_columns])
    return _softmax.finish(verdict.share(partials_of(real, rows, settings.entropy)[0]), rows)


def partials_of(logits: Tensor, rows: Rows, entropy: bool, parts: int = 1) -> Tensor:
    """`Kernels.partials`, also for an empty matrix."""
    if not logits.numel():
        return _softmax.empty_partials(len(logits), logits.device).expand(parts, -1, -1)
    return kernels_for(logits.device).partials(logits, rows, entropy, parts)


def backward_pass(
    logits: Tensor,
    arguments: RowArguments,
    settings: Settings,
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
    real = slice(0, settings.real_columns)
    if tokens and real.stop:
        rows = Rows.of(arguments, settings).columns(real)
        kernels_for(logits.device).gradient(
            with_adjacent_columns(logits[:, real]),
            rows,
            _softmax.coefficients(normalizers, rows, grad_log_probs, grad_entropy),
            grad_entropy is not None,
            grad[:, real],
        )
    grad[:, real.stop :] = 0
    return grad
