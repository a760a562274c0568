"""An image, known by its content. Reading one needs Pillow, which is in the extra `images`."""

import base64
import binascii
import hashlib
import io
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rl_envs._errors import InputError, escaped, shown

MAX_PIXELS = 8192 * 8192
MAX_BYTES = 64 * 2**20

# Pillow knows more, but hands some of them to other programs, as EPS to Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_URL = re.compile("https?://", re.IGNORECASE)
_FETCH_SECONDS = 30
_ORIENTATION = 0x0112  # EXIF's tag. From 5 on, the picture lies on its side.
_REMEMBERED_SIZES = 4096
# By digest. An agent sends all its images again in each request, and they are decoded once.
_sound_sizes: dict[str, tuple[int, int]] = {}
_warnings_lock = threading.Lock()


class Image:
    """A picture for a model to see: `Image("cat.jpg")`. Nothing is read until it is needed.

    Args:
        source: A file's path or its bytes, a `data:` or `http(s):` URL, or one of Pillow's images.

    Attributes:
        source: A `Path`, the file's bytes, or a URL that has not been fetched.
    """

    def __init__(self, source: Any) -> None:
        self.source: Path | bytes | str = _as_source(source)
        self._digest = ""
        self._size = (0, 0)

    def check(self, max_pixels: float = MAX_PIXELS, *, allow_urls: bool = False) -> None:
        """Read it once, and raise `InputError` if it is damaged or too large.

        The size is that of the file's header, so a large image is refused before it is unpacked.
        """
        if self._digest:
            _check_size(self, self._size, max_pixels)
            return
        if isinstance(self.source, str) and allow_urls:
            self.source = self._fetched(self.source)
        data = self.read()
        digest = _digest_of(data)
        if (size := _sound_sizes.get(digest)) is None:
            with self._opened(data) as picture:
                _check_size(self, size := picture.size, max_pixels)
                picture.draft(None, (1, 1))  # a JPEG is then read whole, and decoded at an eighth
                picture.load()
                # TIFF's reader has turned the picture already.
                if picture.format != "TIFF" and picture.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
                    size = size[::-1]
            if len(_sound_sizes) >= _REMEMBERED_SIZES:
                _sound_sizes.clear()
            _sound_sizes[digest] = size
        _check_size(self, size, max_pixels)
        self._size = size
        self._digest = digest

    @property
    def digest(self) -> str:
        """Of the file's content, in hexadecimal."""
        if not self._digest:
            self.check()
        return self._digest

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height, once it is upright."""
        if not self._digest:
            self.check()
        return self._size

    def read(self) -> bytes:
        """The file's bytes."""
        if isinstance(self.source, bytes):
            data = self.source
        elif isinstance(self.source, str):
            raise self._fault("is a URL, and none is fetched unless images.allow_urls is set")
        elif not os.path.isfile(self.source):  # a pipe would never end
            raise self._fault("is not a file")
        else:
            try:
                with self.source.open("rb") as file:
                    data = file.read(MAX_BYTES + 1)
            except OSError as error:
                raise self._fault(f"cannot be read: {error.strerror}") from None
            if self._digest and _digest_of(data) != self._digest:
                raise self._fault("has changed since it was first read")
        if len(data) > MAX_BYTES:
            raise self._fault(f"has more than {MAX_BYTES:,} bytes")
        return data

    def open(self) -> Any:
        """It as a model's processor expects it: one of Pillow's, upright, in RGB and on white."""
        if not self._digest:
            self.check()
        with self._opened(self.read()) as picture:
            return _in_rgb(picture)

    def as_url(self) -> str:
        """For a request to a chat API: a `data:` URL, or the one that has not been fetched."""
        if isinstance(self.source, str):
            return self.source
        with self._opened(data := self.read()) as picture:
            kind = picture.format.lower().replace("mpo", "jpeg")
        return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self.source == other.source

    def __hash__(self) -> int:
        return hash(self.source)

    def __repr__(self) -> str:
        if isinstance(self.source, bytes):
            return f"<image {_digest_of(self.source)[:12]} of {len(self.source):,} bytes>"
        # A URL's query or user may be a secret.
        return f"<image {escaped(re.sub(r'(?<=://)[^/]*@|[?#].*', '', str(self.source)))}>"

    def _fault(self, problem: str) -> InputError:
        return InputError(f"the {repr(self)[1:-1]} {problem}")

    @contextmanager
    def _opened(self, data: bytes) -> Iterator[Any]:
        pillow = _pillow()
        try:
            with _warnings_lock, warnings.catch_warnings():
                warnings.simplefilter("ignore", pillow.DecompressionBombWarning)  # we have a limit
                picture = pillow.open(io.BytesIO(data), formats=_FORMATS)
            with picture:
                yield picture
        except InputError:
            raise
        except pillow.DecompressionBombError as error:
            raise self._fault(f"is too large: {error}") from None
        except pillow.UnidentifiedImageError:
            raise self._fault(f"is damaged, or is none of {', '.join(_FORMATS)}") from None
        except Exception as error:  # Its decoders raise many unrelated types.
            raise self._fault(f"is damaged: {escaped(str(error))}") from None

    def _fetched(self, url: str) -> bytes:
        import http.client
        import urllib.request

        try:
            with urllib.request.urlopen(url, timeout=_FETCH_SECONDS) as response:
                return response.read(MAX_BYTES + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error if isinstance(error, OSError) else type(error).__name__
            raise self._fault(f"cannot be fetched: {escaped(str(cause))}") from None


def is_image(value: object) -> bool:
    """Whether it is one of ours or of Pillow's, which need not be installed."""
    kinds = (f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__)
    return isinstance(value, Image) or "PIL.Image.Image" in kinds


def is_url(text: str) -> bool:
    return bool(_URL.match(text)) or text.startswith("data:")


def from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError):
        raise InputError(f"the image {shown(text)} is not valid base64") from None


def _as_source(source: Any) -> Path | bytes | str:
    if isinstance(source, Image):
        return source.source
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if is_image(source):
        # At once, since an environment may go on to draw on the same one.
        _in_rgb(source).save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
        return file.getvalue()
    if isinstance(source, str) and is_url(source):
        return from_base64(source.partition(",")[2]) if source.startswith("data:") else source
    if isinstance(source, str | os.PathLike):
        return Path(os.path.expanduser(os.fspath(source).removeprefix("file://"))).absolute()
    raise InputError(f"an image must be a path, bytes or a URL, not {shown(source)}")


def _digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _check_size(image: Image, size: tuple[int, int], max_pixels: float) -> None:
    if size[0] * size[1] > max_pixels:
        raise InputError(
            f"the {repr(image)[1:-1]} has {size[0]:,} x {size[1]:,} pixels, and "
            f"images.max_pixels is {max_pixels:,}"
        )


def _in_rgb(picture: Any) -> Any:
    from PIL import ImageOps

    picture.load()  # TIFF's reader turns the picture as it loads it.
    if picture.getexif().get(_ORIENTATION, 1) != 1:  # Otherwise this would only copy it.
        picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # `convert` would clip it to white, and not scale it
        picture = picture.convert("I").point(lambda value: value * (1 / 257) + 0.5).convert("L")
    if picture.has_transparency_data:
        white = _pillow().new("RGBA", picture.size, "white")
        picture = _pillow().alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _pillow() -> Any:
    try:
        from PIL import Image as pillow
    except ImportError:
        raise InputError("images need the extra `images` of rl-envs or rl-megatron") from None
    return pillow
