"""Write tiny random models, and the files to train them with, into the working directory."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 1001
TINY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def write_model(
    folder: str | Path,
    family: Any = "llama",
    words: Sequence[str] = ("?", "<s>", "</s>", *map(str, range(3, VOCABULARY))),
    chat_template: str | None = None,
    **shape: Any,
) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | {"vocab_size": len(words)} | shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)


def write_rollouts(path: Path) -> None:
    rng = random.Random(0)
    rows = [
        {
            "tokens": rng.choices(range(VOCABULARY), k=6 + length),
            "response_length": length,
            "reward": rng.random(),
            "group_index": at // 4,
        }
        for at, length in enumerate([3, 17, 8, 40, 1, 12, 25, 6])
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_run(path: Path) -> None:
    rows = (json.dumps({"prompt": f"{digit} 5 6", "label": str(digit)}) for digit in range(3, 10))
    path.with_name("prompts.jsonl").write_text("\n".join(rows))
    path.with_name("rewards.py").write_text("def length(response):\n    return len(response)\n")
    path.write_text(
        'model = "my-model"\nout = "trained"\nsteps = 2\n'
        'data = { prompts = "prompts.jsonl", reward = "rewards.py:length" }\n'
        "sampling = { prompts_per_step = 2, group_size = 4, max_new_tokens = 8 }\n"
    )


if __name__ == "__main__":
    write_model("my-model")
    write_model("my-mixture", "mixtral", num_hidden_layers=2)
    write_rollouts(Path("rollouts.jsonl"))
    write_run(Path("run.toml"))
