"""How many steps a task takes to learn, with partial rollouts and without, over several seeds.

A tiny random model must count on from its prompt, round and round, for eight words or more. Its
first answers have all lengths, and the good ones are long, so a bias against those would show.
"""

import argparse
import contextlib
import io
import itertools
import json
import statistics
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from rl_megatron import RunConfig, train

WORDS, LENGTH, GOAL = ("one", "two", "three"), 8, 0.8
NEXT = set(zip(WORDS, (*WORDS[1:], WORDS[0]), strict=True))


def counts_on(response, label):
    said = response.split()
    return sum(pair in NEXT for pair in itertools.pairwise([label, *said])) / max(len(said), LENGTH)


def write_task(folder):
    vocabulary = {word: at for at, word in enumerate(("</s>", "say", *WORDS))}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="say"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=5, num_hidden_layers=1, eos_token_id=0, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    rows = (json.dumps({"prompt": f"say {word}", "label": word}) + "\n" for word in WORDS)
    (folder / "prompts.jsonl").write_text("".join(rows))


def run(folder, seed, steps, round_tokens):
    config = RunConfig(
        model=str(folder / "model"),
        out=folder / f"{seed}-{round_tokens}",
        seed=seed,
        steps=steps,
        exact=True,
        optimizer={"lr": 5e-3},
        data={"prompts": folder / "prompts.jsonl"},
        sampling={
            "prompts_per_step": 4,
            "group_size": 16,
            "max_new_tokens": 16,
            "round_tokens": round_tokens,
        },
    )
    with contextlib.redirect_stdout(io.StringIO()):
        metrics = train(config, reward=counts_on)
    rewards = [row["reward"] for row in metrics]
    means = {end: statistics.fmean(rewards[end - 3 : end]) for end in range(3, steps + 1)}
    reached = next((end for end, mean in means.items() if mean >= GOAL), f"over {steps}")
    staleness = statistics.fmean(row.get("staleness", 0) for row in metrics)
    last = json.loads((config.out / "samples.jsonl").read_text().splitlines()[-1])
    return f"{reached} | {means[steps]:.2f} | {staleness:.2f} | {last['label']}: {last['response']}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    print(f"| seed | round_tokens | steps to {GOAL} | last reward | staleness | last answer |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        write_task(folder := Path(name))
        for seed in range(options.seeds):
            for round_tokens in (0, 2):
                found = run(folder, seed, options.steps, round_tokens)
                print(f"| {seed} | {round_tokens} | {found} |", flush=True)


if __name__ == "__main__":
    main()
