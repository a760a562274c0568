"""Log-probabilities and entropy from hidden states, without storing the logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._common.arguments import KeptIds, RowArguments, Settings
from .._common.group import Group
from .._common.operators import define_operator, flatten_call, outside_graph
from .._common.order import FixedOrder
from .._common.validation import ValueCheck
from .._log_probs.api import LogProbs
from .._log_probs.softmax import NORMALIZERS
from .arguments import HeadOptions, check_head
from .grads import HeadGrads
from .tiles import HeadInputs, TiledHead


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
        values, entropies, _ = operator(*inputs, *flatten_call(arguments, settings))
    else:
        values, entropies = outside_graph(_LinearLogProbs.apply)(*inputs, arguments, settings)
    return LogProbs(values, entropies if entropy else None)


def fits_in_graph(weight: Tensor, settings: Settings) -> bool:
    """A compiled graph cannot hold a gradient that goes anywhere but to autograd."""
    is_plain = settings.order is None and not hasattr(weight, "main_grad")
    return torch.compiler.is_compiling() and is_plain


def _forward(inputs: Sequence[Any], arguments: RowArguments, settings: Settings) -> Any:
    ValueCheck.on(arguments, settings).share()
    return TiledHead(HeadInputs(*inputs), arguments, settings, weight_grad=False).score_all()


def recompute_grads(
    inputs: Sequence[Any], arguments: RowArguments, settings: Settings, upstream: Any,
    wanted: Sequence[bool], main_grad: Tensor | None = None,
) -> HeadGrads:  # fmt: skip
    """The backward pass, which makes each tile's logits again since they were not stored."""
    head = TiledHead(HeadInputs(*inputs), arguments, settings, weight_grad=wanted[1])
    grads = head.new_grads(wanted, main_grad)
    normalizers, *slopes = upstream
    for tile in head.tiles:
        by_value, by_entropy = (None if x is None else x[tile] for x in slopes)
        head.backpropagate(tile, normalizers[:, tile], by_value, by_entropy, grads, recompute=True)
    return grads


operator = define_operator(
    "linear_log_probs",
    ["Tensor hidden", "Tensor weight", "Tensor? bias"],
    _forward,
    lambda *call: recompute_grads(*call).for_autograd(),
    NORMALIZERS,
)


class _LinearLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> tuple[Tensor, Tensor]:
        hidden, weight, bias, arguments, settings = call
        values, entropies, normalizers = _forward((hidden, weight, bias), arguments, settings)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, bias, normalizers, *arguments)
        ctx.settings = settings
        # Saved-tensor hooks may hand back a copy of the weight, without its main_grad.
        ctx.parameter = weight
        return values, entropies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None) -> Any:
        hidden, weight, bias, normalizers, *arguments = ctx.saved_tensors
        call = (hidden, weight, bias), RowArguments(*arguments), ctx.settings
        upstream = normalizers, grad_log_probs, grad_entropy
        main_grad = getattr(ctx.parameter, "main_grad", None)
        grads = recompute_grads(*call, upstream, ctx.needs_input_grad[:3], main_grad)
        return *grads.for_autograd(), None, None
