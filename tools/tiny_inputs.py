"""Write `my-model`, a tiny random Llama, and `rollouts.jsonl` into the working directory."""

import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 1001
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def write_model(folder: str | Path, family: Any = "llama", **shape: Any) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = ["?", "<s>", "</s>", *map(str, range(3, VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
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


if __name__ == "__main__":
    write_model("my-model")
    write_rollouts(Path("rollouts.jsonl"))
