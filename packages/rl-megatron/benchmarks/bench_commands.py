"""`serve`, `verify` and `check-model` as users run them, beside the work that each is made of."""

import argparse
import asyncio
import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "tools"))

import openai
import tiny_inputs
import transformers
from workloads import MODEL, make_samples

from rl_megatron import Request, Trainer, TrainerConfig

COMMAND = Path(sys.executable).with_name("rl-megatron")
# Clients at once, words in each one's prompt, and tokens in its answer.
LOADS = [(1, 20, 64), (1, 1000, 8), (16, 20, 32), (160, 8, 16)]
WORDS = ["river", "stone", "window", "market", "letter", "garden", "winter", "doctor", "bridge"]


@contextlib.contextmanager
def served():
    # Greedy, so that both sides draw the same answers.
    arguments = [COMMAND, "serve", MODEL, "--port", "0", "--set", "sampling.top_k=1"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[0] for x in server.stdout if (found := re.search(r"http://\S+", x)))
        finally:
            server.terminate()


async def ask_all(url, conversations, tokens):
    async with openai.AsyncOpenAI(base_url=url, api_key="any") as client:
        create = client.chat.completions.create
        started = time.perf_counter()
        await asyncio.gather(
            *(create(model=MODEL, messages=x, max_tokens=tokens) for x in conversations)
        )
        return time.perf_counter() - started


def time_serve(rounds):
    trainer = Trainer(TrainerConfig(model=MODEL))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rng = random.Random(0)

    def sample_all(conversations, tokens):
        options = {"add_generation_prompt": True, "return_dict": False}
        prompts = tokenizer.apply_chat_template(conversations, **options)
        started = time.perf_counter()
        trainer.sample([Request(ids, [0], tokens, 1.0, 1.0, top_k=1) for ids in prompts])
        return time.perf_counter() - started

    print("| Clients | Words in | Tokens out | serve | Trainer.sample | Speed |")
    with served() as url:
        for count, words, tokens in LOADS:
            times = []
            for _ in range(rounds):  # new prompts each time, which no cache has
                texts = (" ".join(rng.choices(WORDS, k=words)) for _ in range(count))
                asked = [[{"role": "user", "content": f"{x}\nWrite a long story."}] for x in texts]
                times.append((asyncio.run(ask_all(url, asked, tokens)), sample_all(asked, tokens)))
            ours, base = map(min, zip(*times, strict=True))
            print(
                f"| {count} | {words} | {tokens} | {ours:.2f} | {base:.2f} | {base / ours:.2f}× |"
            )


def run(*arguments):
    started = time.perf_counter()
    done = subprocess.run([COMMAND, *arguments], stdout=subprocess.PIPE, text=True, check=True)
    return time.perf_counter() - started, done.stdout


def time_checks(model):
    """Each of these makes an update at every layout, so one `step` is its unit."""
    samples = make_samples([12, 40, 25, 7], 16, 4)
    rows = ({key: x for key, x in vars(sample).items() if x is not None} for sample in samples)
    Path("rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    update = ["--model", model, "--rollouts", "rollouts.jsonl", "--exact"]
    step, _ = run("step", *update, "--out", tempfile.mkdtemp(dir="."))
    print(f"| step | {model} | 1 | {step:.1f} s | |")
    for arguments in (["verify", *update], ["check-model", model]):
        seconds, printed = run(*arguments)
        layouts = len(re.findall(r" [0-9a-f]{16}$", printed, re.MULTILINE))
        each = seconds / layouts / step
        print(
            f"| {arguments[0]} | {model} | {layouts} | {seconds:.1f} s | {each:.2f} |", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["serve", "tiny", "real"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=2, help="of serve; the best counts")
    options = parser.parse_args()
    if "serve" in options.only:
        time_serve(options.rounds)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tiny_inputs.write_model("tiny")
        print("| Command | Model | Layouts | Time | `step`s a layout |")
        for part, model in (("tiny", "tiny"), ("real", MODEL)):
            if part in options.only:
                time_checks(model)


if __name__ == "__main__":
    main()
