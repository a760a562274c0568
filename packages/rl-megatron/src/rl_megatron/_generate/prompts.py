"""A request's prompt as the model's input sees it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch import Tensor

from rl_megatron._generate.interface import Request
from rl_megatron._generate.step import Ints, MediaPiece
from rl_megatron._learner.network import Network
from rl_megatron._model.row_images import ImagePiece


class PromptInput(NamedTuple):
    """What the engine must know of a prompt beside its ids.

    Attributes:
        keys: int64. The prefix cache and the drafts know each token by its key. That of a text
            token is its id, and any other is negative.
        positions: `[axes, tokens]`, if they are not the tokens' indices. Drawn tokens go on from
            the highest, on every axis.
        media: Comes with each piece of the prompt that a step computes.
    """

    keys: Ints
    positions: Ints | None = None
    media: Any = None


def read_prompts(
    network: Network, requests: Sequence[Request], group: dist.ProcessGroup
) -> list[PromptInput]:
    """The ranks of a model group, which `group` has, call this together on the same requests."""
    images = {image.digest: image for request in requests for image in request.images}
    features = {}
    if images:
        wanted = images if network.vision.uses_features else ()
        features = network.vision.features(images, wanted, group)
    return [_read(request, network, features) for request in requests]


def image_pieces(media: Sequence[MediaPiece]) -> list[ImagePiece]:
    """The images' tokens among a step's rows."""
    pieces = []
    for images, first, count, row in media:
        for whole in images:
            inside = slice(*whole.rows.searchsorted([first, first + count]))
            if inside.start < inside.stop:
                rows = whole.rows[inside] - first + row
                pieces.append(ImagePiece(whole.features, whole.offsets[inside], rows))
    return pieces


def _read(request: Request, network: Network, features: Mapping[str, Tensor]) -> PromptInput:
    keys = np.array(request.prompt, np.int64)
    if not request.images:
        return PromptInput(keys)
    placement = network.spec.processor.place(request.prompt, request.images)
    media = []
    for number, image in enumerate(request.images):
        rows = np.flatnonzero(placement.numbers == number)
        keys[rows] = -1 - int(image.digest[:15], 16)  # 60 bits
        if image.digest in features:
            media.append(ImagePiece(features[image.digest], placement.offsets[rows], rows))
    return PromptInput(keys, placement.positions, media)
