"""The `[images]` table."""

import json

from pydantic import JsonValue

from rl_megatron._config.section import Count, NonNegative, Section


class Images(Section):
    """How a vision-language model takes images. A text model ignores it.

    Attributes:
        train_tower: Whether the vision tower and its projection learn too.
        processor: Settings that replace those in the files of the model's processor, such as
            `{"do_image_splitting": False}`. Exports carry them.
        max_pixels: A larger image is refused before it is unpacked.
        allow_urls: Whether an image that is given as an `http(s):` URL is fetched.
        cache_gib: The host memory in which each rank keeps the features of recent images.
    """

    train_tower: bool = False
    processor: dict[str, JsonValue] | None = None
    max_pixels: Count = 8192 * 8192
    allow_urls: bool = False
    cache_gib: NonNegative = 2.0

    def __hash__(self) -> int:
        """Plans are kept by their settings, and `processor` is a dict."""
        return hash(json.dumps(self.model_dump(), sort_keys=True))
