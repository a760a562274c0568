"""Images in messages, from the forms that files and chat APIs give them in.

A message's `content` is always text. One with images lists them under `images`, and has `<image>`
in its text where each of them stands.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_envs._errors import InputError, shown
from rl_envs._files.columns import canonical, lookup
from rl_envs._image import Image, from_base64, is_image, is_url

Message = dict[str, Any]

MARK = "<image>"
# A noncharacter, which Unicode keeps for such uses. Text is encoded on each side of it apart.
BREAK = "\ufdd0"
IMAGE_COLUMNS = ("images", "image")
IMAGE_PARTS = ("image", "image_url", "input_image")

_SUFFIX = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)\s*$", re.IGNORECASE)
_FIRST_BYTES = b"\x89PNG", b"\xff\xd8\xff", b"RIFF", b"GIF8", b"BM", b"II*\0", b"MM\0*"
# How a PNG, JPEG, WebP or GIF file begins in base64
_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR|R0lGOD)[A-Za-z0-9+/]{32}")


def as_image(value: Any, folder: Path | None = None) -> Image | None:
    """The image of a column's cell or of a message's part. `None` if it only holds a place.

    A relative path is looked for in `folder`, and then in the working directory.
    """
    if isinstance(value, Mapping):
        if found := value.get("bytes"):  # Hugging Face's struct, whose path is then only a name
            return Image(from_base64(found) if isinstance(found, str) else found)
        for key in ("data", "base64"):  # Anthropic's and MCP's; transformers'
            if isinstance(found := value.get(key), str):
                return Image(found if found.startswith("data:") else from_base64(found))
        keys = ("image", "image_url", "source", "url", "path")
        found = next((value[key] for key in keys if value.get(key) is not None), None)
        return None if found is None else as_image(found, folder)
    if isinstance(value, str) and _BASE64.match(value):
        return Image(from_base64(value))
    if isinstance(value, str) and folder is not None and not is_url(value):
        path = os.path.expanduser(value.strip().removeprefix("file://"))
        is_here = os.path.isfile(path) and not os.path.isfile(folder / path)
        return Image(path if is_here else folder / path)
    return value if isinstance(value, Image) else Image(value)


def from_parts(parts: Iterable[str | Image | None], gap: str = "") -> Message:
    """A message's fields, from its texts and images in order. `gap` goes between two texts."""
    parts = list(parts)
    images = [part for part in parts if not isinstance(part, str)]
    content = ""
    for before, part in zip([None, *parts], parts, strict=False):
        if isinstance(part, str):
            content += gap * isinstance(before, str) + (_unmarked(part) if images else part)
        else:
            content += MARK
    return {"content": content, "images": images} if images else {"content": content}


def read_parts(parts: Iterable[Any], folder: Path | None = None) -> Message:
    """`from_parts`, for the parts as a file or an environment gives them."""

    def read(part: Any) -> str | Image | None:
        if is_image(part):
            return as_image(part)
        if not isinstance(part, dict):
            text = part
        elif (kind := lookup(part, "type")) in IMAGE_PARTS or (not kind and part.get("image")):
            return as_image(part, folder)
        else:
            text = lookup(part, "text")
        if not isinstance(text, str):
            raise InputError(f"only text and images can be trained on, not {shown(part)}")
        return text

    return from_parts(map(read, parts))


def as_parts(message: Message, image_part: Callable[[Image], Any]) -> Message:
    """The message with a list of parts as its content, as templates and chat APIs take images."""
    images = message.get("images", ())
    first, *others = message["content"].split(MARK) if images else [message["content"]]
    parts = [{"type": "text", "text": first}] if first or not images else []
    for image, text in zip(images, others, strict=True):
        parts += [image_part(image), *[{"type": "text", "text": text}] * bool(text)]
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def for_chat_api(content: str | list[Message]) -> str | list[Message]:
    """A prompt that an agent can hand to OpenAI's client as it is."""

    def part(image: Image) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": image.as_url()}}

    if isinstance(content, str):
        return content
    return [as_parts(message, part) if "images" in message else message for message in content]


def images_of(content: str | Sequence[Message]) -> list[Image]:
    """All of a conversation's, in order."""
    if isinstance(content, str):
        return []
    return [image for message in content for image in message.get("images", ())]


def has_images(value: Mapping[str, Any]) -> bool:
    """Whether it is a message with images. A tool's schema or arguments may have that key too."""
    images = value.get("images")
    return isinstance(images, list) and any(isinstance(image, Image) for image in images)


def with_text(message: Message, change: Callable[[str], str]) -> Message:
    """The message with its text changed, piece by piece, so that the images keep their places."""
    pieces = message["content"].split(MARK) if "images" in message else [message["content"]]
    return message | {"content": MARK.join(map(change, pieces))}


def followed_by(first: Message, gap: str, second: Message) -> Message:
    """One message with the content of both."""
    if not (images := images_of([first, second])):
        return first | {"content": first["content"] + gap + second["content"]}
    texts = (with_text(message, _unmarked)["content"] for message in (first, second))
    return first | {"content": gap.join(texts), "images": images}


def place(messages: Sequence[Message], images: Sequence[Image | None]) -> list[Message]:
    """Give the images to the places that lack one: an image part, or `<image>` in a text.

    Where there is no such place, they open the user's first message.
    """

    def places(message: Message) -> list[Image | None]:
        return message.get("images") or [None] * message["content"].count(MARK)

    placed = list(messages)
    if not (count := sum(places(message).count(None) for message in messages)):
        at = next((at for at, one in enumerate(messages) if one["role"] == "user"), 0)
        placed[at] = placed[at] | followed_by(from_parts(images), "", placed[at])
        return placed
    if count != len(images):
        raise InputError(
            f"there are {len(images)} images for {count} places ({MARK}, or an image part)"
        )
    remaining = iter(images)
    for at, message in enumerate(messages):
        if own := [image or next(remaining) for image in places(message)]:
            placed[at] = message | {"images": own}
    return placed


def column_images(row: Mapping[str, Any], folder: Path | None, has_places: bool) -> list[Image]:
    """Those of the row's column `images` or `image`."""
    found: dict[str, list[Any]] = {}
    for name, cell in row.items():
        if canonical(name) not in IMAGE_COLUMNS or not cell:
            continue
        if not isinstance(cell, str | list | dict | bytes):
            continue
        cells = cell if isinstance(cell, list) else [cell]
        # Other data has such a column too, such as a container's image for a coding task.
        if any(_is_picture(one, folder, has_places) for one in cells):
            found[name] = cells
    if len(found) > 1 and len(set(map(repr, found.values()))) > 1:
        raise InputError("the columns 'image' and 'images' differ; keep one of them")
    images = []
    for name, cells in list(found.items())[:1]:
        for cell in cells:
            if cell is None or (image := as_image(cell, folder)) is None:
                raise InputError(f"the column {name!r} holds {shown(cell)}, which is no image")
            images.append(image)
    return images


def _is_picture(cell: Any, folder: Path | None, has_places: bool) -> bool:
    """Whether it is meant as one. Plain text is, if the prompt has a place for it."""
    if not isinstance(cell, str):
        return True
    if _SUFFIX.search(cell) or is_url(cell) or _BASE64.match(cell) or (has_places and cell.strip()):
        return True
    if not os.path.isfile(path := (folder or Path()) / cell):
        return False
    with suppress(OSError), path.open("rb") as file:
        return file.read(4).startswith(_FIRST_BYTES)
    return True  # so that the user is told why it cannot be read


def _unmarked(text: str) -> str:
    return text.replace(MARK, MARK[0] + BREAK + MARK[1:])
