"""The host's processor time between two steps of the sampler, with 512 answers in progress.

The real engine runs, with a stand-in for the model that draws ids by Zipf's law. So this times
everything but the forward pass: scheduling, pages, stop rules, the event loop and the results.
"""

import argparse
import asyncio
import random
import tempfile
import time
from unittest import mock

import numpy as np
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from rl_megatron import Learner, Request, TrainerConfig
from rl_megatron._config import Sampling
from rl_megatron._generate.engine import Engine
from rl_megatron._generate.step import Draws
from rl_megatron._learner.learner import network_of

GROUP, PROMPT, KEPT_IDS = 8, 256, 20
CASES = {
    "Plain": {},
    "Two stop strings": {"stop": ("</answer>", "\nUser:")},
    f"Top-k, keeping {KEPT_IDS} ids": {"top_k": KEPT_IDS},
}


class StandIn:
    """Notes each step's answers, and the seconds since the step before it."""

    def __init__(self, vocab_size):
        self.vocab_size = vocab_size
        self.rng = np.random.default_rng(0)
        self.gaps = []
        self.left = None

    def put_aside(self):
        return None

    def run(self, step):
        if self.left is not None:
            self.gaps.append((len(step.counts), time.thread_time() - self.left))
        count = len(step.draw_rows)
        tokens = 20 + ((self.vocab_size - 20) ** self.rng.random(count)).astype(np.int64) - 1
        draws = Draws(tokens, np.full(count, -1, np.float32))
        if step.top_k.any():
            ids = self.rng.integers(self.vocab_size, size=count * KEPT_IDS)
            draws = draws._replace(kept_offsets=np.arange(count + 1) * KEPT_IDS, kept_ids=ids)
        self.left = time.thread_time()
        return draws


async def draw(engine, requests):
    async with engine.serving(0):
        await asyncio.gather(*map(engine.generate, requests))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--answers", type=int, default=512)
    options = parser.parse_args()
    disable_progress_bar()
    folder = tempfile.TemporaryDirectory()
    sizes = {"num_hidden_layers": 1, "hidden_size": 72, "head_dim": 8, "intermediate_size": 72}
    shape = AutoConfig.from_pretrained(options.model, **sizes)
    AutoModelForCausalLM.from_config(shape).save_pretrained(folder.name)
    network = network_of(Learner(TrainerConfig(model=folder.name), frozen=True))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    engine = Engine(network, Sampling(batch_size=options.answers), tokenizer)

    print("| Requests | Full steps | Mean, ms | Median | 99th percentile |")
    print("| --- | --- | --- | --- | --- |")
    for name, rules in CASES.items():
        rng = random.Random(0)
        requests = []
        for _ in range(8 * options.answers // GROUP):
            prompt = rng.choices(range(20, shape.vocab_size), k=PROMPT)
            limit = min(4096, 1 + int(rng.lognormvariate(np.log(256), 0.7)))
            requests.append(Request(prompt, range(GROUP), limit, 1.0, 1.0, **rules))
        model = StandIn(shape.vocab_size)
        with mock.patch("rl_megatron._generate.engine.ModelRunner", return_value=model):
            asyncio.run(draw(engine, requests))
        full = np.array([gap for count, gap in model.gaps if count > 0.95 * options.answers]) * 1e3
        figures = full.mean(), np.median(full), np.percentile(full, 99)
        print(f"| {name} | {len(full):,} | " + " | ".join(f"{x:.2f}" for x in figures) + " |")


if __name__ == "__main__":
    main()
