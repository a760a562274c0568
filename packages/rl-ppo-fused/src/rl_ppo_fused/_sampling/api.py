"""Drawing one token a row, with the log-probability that training will give it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._common import dtensor
from .._common.arguments import KeptIds, Settings, check_cap, check_vocabulary
from .._common.checks import LOGIT_DTYPES, check_tensor
from .._common.devices import kernels_for
from .._common.group import Group, gather, size_of
from .._common.order import FixedOrder, check_order
from .._common.rows import Rows, with_adjacent_columns
from .._common.validation import RaiseOnAllRanks, ValueCheck
from .._head.arguments import HeadOptions, check_layer
from .._head.projection import partials_as_projected, projection_for
from .._head.tiles import HeadInputs, cut_tokens, tallest
from .._log_probs import softmax
from .rules import SamplingArguments, SamplingRows


class Draw(NamedTuple):
    """The sampled tokens and their log-probabilities, the same on every rank of the group.

    Attributes:
        tokens: `[rows]`, int64.
        log_probs: `[rows]`, float32, under the distribution that was drawn from. NaN for a row
            that has a NaN or +inf, or no finite logit.
        kept: What top-p and top-k kept, ascending, to be given to training as `keep_mask`. A row
            that used neither lists `KeptIds.ALL`, and it is `None` if no row did. On CUDA, `ids`
            has spare room from `offsets[-1]` on, as its length cannot be known without waiting.
    """

    tokens: Tensor
    log_probs: Tensor
    kept: KeptIds | None


@torch.no_grad()
def draw(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_p: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    vocab_size: int | Tensor | None = None,
    group: Group = None,
    order: FixedOrder | None = None,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
) -> Draw:
    """Draws a token from each row of logits, which may be sharded as for `log_probs`.

    It is batch-invariant: a token depends only on its row's logits, options, seed and position. Its
    log-probability has the bits that `log_probs` gives, or with `order` those of the linear forms.
    Nothing here waits for a GPU: tensors of one entry a row may be on the host, and are checked
    if they are.

    Args:
        logits: `[rows, local_vocab]`, in float32, bfloat16 or float16.
        seeds: `[rows]`, int64. All 64 bits count.
        positions: `[rows]`, int64. Each pair of seed and position has its own random numbers.
        temperature: 0 takes the likeliest id, the lowest on a tie, ignores `top_p` and `top_k`,
            and gives the log-probability at temperature 1.
        top_p: Keeps the fewest likeliest ids that hold this share of what `top_k` left.
        top_k: Keeps this many of the likeliest ids; 0 keeps all. Both also keep whatever ties
            with the last id kept.
        vocab_size: Ids from here on are never drawn. Like the three above, one number or one a row.
    """
    request = SamplingArguments(
        seeds, positions, temperature, top_p, top_k, vocab_size, logit_scale
    )
    on_host = _is_on_host(logits)
    with RaiseOnAllRanks(group, logits, validate=on_host) as guard:
        check_tensor("logits", logits, ("rows", "local_vocab"), LOGIT_DTYPES)
        local_vocab = guard.local_vocab = logits.shape[1]
        if order is not None:
            check_order(order, None, local_vocab, group)
        most = check_vocabulary(local_vocab, vocab_size, group)
        cap = check_cap(soft_cap, logit_scale)
        settings = Settings(group, local_vocab, most, cap=cap, validate=on_host, order=order)
        rows = request.check(len(logits), settings, logits.device)
    _agree(rows, settings)
    return _draw(with_adjacent_columns(logits), rows, settings, blocks=None)


@torch.no_grad()
def linear_draw(
    hidden: Tensor,
    weight: Tensor,
    seeds: Tensor,
    positions: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_p: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    vocab_size: int | Tensor | None = None,
    group: Group = None,
    order: FixedOrder | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
    never: Sequence[int] = (),
) -> Draw:
    """`draw(hidden @ weight.T + bias, ...)`, with the layer given as for `linear_log_probs`.

    With `order.product`, a log-probability has the bits that `linear_log_probs` and `linear_loss`
    give that token in any batch, for the same options and kept ids. Without it, they agree to the
    bit on the same batch, and to rounding on another.

    `never` has a few ids that are not drawn or kept, such as an image's placeholder. They still
    count in the log-probability's softmax, so training needs no word of them.
    """
    request = SamplingArguments(
        seeds, positions, temperature, top_p, top_k, vocab_size, logit_scale
    )
    group = dtensor.group_of(weight, group)
    on_host = _is_on_host(hidden)
    options = HeadOptions(group, vocab_size, order, soft_cap, logit_scale, validate=on_host)
    with RaiseOnAllRanks(group, hidden, weight, validate=on_host) as guard:
        inputs, _, settings = check_layer(HeadInputs(hidden, weight, bias), options, guard)
        hidden, weight, bias = inputs
        if never and soft_cap is not None:
            raise ValueError("never cannot be used with soft_cap, which would bring the ids back")
        rows = request.check(len(hidden), settings, hidden.device)
    _agree(rows, settings)

    cuts = cut_tokens(len(hidden), settings, hidden.device, weight_grad=False)
    projection = projection_for(weight, bias, settings, tallest(cuts))
    if len(cuts) == 1:
        logits = projection.logits(hidden)
    else:
        logits = hidden.new_zeros(len(hidden), settings.local_vocab, dtype=torch.float32)
        for start, stop in cuts:
            tile = projection.logits(hidden[start:stop])
            logits[start:stop, : tile.shape[1]] = tile
    return _draw(logits, rows, settings, projection.blocks, never)


def _is_on_host(value: object) -> bool:
    return not isinstance(value, Tensor) or value.is_cpu


def _agree(rows: SamplingRows, settings: Settings) -> None:
    if settings.validate and size_of(settings.group) > 1:
        shared = torch.cat([rows.seeds, rows.positions, rows.seeds.new_tensor([rows.truncated])])
        ValueCheck(None, settings, "seeds, positions or options", shared).share()


def _draw(
    logits: Tensor,
    rows: SamplingRows,
    settings: Settings,
    blocks: list[slice] | None,
    never: Sequence[int] = (),
) -> Draw:
    """Choose each row's token, then score it. `logits` may lack columns that are padding."""
    if not len(logits):
        return Draw(rows.seeds.clone(), rows.scale.clone(), None)
    kernels = kernels_for("_sampling", logits.device)
    group = settings.group
    kept = None
    # Hidden in place while the token is chosen, which spares a copy of all the logits.
    hidden = [logits[:, at] for id_ in never if 0 <= (at := id_ - rows.first_id) < logits.shape[1]]
    saved = [column.clone() for column in hidden]
    for column in hidden:
        column.fill_(-torch.inf)
    if rows.truncated:
        # Top-k and top-p need a whole row, so every rank gathers it and comes to the same result.
        whole = _whole_rows(logits, settings)
        on_whole = replace(rows, first_id=0)
        floors, kept = kernels.truncate(whole, on_whole)
        best = kernels.choose(whole, on_whole, floors)
    else:
        # Gumbel-max has no sum, so each rank searches its own ids and only the winners travel.
        padded = _padded(logits, settings) if size_of(group) > 1 else logits
        best = gather(kernels.choose(padded, rows, None), group)
    if len(best) > 1:
        # `argmax` takes the first on a tie, which is the part with the lowest ids.
        best = best.gather(0, best[:, :1].argmax(0, keepdim=True).expand(1, 2, -1))
    tokens = best[0, 1].long()
    for column, values in zip(hidden, saved, strict=True):
        column.copy_(values)

    scored = Rows(rows.first_id, rows.cap, tokens, rows.temperature, rows.scale, rows.limits)
    if kept is not None:
        scored = replace(scored, kept_ids=kept.ids, kept_offsets=kept.offsets)
    # Scored by training's own kernel in training's own parts, so as to get its bits.
    parts = gather(partials_as_projected(logits, scored, settings, blocks), group)
    return Draw(tokens, softmax.finish(parts, scored)[0], kept)


def _padded(logits: Tensor, settings: Settings) -> Tensor:
    missing = settings.local_vocab - logits.shape[1]
    return torch.nn.functional.pad(logits, (0, missing)) if missing else logits


def _whole_rows(logits: Tensor, settings: Settings) -> Tensor:
    if size_of(settings.group) == 1:
        return logits
    return torch.cat(gather(_padded(logits, settings)[None], settings.group).unbind(), dim=1)
