"""The model may call each public function here. Run this file to write the prompts."""

import json
import random
from pathlib import Path


def multiply(a: int, b: int):
    """Multiply two whole numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b


if __name__ == "__main__":
    numbers = random.Random(0).sample(range(10_000, 100_000), 480)
    rows = [
        json.dumps({"prompt": f"What is {a} times {b}?", "label": a * b}) + "\n"
        for a, b in zip(numbers[::2], numbers[1::2], strict=True)
    ]
    Path(__file__).with_name("prompts.jsonl").write_text("".join(rows[:200]))
    Path(__file__).with_name("held_out.jsonl").write_text("".join(rows[200:]))
