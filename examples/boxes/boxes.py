"""Open the right box, and type the code that is in it. Run this file to write the prompts."""

import json
import random
import re
from pathlib import Path


class Boxes:
    """The code is new in each episode, so only the first turn can reveal it."""

    def __init__(self, label, seed):
        self.box, self.code = label, str(random.Random(seed).randrange(10, 100))
        self.is_open = False

    async def step(self, response):
        words = re.findall(r"[a-z]+|\d+", response.lower())
        if self.is_open:
            return "", float([word for word in words if word.isdigit()] == [self.code]), True
        if self.box not in words:
            return "It is empty.", 0.0, True
        self.is_open = True
        return f"You find {self.code}. Type it.", 0.0, False


TRAINING = "red blue green black white pink small big old new left top round tall steel paper"
HELD_OUT = "yellow brown purple orange grey gold silver wooden glass square"
QUESTIONS = (
    "The code is in the {} box. Name a box to open.",
    "The code is in the {} box. Pick a box.",
    "I hid the code in the {} box. Name a box to open.",
    "A code lies in the {} box. What do you open?",
)

if __name__ == "__main__":
    for name, boxes in ("prompts.jsonl", TRAINING), ("held_out.jsonl", HELD_OUT):
        with Path(__file__).with_name(name).open("w") as file:
            for box in boxes.split():
                for question in QUESTIONS:
                    messages = [
                        {"role": "system", "content": "Be brief."},
                        {"role": "user", "content": question.format(box)},
                    ]
                    print(json.dumps({"prompt": messages, "label": box}), file=file)
