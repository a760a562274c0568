"""Log-probabilities and entropy from hidden states, without storing the logits."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._arguments import KeptIds, RowArguments
from ._group import Group
from ._head import Head, HeadInputs
from ._head_call import HeadOptions, check_head
from ._head_grads import HeadGrads
from ._log_probs import LogProbs
from ._operators import fits_in_graph, outside_graph, score_in_graph
from ._order import FixedOrder
from ._settings import Settings
from ._verdict import Verdict


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    group: Group = None,
    temperature: float | Tensor = 1.0,
    keep_mask: Tensor | KeptIds | None = None,
    vocab_size: int | Tensor | None = None,
    entropy: bool = False,
    *,
    sequence_parallel: bool = False,
    tile_tokens: int | None = None,
    order: FixedOrder | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    validate: bool = True,
) -> LogProbs:
    """`log_probs(hidden @ weight.T + bias, ...)`, holding one tile of logits at a time.

    The gradient of `hidden` is summed over `group` here, so this replaces Megatron's output layer
    with its copy region. If `weight` has a `main_grad` buffer, its gradient is added to that.

    Args:
        hidden: `[tokens, width]`.
        weight: `[local_vocab, width]`, in the dtype of `hidden`. A `Shard(0)` DTensor means tensor
            parallelism over its mesh, and needs no `group`.
        sequence_parallel: `hidden` holds only this rank's equal, consecutive share of the tokens.
            All other arguments, and the result, still cover every token.
        tile_tokens: Tokens in a tile; by default it follows from the vocabulary and the device.
        order: Makes the bits independent of the layout.
        bias: One number for each row of `weight`.
    """
    options = HeadOptions(
        group, vocab_size, order, soft_cap, logit_scale, validate, entropy, sequence_parallel,
        tile_tokens,
    )  # fmt: skip
    inputs, arguments, settings = check_head(
        HeadInputs(hidden, weight, bias), targets, temperature, keep_mask, options
    )
    if fits_in_graph(inputs.weight, settings):
        values, entropies = score_in_graph(*inputs, arguments, settings)
    else:
        values, entropies = outside_graph(_LinearLogProbs.apply)(*inputs, arguments, settings)
    return LogProbs(values, entropies if entropy else None)


class _LinearLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        arguments: RowArguments,
        settings: Settings,
    ) -> tuple[Tensor, Tensor]:
        Verdict.on(arguments, settings).share()
        head = Head(HeadInputs(hidden, weight, bias), arguments, settings, weight_grad=False)
        values, entropies, normalizers = head.score_all()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, bias, normalizers, *arguments)
        # Saved-tensor hooks may hand back a copy of the weight, without its main_grad.
        ctx.settings, ctx.parameter = settings, weight
        return values, entropies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None) -> Any:
        hidden, weight, bias, normalizers, *arguments = ctx.saved_tensors
        inputs, wanted = HeadInputs(hidden, weight, bias), ctx.needs_input_grad[:3]
        head = Head(inputs, RowArguments(*arguments), ctx.settings, weight_grad=wanted[1])
        main_grad = getattr(ctx.parameter, "main_grad", None)
        grads = HeadGrads(head.inputs, ctx.settings, wanted, main_grad)
        head.backpropagate_all(normalizers, grad_log_probs, grad_entropy, grads)
        return *grads.for_autograd(), None, None
