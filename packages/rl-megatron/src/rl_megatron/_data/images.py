"""Images whose pixels stay on one rank, when a sample or an episode is sent to the others."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from rl_envs import Episode, Image
from rl_envs.support import IMAGE_COLUMNS, canonical
from rl_megatron._data.sample import Sample
from rl_megatron._errors import InputError


class RankImage(Image):
    """An image of a `Sample`. The other ranks get its digest and its size, which planning needs."""

    def __init__(self, digest: str, size: tuple[int, int], source: Any = None) -> None:
        self.source = source
        self._digest = digest
        self._size = size

    def read(self) -> bytes:
        if self.source is None:
            raise InputError(f"the pixels of {self!r} are on another rank")
        try:
            return super().read()
        except InputError as error:  # only a path's can fail
            raise InputError(f"{self.source!s}: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return RankImage, (self.digest, self.size)

    def __deepcopy__(self, memo: object) -> "RankImage":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<image {self.digest}>"  # the same on every rank


class ImageName(str):
    """An image in a row of the logs: its digest. Only the rank that read it has the `image`."""

    image: Image

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def on_this_rank(images: Iterable[Image]) -> tuple[RankImage, ...] | None:
    """As a `Sample` that is sent to other ranks has them."""
    return tuple(RankImage(x.digest, x.size, x.source) for x in images) or None


def thumbnail_name(digest: str) -> str:
    """Where a run's folder has a small copy of an image that its logs name."""
    # Not a plain digest, as a user's own pictures may be named so, and --overwrite deletes ours.
    return f"images/{digest}.preview.webp"


def has_images(content: Any) -> bool:
    """Whether these are messages, and one of them has an image."""
    return isinstance(content, list) and any("images" in message for message in content)


def has_pixels(image: Image) -> bool:
    return image.source is not None


def images_by_digest(samples: Iterable[Sample]) -> dict[str, Image]:
    """The distinct images, in the order of their first use, with pixels where this rank has any."""
    found: dict[str, Image] = {}
    for image in (image for sample in samples for image in sample.images or ()):
        if image.digest not in found or has_pixels(image):
            found[image.digest] = image
    return found


def with_image_names(episode: Episode) -> Episode:
    """The episode, with no pixels that would go with it to other ranks or into the logs."""
    prompt = episode.prompt
    content = named(prompt.content)
    if content is not prompt.content:
        # The row has the images once more, in any of its columns.
        extra = {k: v for k, v in prompt.extra.items() if canonical(k) not in IMAGE_COLUMNS}
        prompt = dataclasses.replace(prompt, content=content, extra=extra, row={})
    return dataclasses.replace(episode, prompt=prompt, messages=named(episode.messages))


def named(content: Any) -> Any:
    """Messages, with an `ImageName` for each image. Those without any are returned as they are."""
    if not has_images(content):
        return content
    return [
        message | {"images": list(map(_name, message["images"]))}
        if "images" in message
        else message
        for message in content
    ]


def named_images(row: dict[str, Any]) -> Iterator[Image]:
    """Those of a log's row that this rank has."""
    for content in (row.get("prompt"), row.get("messages")):
        for message in content if isinstance(content, list) else ():
            names = message.get("images", ())
            yield from (name.image for name in names if isinstance(name, ImageName))


def _name(image: Image | None) -> str | None:
    """`None` for one that cannot be read, and that the model therefore never saw."""
    try:
        name = ImageName(image.digest) if image else None
    except InputError:
        return None
    if name and image:
        name.image = image
    return name
