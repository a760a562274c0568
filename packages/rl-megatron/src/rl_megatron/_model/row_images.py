"""The images' features in a packed row of tokens."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_megatron._dist.ranks import Ranks


class ImagePiece(NamedTuple):
    """Some of one image's tokens. CP, TP and the sampler's steps may cut an image anywhere.

    Attributes:
        features: The whole image's, `[levels, tokens, width]` on the host.
        offsets, rows: Which of those, and where each lies in the row.
        gradient: If the tower is trained, the float32 sum that the features' gradient goes to.
    """

    features: Tensor
    offsets: np.ndarray
    rows: np.ndarray
    gradient: Tensor | None = None


def with_images(x: Tensor, pieces: Sequence[ImagePiece], level: int, ranks: Ranks) -> Tensor:
    """`Ops.with_images`, where `x` is this TP rank's share of the row."""
    first = len(x) * ranks.tp.rank()
    here = []
    for piece in pieces:
        if (is_here := (piece.rows >= first) & (piece.rows < first + len(x))).any():
            here.append(piece._replace(offsets=piece.offsets[is_here], rows=piece.rows[is_here]))
    if not here:
        return x
    rows = torch.from_numpy(np.concatenate([piece.rows for piece in here]) - first)
    values = torch.cat([piece.features[level][torch.from_numpy(piece.offsets)] for piece in here])
    rows, values = (each.to(x.device, non_blocking=True) for each in (rows, values))
    if here[0].gradient is not None and torch.is_grad_enabled():
        values.requires_grad_().register_hook(functools.partial(_add_gradient, here, level))
    return x.index_add(0, rows, values) if level else x.index_copy(0, rows, values)


def _add_gradient(pieces: Sequence[ImagePiece], level: int, gradient: Tensor) -> None:
    parts = gradient.float().cpu().split([len(piece.rows) for piece in pieces])
    for piece, part in zip(pieces, parts, strict=True):
        if piece.gradient is not None:
            piece.gradient[level].index_add_(0, torch.from_numpy(piece.offsets), part)
