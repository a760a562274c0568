"""A model's image processor, and which of a sample's tokens each image has."""

from __future__ import annotations

import functools
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rl_envs import Image, ImageFormat
from rl_envs.support import as_image, suggestion
from rl_megatron._config.images import Images
from rl_megatron._errors import InputError, shown
from rl_megatron._families.blocks.tower import Tower

if TYPE_CHECKING:  # commands that only read files start without it
    import numpy as np

_WHOLE = "processor_config.json"
_OF_IMAGES = "preprocessor_config.json"
_NESTED = "image_processor"  # where newer folders have the second file's content in the first


class Placement(NamedTuple):
    """For each of a sample's tokens, what it has of the sample's images.

    Attributes:
        numbers: Which image it stands for, or -1.
        offsets: Which of that image's features.
        positions: `[3, tokens]`, if they have axes.
    """

    numbers: np.ndarray
    offsets: np.ndarray
    positions: np.ndarray | None


class Processor:
    """All that it says of an image follows from its size, so it needs no pixels but in `pixels`.

    `transformers`' processor is loaded on first use, so a run with only text needs none.
    """

    def __init__(self, tower: Tower, files: Mapping[str, bytes], settings: Images) -> None:
        self._tower = tower
        self._files = {name: files[name] for name in (_WHOLE, _OF_IMAGES) if name in files}
        self._settings = settings
        self._shapes: dict[tuple[int, int], tuple[int, tuple[int, int] | None]] = {}

    def image_format(self, tokenizer: Any) -> ImageFormat | None:
        """For rl-envs. `None` if the tokenizer has no token for images."""
        if self._tower.placeholder not in tokenizer.added_tokens_decoder:
            return None
        placeholder = tokenizer.convert_ids_to_tokens(self._tower.placeholder)
        return ImageFormat(
            placeholder,
            functools.partial(self._text, placeholder),
            max_pixels=self._settings.max_pixels,
            allow_urls=self._settings.allow_urls,
        )

    def read(self, given: Any) -> tuple[Image, ...]:
        """A sample's or a request's images, in any form that a column may hold, checked."""
        if not isinstance(given, list | tuple):
            raise InputError(f"images must be a list, not {shown(given)}")
        images = []
        for each in given:
            if (image := as_image(each)) is None:
                raise InputError(f"images holds {shown(each)}, which is no image")
            image.check(self._settings.max_pixels, allow_urls=self._settings.allow_urls)
            images.append(image)
        return tuple(images)

    def pixels(self, image: Image) -> Mapping[str, Any]:
        return self._loaded(images=[image.open()], return_tensors="pt")

    def tokens(self, image: Image) -> int:
        return self._shape(image)[0]

    def place(self, tokens: Sequence[int], images: Sequence[Image]) -> Placement:
        """The images take the placeholders in order. It raises unless those come out even."""
        import numpy as np

        rows = np.flatnonzero(np.asarray(tokens) == self._tower.placeholder)
        shapes = list(map(self._shape, images))
        counts = np.array([count for count, _ in shapes], np.int64)
        if len(rows) != counts.sum():
            raise InputError(
                f"its {len(images)} images need the placeholder {self._tower.placeholder} "
                f"{counts.sum():,} times, and its tokens have it {len(rows):,} times"
            )
        starts = counts.cumsum() - counts
        numbers = np.full(len(tokens), -1)
        numbers[rows] = np.arange(len(images)).repeat(counts)
        offsets = np.zeros(len(tokens), np.int64)
        offsets[rows] = np.arange(len(rows)) - starts.repeat(counts)
        grids = [grid for _, grid in shapes if grid is not None]
        positions = _positions(len(tokens), np.split(rows, starts[1:]), grids) if grids else None
        return Placement(numbers, offsets, positions)

    def _text(self, placeholder: str, width: int, height: int) -> str:
        return self._tower.text(self._loaded, width, height, placeholder)

    def _shape(self, image: Image) -> tuple[int, tuple[int, int] | None]:
        if (size := image.size) not in self._shapes:
            tower, loaded = self._tower, self._loaded
            try:
                self._shapes[size] = tower.tokens(loaded, *size), tower.grid(loaded, *size)
            except ValueError as error:
                raise InputError(f"the model's processor refuses {image!r}: {error}") from None
        return self._shapes[size]

    @functools.cached_property
    def _loaded(self) -> Any:
        from transformers import AutoImageProcessor
        from transformers.utils import is_torchvision_available

        # Without it, `transformers` would resize in another way, and so change the run.
        if not is_torchvision_available():
            raise InputError("images need the extra `images` of rl-megatron")
        whole, own = _tables(self._files)
        if not own:
            raise InputError(f"images need the model's {_OF_IMAGES}, and its folder has none")
        try:
            with tempfile.TemporaryDirectory(prefix="rl-megatron-") as copy:
                Path(copy, _OF_IMAGES).write_text(json.dumps(own))
                loaded = AutoImageProcessor.from_pretrained(copy, trust_remote_code=False)
            known = [*loaded.valid_kwargs.__annotations__, *whole]
            for key in sorted((self._settings.processor or {}).keys() - set(known)):
                raise InputError(f"it has no setting {shown(key)}{suggestion(key, known)}")
            self._tower.check(loaded, whole)
        except Exception as error:  # transformers raises many unrelated types
            raise InputError(f"the model's image processor (images.processor): {error}") from None
        return loaded


def with_settings(files: Mapping[str, bytes], settings: Images) -> dict[str, bytes]:
    """A model's small files, with `images.processor` written into the processor's."""
    if not settings.processor:
        return dict(files)
    whole, own = _tables(files)
    for key, value in settings.processor.items():
        (whole if key in whole else own)[key] = value
    tables = {_WHOLE: whole, _OF_IMAGES: own}
    return {
        name: json.dumps(tables[name], indent=2).encode() if name in tables else content
        for name, content in files.items()
    }


def _tables(files: Mapping[str, bytes]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The whole processor's settings, and the image processor's, which may lie inside those."""
    try:
        whole, own = (dict(json.loads(files.get(name, "{}"))) for name in (_WHOLE, _OF_IMAGES))
    except (TypeError, ValueError) as error:
        raise InputError(f"the model's processor files cannot be read as JSON: {error}") from None
    return whole, whole.get(_NESTED) or own


def _positions(
    tokens: int, rows: Sequence[np.ndarray], grids: Sequence[tuple[int, int]]
) -> np.ndarray:
    """Text advances all axes by one a token, and an image by its longer side, once it is over."""
    import numpy as np

    steps = np.ones(tokens, np.int64)
    within = np.zeros((3, tokens), np.int64)
    for number, (own, (height, width)) in enumerate(zip(rows, grids, strict=True), 1):
        if own[-1] - own[0] + 1 != len(own):
            raise InputError(f"other tokens lie between the placeholders of image {number}")
        steps[own] = 0
        steps[own[-1]] = max(height, width)
        within[1:, own] = np.divmod(np.arange(len(own)), width)
    return steps.cumsum() - steps + within
