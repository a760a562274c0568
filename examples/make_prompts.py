"""Write the example task: which of two numbers is larger? No pair is in both files."""

import itertools
import json
import random
from pathlib import Path

generator = random.Random(0)
pairs = generator.sample(list(itertools.combinations(range(10, 100), 2)), 520)
for name, chosen in (("prompts.jsonl", pairs[:400]), ("held_out.jsonl", pairs[400:])):
    with (Path(__file__).parent / name).open("w") as file:
        for index, (small, large) in enumerate(chosen):
            first, second = (small, large) if index % 2 else (large, small)
            messages = [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": f"Which is larger, {first} or {second}?"},
            ]
            file.write(json.dumps({"prompt": messages, "label": str(large)}) + "\n")
