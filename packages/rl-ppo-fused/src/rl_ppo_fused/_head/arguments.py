"""Checks the arguments of a call to the output layer."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._common import dtensor
from .._common.arguments import (
    KeptIds,
    RowArguments,
    Settings,
    check_cap,
    check_row_arguments,
    check_vocabulary,
    is_per_token,
)
from .._common.checks import LOGIT_DTYPES, check_count, check_tensor
from .._common.group import Group, size_of
from .._common.order import FixedOrder, check_order
from .._common.validation import RaiseOnAllRanks
from .tiles import HeadInputs


@dataclass(frozen=True)
class HeadOptions:
    """The keywords of `linear_log_probs` as they were given, but for those of each token."""

    group: Group
    vocab_size: int | Tensor | None
    order: FixedOrder | None
    soft_cap: float | None
    logit_scale: float
    validate: bool
    entropy: bool = False
    sequence_parallel: bool = False
    tile_tokens: int | None = None


def check_head(
    given: HeadInputs,
    targets: Tensor,
    temperature: float | Tensor,
    keep_mask: Tensor | KeptIds | None,
    options: HeadOptions,
) -> tuple[HeadInputs, RowArguments, Settings]:
    group = dtensor.group_of(given.weight, options.group)
    with RaiseOnAllRanks(group, *given, validate=options.validate) as guard:
        inputs, shard, settings = check_layer(given, replace(options, group=group), guard)
        tokens = inputs.hidden.shape[0] * (size_of(group) if options.sequence_parallel else 1)
        arguments = check_row_arguments(
            dtensor.whole(targets),
            temperature,
            dtensor.own_columns(keep_mask, shard, group),
            options.vocab_size,
            options.logit_scale,
            (tokens, inputs.weight.shape[0]),
            inputs.hidden.device,
        )
    return inputs, arguments, settings


def check_layer(
    given: HeadInputs, options: HeadOptions, guard: RaiseOnAllRanks
) -> tuple[HeadInputs, dtensor.WeightShard, Settings]:
    """Check the layer and the options. `options.group` must come from `dtensor.group_of`."""
    hidden, weight, bias = given
    group = options.group
    order = options.order
    if options.sequence_parallel and dtensor.is_dtensor(hidden):
        raise ValueError("a DTensor says itself how it is sharded, so drop sequence_parallel")
    hidden = dtensor.whole(hidden)
    check_tensor("hidden", hidden, ("tokens", "width"), LOGIT_DTYPES)
    check_tensor("weight", weight, ("local_vocab", hidden.shape[1]), (hidden.dtype,), hidden.device)
    if bias is not None:
        check_tensor("bias", bias, (weight.shape[0],), (hidden.dtype,), hidden.device)
    shard = dtensor.shard_of(weight, bias, group)
    if (main_grad := getattr(shard.weight, "main_grad", None)) is not None:
        shape = tuple(shard.weight.shape)
        check_tensor("weight.main_grad", main_grad, shape, LOGIT_DTYPES, hidden.device)
    guard.local_vocab = shard.local_vocab

    vocab_size = check_vocabulary(shard.local_vocab, options.vocab_size, group)
    if shard.whole_vocab is not None and vocab_size > shard.whole_vocab:
        if options.vocab_size is not None and not is_per_token(options.vocab_size):
            raise ValueError(f"vocab_size is {vocab_size}, but weight has {shard.whole_vocab} rows")
        vocab_size = shard.whole_vocab
    if options.tile_tokens is not None:
        check_count("tile_tokens", options.tile_tokens)
    if order is not None:
        tokens = hidden.shape[0] * (size_of(group) if options.sequence_parallel else 1)
        weight_grad = weight.requires_grad and torch.is_grad_enabled()
        check_order(order, tokens, shard.local_vocab, group, weight_grad)
        if options.tile_tokens is not None and order.product is None:
            raise ValueError("order.chunks are the tiles, so tile_tokens cannot be given too")
        if (shard.whole_vocab or 0) % order.leaves:
            raise ValueError(
                f"weight's {shard.whole_vocab} rows must be a multiple of order.leaves, "
                f"{order.leaves}"
            )
    settings = Settings(
        group,
        shard.local_vocab,
        vocab_size,
        options.entropy,
        check_cap(options.soft_cap, options.logit_scale),
        options.validate,
        options.sequence_parallel,
        options.tile_tokens,
        order,
    )
    return HeadInputs(hidden, shard.weight, shard.bias), shard, settings
