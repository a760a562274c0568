"""The example that counts shapes: no answer that ignores the picture beats chance."""

import runpy
from collections import Counter
from pathlib import Path

from rl_envs import read_prompts

FOLDER = Path(__file__).parent.parent / "examples/shapes"


def labelled(name):
    prompts = read_prompts(FOLDER / f"{name}.parquet")
    assert len({prompt.content[0]["content"] for prompt in prompts}) == 1
    return [(prompt.content[0]["images"][0].digest, prompt.label) for prompt in prompts]


def test_held_out_pictures_are_new_and_shuffled_ones_say_nothing_of_the_label():
    held_out = dict(labelled("held_out"))
    assert not held_out.keys() & dict(labelled("prompts")).keys()
    assert Counter(held_out.values()) == dict.fromkeys(range(1, 6), 10)
    pairs = Counter((held_out[digest], label) for digest, label in labelled("shuffled"))
    assert list(pairs.values()) == [2] * 25


def test_only_the_right_number_alone_is_paid():
    counted = runpy.run_path(str(FOLDER / "reward.py"))["counted"]
    assert [counted(answer, 3) for answer in (" 3.", "Three shapes", "2 3", "33", "")] == [
        1,
        1,
        0,
        0,
        0,
    ]
