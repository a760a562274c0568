"""Open the right box, and type the code that is in it. Run this file to write the prompts."""

import json
import random
import re
from pathlib import Path


class Boxes:
    """The code is new in each episode, so only the first turn can reveal it.

    Each turn must be the answer and nothing else, so that repeating the question wins nothing.
    """

    def __init__(self, label, seed):
        self.box = label
        self.code = str(random.Random(seed).randrange(10, 100))
        self.is_open = False

    async def step(self, response):
        said = " ".join(re.findall(r"\w+", response.lower()))
        if self.is_open:
            return "", 0.5 * (said == self.code), True
        if said != self.box:
            return "It is empty.", 0.0, True
        self.is_open = True
        return f"The code is {self.code}. Name the number.", 0.5, False


TRAINING = "red blue green black white pink violet beige teal crimson maroon navy"
HELD_OUT = "yellow brown purple orange grey gold silver indigo scarlet olive"
QUESTIONS = (
    "The code is in the {} box. Name the color.",
    "The box with the code is {}. Name the color.",
    "I hid the code in the {} box. Name the color.",
    "A code lies in the {} box. Name the color.",
)

if __name__ == "__main__":
    for name, boxes in ("prompts.jsonl", TRAINING), ("held_out.jsonl", HELD_OUT):
        with Path(__file__).with_name(name).open("w") as file:
            for box in boxes.split():
                for question in QUESTIONS:
                    messages = [
                        {"role": "system", "content": "Answer with one word."},
                        {"role": "user", "content": question.format(box)},
                    ]
                    print(json.dumps({"prompt": messages, "label": box}), file=file)
