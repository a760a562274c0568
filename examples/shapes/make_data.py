"""Draw the pictures of this example, and write its three files. It needs Pillow."""

import io
import math
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
from PIL import Image, ImageDraw

SIDE = 128
COUNTS = (1, 2, 3, 4, 5)
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
QUESTION = "<image>How many shapes are there? Answer with a number."


def picture(count, rng):
    """Circles, squares and triangles that do not touch. Sizes vary, so the ink tells little."""
    shapes = []
    while len(shapes) < count:
        radius = rng.randint(9, 17)
        centre = [rng.randint(radius + 2, SIDE - radius - 2) for _ in "xy"]
        if all(math.dist(centre, other) > 1.2 * (radius + size) + 4 for other, size in shapes):
            shapes.append((centre, radius))
    image = Image.new("P", (SIDE, SIDE), "white")
    for centre, radius in shapes:
        corners = rng.choice([3, 4, 60])
        ImageDraw.Draw(image).regular_polygon((*centre, radius), corners, fill=rng.choice(COLOURS))
    image.save(file := io.BytesIO(), "PNG", optimize=True)
    return file.getvalue()


def rows(each, rng):
    """Every count is as frequent, so no answer that ignores the picture scores above 0.2."""
    return [
        {"prompt": QUESTION, "images": [{"bytes": picture(count, rng)}], "label": count}
        for count in COUNTS * each
    ]


def shuffled(rows):
    """Each label gets the pictures of every count equally often."""
    size = len(COUNTS)
    return [
        row | {"images": rows[at - at % size + (at + at // size) % size]["images"]}
        for at, row in enumerate(rows)
    ]


if __name__ == "__main__":
    rng = random.Random(0)
    held_out = rows(10, rng)
    files = {"held_out": held_out, "shuffled": shuffled(held_out), "prompts": rows(32, rng)}
    for name, own in files.items():
        path = Path(__file__).with_name(f"{name}.parquet")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(own), path)
