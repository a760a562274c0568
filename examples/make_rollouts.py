"""Write four rollouts in SmolLM2's tokens. One is long enough for exact mode to cut over CP."""

import json
from pathlib import Path

from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
with (Path(__file__).parent / "rollouts.jsonl").open("w") as file:
    for group, asked in enumerate((75, 8)):
        prompt = tokenizer.encode(f"Count from 1 to {asked}.\n")
        for reached in (asked, 5):
            response = tokenizer.encode(", ".join(str(n + 1) for n in range(reached)))
            row = {
                "tokens": prompt + response,
                "response_length": len(response),
                "reward": float(reached == asked),
                "group_index": group,
            }
            file.write(json.dumps(row) + "\n")
