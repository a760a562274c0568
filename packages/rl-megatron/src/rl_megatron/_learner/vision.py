"""Which rank encodes an image, and how its features reach the ranks that need them.

Only the first pipeline stage holds the tower. Its ranks share out the images that no rank has the
features of yet, so TP and CP divide that work and never repeat it. All go by digests.
"""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rl_envs import Image
from rl_megatron._batch.micro_batch import MicroBatch
from rl_megatron._data.images import RankImage, has_pixels
from rl_megatron._dist.agree import from_all, together
from rl_megatron._dist.large_values import to_each
from rl_megatron._errors import InputError
from rl_megatron._families.blocks.block import declared
from rl_megatron._families.blocks.tower import ImageFeatures
from rl_megatron._model.ops import Binding
from rl_megatron._model.row_images import ImagePiece
from rl_megatron._model.tower import RankTower

Group = dist.ProcessGroup | None


class RowImages(NamedTuple):
    """What images change in one micro-batch. `positions` is `[3, tokens]`, if they have axes."""

    pieces: Sequence[ImagePiece] = ()
    positions: Tensor | None = None


class _Report(NamedTuple):
    """What one rank tells the others."""

    has_tower: bool
    wanted: list[str]
    encoded: set[str]
    with_pixels: set[str]


class Vision:
    """One network's images. The ranks of a group make each call together.

    Args:
        trains: Whether the tower learns.

    Attributes:
        uses_features: Whether this rank's layers read any.
        encoded: How many images this rank has encoded.
    """

    def __init__(self, binding: Binding, stages: Sequence[Any], *, trains: bool) -> None:
        self._spec = spec = binding.spec
        self._device = binding.arithmetic.ranks.device
        self._trains = trains
        self._tower = None
        if spec.tower is not None and stages[0].pre_process:
            params = {name: binding.weights[x].param for name, x in spec.tower.weights.items()}
            self._tower = RankTower(spec.tower, spec.processor, params, binding.arithmetic)
        blocks = (layer.block for stage in stages for layer in stage.decoder.layers)
        self.uses_features = stages[0].pre_process or any(
            declared(x, ImageFeatures) for x in blocks
        )
        self.encoded = 0
        self._cache: OrderedDict[str, Tensor] = OrderedDict()  # the last used comes last
        self._cached_bytes = 0
        self._gradients: dict[str, Tensor] = {}

    def weights_changed(self) -> None:
        if self._trains:
            self._cache.clear()
            self._cached_bytes = 0

    def features(
        self, images: Mapping[str, Image], wanted: Collection[str], group: Group = None
    ) -> dict[str, Tensor]:
        """Those of the images that this rank wants. Some rank has the pixels of each."""
        found = {digest: self._cache[digest] for digest in images if digest in self._cache}
        missing = [digest for digest in wanted if digest not in found]
        reports = from_all(self._report(images, missing, found), group)
        if any(report.wanted for report in reports):
            encoders = _encoders(reports)
            own = _fetched(images, encoders, reports, group)
            found |= together(lambda: {x.digest: self._encode(x) for x in own}, group)
            found |= self._received(found, encoders, reports, group)
        for digest, features in found.items():
            self._keep(digest, features)
        return {digest: found[digest] for digest in wanted}

    def for_pass(self, micro_batches: Sequence[MicroBatch]) -> list[RowImages]:
        """For each micro-batch of a pass, which with autograd ends in `finish_pass`."""
        if not (images := micro_batches[0].images):  # the whole batch's, so all ranks agree
            return [RowImages()] * len(micro_batches)
        placed = together(lambda: list(map(self._place, micro_batches)))
        wanted = dict.fromkeys(x for rows, _ in placed for x in rows if self.uses_features)
        features = self.features(images, wanted)
        self._gradients = {}
        if self._trains and torch.is_grad_enabled():
            self._gradients = {digest: torch.zeros(x.shape) for digest, x in features.items()}
        return [
            RowImages(
                [
                    ImagePiece(features[digest], offsets, rows, self._gradients.get(digest))
                    for digest, (offsets, rows) in by_image.items()
                    if self.uses_features
                ],
                positions,
            )
            for by_image, positions in placed
        ]

    def finish_pass(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Take the features' gradients on through the tower: each image's once, on one rank."""
        if not (self._trains and (images := micro_batches[0].images)):
            return
        gradients, self._gradients = self._gradients, {}
        reports = from_all(self._report(images, list(gradients), {}))
        encoders = _encoders(reports)
        sent: list[dict[str, np.ndarray]] = [{} for _ in reports]
        for digest, gradient in gradients.items():
            sent[encoders[digest]][digest] = gradient.numpy()
        received = to_each(sent)
        own = _fetched(images, encoders, reports, None)

        def add_gradients() -> None:
            for image in own:
                terms = [some[image.digest] for some in received if image.digest in some]
                cast(RankTower, self._tower).add_gradient(image, torch.from_numpy(sum(terms)))

        together(add_gradients)

    def _place(self, batch: MicroBatch) -> tuple[dict[str, Any], Tensor | None]:
        """By image, the offsets and the rows of its tokens on this rank; and the positions."""
        digests: dict[str, int] = {}
        numbers, offsets, positions = [], [], []
        has_axes = False
        for sample in batch.samples:
            images = sample.images or ()
            own = [digests.setdefault(x.digest, len(digests)) for x in images]
            indices = np.arange(len(sample.tokens))
            placement = self._spec.processor.place(sample.tokens, images) if own else None
            numbers.append(np.array([*own, -1])[placement.numbers] if placement else -1)
            offsets.append(placement.offsets if placement else 0)
            axes = placement.positions if placement else None
            positions.append(indices if axes is None else axes)
            has_axes |= axes is not None
        by_row, offset_by_row = batch.by_row(numbers), batch.by_row(offsets)
        rows = {digest: np.flatnonzero(by_row == number) for digest, number in digests.items()}
        by_image = {digest: (offset_by_row[x], x) for digest, x in rows.items() if len(x)}
        if not has_axes:
            return by_image, None
        return by_image, torch.from_numpy(batch.by_row(positions, (3,))).to(self._device)

    def _report(
        self, images: Mapping[str, Image], wanted: list[str], encoded: Collection[str]
    ) -> _Report:
        with_pixels = {digest for digest, image in images.items() if has_pixels(image)}
        return _Report(self._tower is not None, wanted, set(encoded), with_pixels)

    def _encode(self, image: Image) -> Tensor:
        self.encoded += 1
        return cast(RankTower, self._tower).encode(image)  # `_encoders` chooses no other rank

    def _received(
        self,
        own: Mapping[str, Tensor],
        encoders: Mapping[str, int],
        reports: Sequence[_Report],
        group: Group,
    ) -> dict[str, Tensor]:
        """Send the features that other ranks want of this one, and take those that it wants."""
        here = dist.get_rank(group)
        sources = {x: rank for rank, report in enumerate(reports) for x in report.encoded}
        sources |= encoders
        # As bytes, since NumPy has no bfloat16.
        sent = [
            {
                digest: (own[digest].dtype, own[digest].view(torch.uint8).numpy())
                for digest in report.wanted
                if sources[digest] == here
            }
            for report in reports
        ]
        return {
            digest: torch.tensor(data).view(dtype)  # a copy, or it would keep the whole message
            for some in to_each(sent, group)
            for digest, (dtype, data) in some.items()
        }

    def _keep(self, digest: str, features: Tensor) -> None:
        self._cached_bytes += features.nbytes * (digest not in self._cache)
        self._cache[digest] = features
        self._cache.move_to_end(digest)
        while self._cached_bytes > self._spec.images.cache_gib * 2**30:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes


def _encoders(reports: Sequence[_Report]) -> dict[str, int]:
    """The rank that runs the tower on each wanted image that no rank has encoded.

    It is one that wants the image itself, where one with the tower does, so that pixels go only to
    a rank that computes their sample.
    """
    encoded = set().union(*(report.encoded for report in reports))
    with_tower = [rank for rank, report in enumerate(reports) if report.has_tower]
    wanted = [set(report.wanted) for report in reports]
    loads: Counter[int] = Counter()
    encoders = {}
    for digest in dict.fromkeys(itertools.chain(*(report.wanted for report in reports))):
        if digest not in encoded:
            ranks = [rank for rank in with_tower if digest in wanted[rank]] or with_tower
            encoders[digest] = min(ranks, key=loads.__getitem__)
            loads[encoders[digest]] += 1
    return encoders


def _fetched(
    images: Mapping[str, Image],
    encoders: Mapping[str, int],
    reports: Sequence[_Report],
    group: Group,
) -> list[Image]:
    """The images that this rank is to encode, with their pixels."""
    here = dist.get_rank(group)
    holders = {x: rank for rank, report in enumerate(reports) for x in report.with_pixels}
    lacking = {x: rank for x, rank in encoders.items() if x not in reports[rank].with_pixels}

    def files() -> list[dict[str, bytes]]:
        sent: list[dict[str, bytes]] = [{} for _ in reports]
        for digest, rank in lacking.items():
            if digest not in holders:
                raise InputError(f"no rank has the pixels of {images[digest]!r}")
            if holders[digest] == here:
                sent[rank][digest] = images[digest].read()
        return sent

    received = to_each(together(files, group), group) if lacking else []
    brought = {x: RankImage(x, images[x].size, data) for s in received for x, data in s.items()}
    return [brought.get(x) or images[x] for x, rank in encoders.items() if rank == here]
