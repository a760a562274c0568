"""The two kernels in plain torch, which also serve devices that have no others.

`softmax` explains the numbers. Matrices are not empty, and their columns are adjacent.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._common.arguments import ALL_IDS, precise_dtype
from .._common.rows import Rows
from .softmax import LOWEST, empty_partials

_TILE_ELEMENTS = 1 << 22


def partials(logits: Tensor, rows: Rows, entropy: bool, parts: int = 1) -> Tensor:
    """`[parts, PARTIALS, tokens]`, for that many equal parts of the columns."""
    width = logits.shape[1] // parts
    spans = [slice(part * width, (part + 1) * width) for part in range(parts)]
    return torch.stack([_partials(logits[:, span], rows.columns(span), entropy) for span in spans])


def read_logits(logits: Tensor, first_id: int, cap: float, limits: Tensor) -> Tensor:
    """Logits in float32 after any soft cap, and -inf from each row's limit on."""
    x = logits.float()
    if cap:
        x = (cap * (x.to(precise_dtype(x.device)) / cap).tanh()).float()
    ids = torch.arange(x.shape[1], device=x.device) + first_id
    return x.masked_fill(ids >= limits[:, None], -torch.inf)


def _partials(logits: Tensor, rows: Rows, entropy: bool) -> Tensor:
    out = empty_partials(len(logits), logits.device)
    for span, x, tile, is_target in _tiles(logits, rows):
        out[5, span] = torch.where(is_target, x, 0.0).sum(1)
        if entropy or rows.mask is None:
            out[0, span] = top = x.amax(1).clamp(min=LOWEST)
            d = _shifted(x, top, tile)
            e = d.exp()
            out[1, span] = _row_sums(e)
            out[2, span] = _row_sums(e * d)
        if rows.restricted:
            x = _only_kept(x, tile, is_target)
            out[3, span] = top = x.amax(1).clamp(min=LOWEST)
            out[4, span] = _row_sums(_shifted(x, top, tile).exp())
    return out


def gradient(logits: Tensor, rows: Rows, coefficients: Tensor, entropy: bool, out: Tensor) -> None:
    """Write the logits' gradient to `out`, which has any float type and may be `logits` itself."""
    for span, x, tile, is_target in _tiles(logits, rows):
        top, level, slope, kept_top, kept_level, at_target = coefficients[:, span]
        grad = torch.where(is_target, at_target[:, None], 0.0)
        if entropy or rows.mask is None:
            d = _shifted(x, top, tile)
            e = d.exp()
            grad += e * level[:, None] + (e * d) * slope[:, None]
        if rows.restricted:
            kept_e = _shifted(_only_kept(x, tile, is_target), kept_top, tile).exp()
            grad += kept_e * kept_level[:, None]
        if rows.cap:
            grad *= 1 - (x / rows.cap).square()
        out[span] = grad.masked_fill(x == -torch.inf, 0).where(~is_target, grad)


def _tiles(logits: Tensor, rows: Rows) -> Iterator[tuple[slice, Tensor, Rows, Tensor]]:
    tokens, columns = logits.shape
    ids = torch.arange(columns, device=logits.device) + rows.first_id
    step = max(1, _TILE_ELEMENTS // columns)
    for start in range(0, tokens, step):
        span = slice(start, min(start + step, tokens))
        tile = rows.tokens(span)
        x = read_logits(logits[span], rows.first_id, rows.cap, tile.limits)
        yield span, x, tile, ids == tile.targets[:, None]


def _shifted(x: Tensor, top: Tensor, rows: Rows) -> Tensor:
    return ((x - top[:, None]) * rows.scale[:, None]).clamp(min=LOWEST)


def _row_sums(x: Tensor) -> Tensor:
    """Folds halves together: `sum` would pick an order by the number of rows."""
    x = x.to(precise_dtype(x.device))
    while x.shape[1] > 1:
        half = 1 << (x.shape[1] - 1).bit_length() - 1  # so that zeros at the end change nothing
        x, upper = x[:, :half].clone(), x[:, half:]
        x[:, : upper.shape[1]] += upper
    return x[:, 0]


def _only_kept(x: Tensor, rows: Rows, is_target: Tensor) -> Tensor:
    kept = is_target.clone()
    if rows.mask is not None:
        kept |= rows.mask
    if rows.kept_ids is not None and rows.kept_offsets is not None:
        offsets = rows.kept_offsets
        token = torch.repeat_interleave(offsets.diff())
        column = rows.kept_ids[offsets[0] : offsets[-1]] - rows.first_id
        here = (column >= 0) & (column < x.shape[1])
        kept[token[here], column[here]] = True
        kept[rows.kept_ids[offsets[:-1]] == ALL_IDS] = False
    return x.masked_fill(~kept, -torch.inf)
