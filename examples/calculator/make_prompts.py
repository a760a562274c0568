"""Write the calculator's prompts, and a few worked conversations. No number is in two files."""

import json
import random
from pathlib import Path


def prompt(a, b):
    return {"prompt": f"What is {a} times {b}?", "label": a * b}


def conversation(a, b):
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    return {
        "messages": [
            {"role": "user", "content": prompt(a, b)["prompt"]},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": str(a * b)},
            {"role": "assistant", "content": f"Answer: {a * b}"},
        ]
    }


numbers = iter(random.Random(0).sample(range(10_000, 100_000), 600))
for name, row, count in (
    ("prompts.jsonl", prompt, 200),
    ("held_out.jsonl", prompt, 40),
    ("warm_up.jsonl", conversation, 40),
):
    lines = [json.dumps(row(next(numbers), next(numbers))) + "\n" for _ in range(count)]
    Path(__file__).with_name(name).write_text("".join(lines))
