"""Log-probabilities and entropy from logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._common.arguments import (
    KeptIds,
    RowArguments,
    Settings,
    check_cap,
    check_row_arguments,
    check_vocabulary,
)
from .._common.checks import LOGIT_DTYPES, check_tensor
from .._common.devices import kernels_for
from .._common.dtensor import is_dtensor
from .._common.group import Group
from .._common.memory import recycled
from .._common.operators import define_operator, flatten_call
from .._common.rows import Rows, with_adjacent_columns
from .._common.validation import RaiseOnAllRanks, ValueCheck
from . import softmax
from .softmax import NORMALIZERS, PARTIALS, partials_of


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
    vocab_size: int | Tensor | None = None,
    entropy: bool = False,
    *,
    overwrite_logits: bool = False,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    validate: bool = True,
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
        vocab_size: The true vocabulary, or one per token. Columns from it on get no probability
            and no gradient.
        entropy: Whether to return the entropy, which is differentiable.
        overwrite_logits: Lets the backward pass write the gradient over `logits`.
        logit_scale: A positive factor on the logits, applied first.
        soft_cap: Turns the scaled logits into `soft_cap * tanh(logits / soft_cap)`, before the
            temperature.
        validate: If false, the values in the tensors are not checked and the ranks do not compare
            their arguments, so nothing waits for a GPU. A bad target or temperature then gives NaN.
    """
    with RaiseOnAllRanks(group, logits, per_token=PARTIALS, validate=validate) as guard:
        if is_dtensor(logits):
            raise TypeError("logits is a DTensor; pass its local part, and its group as group")
        check_tensor("logits", logits, ("tokens", "local_vocab"), LOGIT_DTYPES)
        tokens, local_vocab = logits.shape
        guard.local_vocab = local_vocab
        most = check_vocabulary(local_vocab, vocab_size, group)
        cap = check_cap(soft_cap, logit_scale)
        settings = Settings(group, local_vocab, most, entropy, cap, validate)
        arguments = check_row_arguments(
            targets, temperature, keep_mask, vocab_size, logit_scale, (tokens, local_vocab),
            logits.device,
        )  # fmt: skip
    if torch.compiler.is_compiling():
        values, entropies, _ = _operator(logits, *flatten_call(arguments, settings))
    else:
        values, entropies = _LogProbs.apply(logits, arguments, settings, overwrite_logits)
    return LogProbs(values, entropies if entropy else None)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, arguments: RowArguments, settings: Settings, overwrite: bool
    ) -> tuple[Tensor, Tensor]:
        values, entropies, normalizers = _forward([logits], arguments, settings)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits, normalizers, *arguments)
        ctx.settings = settings
        ctx.overwrite = overwrite
        return values, entropies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None) -> Any:
        logits, normalizers, *arguments = ctx.saved_tensors
        upstream = normalizers, grad_log_probs, grad_entropy
        rows = RowArguments(*arguments)
        (grad,) = _backward([logits], rows, ctx.settings, upstream, overwrite=ctx.overwrite)
        return grad, None, None, None


def _forward(
    inputs: Sequence[Tensor], arguments: RowArguments, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    (logits,) = inputs
    check = ValueCheck.on(arguments, settings)
    # The kernels must not see a bad target, but the other ranks still expect this gather.
    if check.fault:
        check.share(softmax.empty_partials(len(logits), logits.device))  # raises
    rows = Rows.of(arguments, settings)
    real = with_adjacent_columns(logits[:, : settings.real_columns])
    return softmax.finish(check.share(partials_of(real, rows, settings.entropy)[0]), rows)


def _backward(
    inputs: Sequence[Tensor], arguments: RowArguments, settings: Settings, upstream: Any,
    wanted: object = None, overwrite: bool = False,
) -> list[Tensor]:  # fmt: skip
    (logits,) = inputs
    normalizers, grad_log_probs, grad_entropy = upstream
    tokens, local_vocab = logits.shape
    # Rows that share memory, as after `expand`, cannot each hold a gradient.
    if overwrite and logits.stride(1) == 1 and logits.stride(0) >= local_vocab:
        # Whatever else saved the logits, or a second backward pass, now raises an error.
        torch.autograd.graph.increment_version(logits)
        grad = logits.detach()
    else:
        grad = recycled((tokens, local_vocab), logits.dtype, logits.device)
    real = slice(0, settings.real_columns)
    if tokens and real.stop:
        rows = Rows.of(arguments, settings).columns(real)
        kernels_for("_log_probs", logits.device).gradient(
            with_adjacent_columns(logits[:, real]),
            rows,
            softmax.coefficients(normalizers, rows, grad_log_probs, grad_entropy),
            grad_entropy is not None,
            grad[:, real],
        )
    grad[:, real.stop :] = 0
    return [grad]


_operator = define_operator("log_probs", ["Tensor logits"], _forward, _backward, NORMALIZERS)
