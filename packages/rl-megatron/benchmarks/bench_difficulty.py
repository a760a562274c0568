"""Answers drawn for each trained one: dynamic sampling alone, and with `data.skip_solved`.

A tiny random model answers. Half of the prompts count as solved: their reward is always 1. The
others ask for a word among the answer's. The rate is 0, so they stay as hard as they begin. These
are counts, the same on any machine.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

WORDS = 12


def make_model(folder):
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = {"?": 0, "<s>": 1, "</s>": 2} | {f"w{token}": token for token in range(3, WORDS)}
    backend = Tokenizer(models.WordLevel(words, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained(folder)


def reward(response, label):
    return float(label == "solved" or label in response.split())


def drawn_in_each_step(folder, skip_solved, steps):
    from rl_megatron import RunConfig, train

    config = RunConfig(
        model=folder / "model",
        out=folder / f"run-{skip_solved}",
        steps=steps,
        exact=True,
        optimizer={"lr": 0},
        data={"prompts": folder / "prompts.jsonl", "skip_solved": skip_solved},
        sampling={"prompts_per_step": 8, "group_size": 8, "max_new_tokens": 8, "dynamic": True},
    )
    with contextlib.redirect_stdout(io.StringIO()):
        return [metrics["drawn_prompts"] / 8 for metrics in train(config, reward=reward)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_model(folder / "model")
        with (folder / "prompts.jsonl").open("w") as file:
            for at in range(arguments.prompts):
                word = f"w{3 + at % (WORDS - 3)}"
                row = {"id": at, "prompt": f"w3 {word}", "label": "solved" if at % 2 else word}
                file.write(json.dumps(row) + "\n")
        runs = [drawn_in_each_step(folder, skip, arguments.steps) for skip in (False, True)]
    print("| steps so far | dynamic alone | with `skip_solved` | fewer by |")
    print("| --- | --- | --- | --- |")
    for steps in (arguments.steps * tenths // 10 for tenths in (1, 2, 4, 10)):
        alone, resting = (sum(run[:steps]) / steps for run in runs)
        print(f"| {steps} | {alone:.2f} | {resting:.2f} | {alone / resting:.2f}x |")


if __name__ == "__main__":
    main()
