"""How a vision-language model's prompts make room for an image."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from rl_envs._errors import InputError
from rl_envs._image import MAX_PIXELS, Image


@dataclass(frozen=True)
class ImageFormat:
    """Lets a `Chat` take images. The pixels are the generator's and the trainer's business.

    Attributes:
        placeholder: The token that the chat template writes for an image, such as `<image>`.
        expand: From an image's width and height, to the text that the model's processor puts in
            place of that token. It raises `ValueError` for a size that the model cannot take.
        max_pixels: A larger image is refused before it is unpacked.
        allow_urls: Whether an image that is given as an `http(s):` URL is fetched.
    """

    placeholder: str
    expand: Callable[[int, int], str]
    _: KW_ONLY
    max_pixels: int = MAX_PIXELS
    allow_urls: bool = False

    def check(self, images: Sequence[Image]) -> None:
        """Read the images, and raise `InputError` for one that cannot be used."""
        for image in images:
            if image is None:
                raise InputError("an image part has no image, and the row has no column 'images'")
            image.check(self.max_pixels, allow_urls=self.allow_urls)

    def expanded(self, text: str, images: Sequence[Image]) -> str:
        """What the template wrote, with room for each of the images."""
        first, *others = text.split(self.placeholder)
        if len(others) != len(images):
            raise InputError(
                f"it has {len(images)} images, and in the chat template it has "
                f"{self.placeholder} {len(others)} times"
            )
        self.check(images)
        pieces = [first]
        for number, (image, after) in enumerate(zip(images, others, strict=True), 1):
            try:
                pieces += [self.expand(*image.size), after]
            except InputError:
                raise
            except ValueError as error:
                raise InputError(f"the model's processor refuses image {number}: {error}") from None
        return "".join(pieces)
