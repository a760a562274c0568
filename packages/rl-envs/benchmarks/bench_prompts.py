"""Opening and checking files and data sets of prompts, and their images."""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from envs_timing import compare, main, page, tokenizer

from rl_envs import Chat, Image, Runner, Task, read_dataset, read_prompts


def rows(count, system=()):
    opening = [{"role": "system", "content": text} for text in system]
    for n in range(count):
        yield {"prompt": [*opening, {"role": "user", "content": f"What is {n} + 0?"}], "label": n}


def checked(read, place):
    prompts = read(place)
    task = Task()
    task.check(prompts)
    Runner(task, Chat(tokenizer(), max_length=8192)).check(prompts)


def encode(records):
    conversations = [record["prompt"] for record in records]
    tokenizer().apply_chat_template(conversations, add_generation_prompt=True)


def parse(path):
    with path.open() as file:
        return list(map(json.loads, file))


def beside_json(what, records, then, repeats):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prompts.jsonl")
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        ours = partial(checked, read_prompts, path)
        compare(what, ours, lambda: then(parse(path)), repeats=repeats)


def files():
    """Where every row is checked, the baseline also encodes every row."""
    beside_json("1,000 prompts", rows(1000), encode, 3)
    beside_json("1,000 under a system prompt", rows(1000, [page() * 10]), encode, 1)
    beside_json("100,000 prompts", rows(100_000), encode, 1)


def million():
    beside_json("a million prompts, beside json.loads alone", rows(10**6), len, 1)


def dataset():
    """Beside loading it, and turning its rows into Python's values."""
    import datasets

    datasets.disable_progress_bars()
    for count in 2000, 20_000, 200_000:
        with tempfile.TemporaryDirectory() as folder:
            datasets.Dataset.from_list(list(rows(count))).save_to_disk(folder)
            compare(
                f"read_dataset, {count:,} rows",
                partial(read_dataset, folder),
                lambda: datasets.load_from_disk(folder).to_list(),
                repeats=2,
            )


def images():
    """Beside Pillow's `open` and `convert`. A prompt's image is checked once, and then opened."""
    from PIL import Image as Pillow

    def in_pillow(paths):
        return [Pillow.open(path).convert("RGB").size for path in paths]

    rng = np.random.default_rng(0)
    for suffix, side, count in ("png", 64, 100), ("png", 1024, 4), ("jpg", 3200, 2):
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{n}.{suffix}") for n in range(count)]
            for path in paths:
                noise = Pillow.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8))
                noise.resize((side, side)).save(path, compress_level=1)
            ours = list(map(Image, paths))
            for verb, repeats in ("check", 1), ("open", 2):
                compare(
                    f"{verb} a {suffix} of {side} x {side}",
                    lambda verb=verb, ours=ours: [getattr(one, verb)() and 0 for one in ours],
                    partial(in_pillow, paths),
                    per=count,
                    repeats=repeats,
                )


if __name__ == "__main__":
    main(__doc__, files, million, dataset, images)
