"""Images in a run's folder: small copies for the report, and the files that kept samples need."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from rl_envs import Image
from rl_megatron._data.images import (
    has_pixels,
    images_by_digest,
    named_images,
    on_this_rank,
    thumbnail_name,
)
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import from_all, on_first_rank, together
from rl_megatron._files import ledger, writing

ORIGINALS = "rollouts/images"
_THUMBNAIL_SIDE = 384  # pixels
_ANY_DIGEST = "[0-9a-f]" * 32
_ARRAY = "image.{}"


def save_thumbnails(
    out: Path, rows: Iterable[dict[str, Any]], samples: Sequence[Sample] = ()
) -> None:
    """Of the images that the logs' rows name. All ranks call it, and write those that they have."""
    images = {image.digest: image for row in rows for image in named_images(row)}
    held = {digest: x for digest, x in images_by_digest(samples).items() if has_pixels(x)}
    _save(out, images | held, thumbnail_name, _thumbnail)


def save_originals(out: Path, samples: Sequence[Sample]) -> None:
    """For `save_rollouts`. All ranks call it."""
    held = {digest: x for digest, x in images_by_digest(samples).items() if has_pixels(x)}
    _save(out, held, lambda digest: f"{ORIGINALS}/{digest}", lambda image: image.read())


def original_paths(sample: Sample) -> list[str] | None:
    """As a file of rollouts names them, from its own folder."""
    return [f"{Path(ORIGINALS).name}/{image.digest}" for image in sample.images or ()] or None


def image_arrays(samples: Iterable[Sample]) -> dict[str, np.ndarray]:
    """The files of the images that this rank has, for a checkpoint's archive of arrays."""
    images = images_by_digest(samples).items()
    return {
        _ARRAY.format(digest): np.frombuffer(image.read(), np.uint8)
        for digest, image in images
        if has_pixels(image)
    }


def with_stored_images(samples: Sequence[Sample], archives: Iterable[Path]) -> list[Sample]:
    """Samples whose `images` are only digests, with the images from those archives."""
    missing = {digest for sample in samples for digest in sample.images or ()}
    found: dict[Any, Image] = {}
    for archive in archives if missing else ():
        with np.load(archive, allow_pickle=False) as arrays:
            for digest in [x for x in missing - found.keys() if _ARRAY.format(x) in arrays]:
                found[digest] = Image(arrays[_ARRAY.format(digest)].tobytes())
                found[digest].check(np.inf)  # it has passed the limit that its run had
    return [
        replace(sample, images=on_this_rank(found[digest] for digest in sample.images or ()))
        for sample in samples
    ]


def _save(out: Path, images: Mapping[str, Image], name_of: Any, content_of: Any) -> None:
    """A name follows from the content, so a file that is there already stays."""
    new = from_all([digest for digest in images if not (out / name_of(digest)).exists()])
    if not any(new):
        return
    writers = {digest: rank for rank, digests in enumerate(new) for digest in digests}
    on_first_rank(lambda: ledger.claim(out, "run", {name_of(_ANY_DIGEST): None}))

    def write() -> None:
        for digest in (x for x, rank in writers.items() if rank == dist.get_rank()):
            path = out / name_of(digest)
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                # So that a kill leaves no half of a file under a name that is never written again.
                (half := path.with_name(f".{path.name}")).write_bytes(content_of(images[digest]))
                os.replace(half, path)

    together(write)


def _thumbnail(image: Image) -> bytes:
    picture = image.open()
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    picture.save(file := io.BytesIO(), "WEBP", method=0)
    return file.getvalue()
