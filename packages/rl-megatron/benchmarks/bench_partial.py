"""Sampling with partial rollouts, beside the same run without them, on long-tailed answers.

It draws a run's steps as `train` does, with the cache emptied between them, and makes no updates.
Only the tokens that a step takes are counted, so work on unfinished episodes is a cost.
"""

import argparse
import dataclasses
import json
import math
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from workloads import MODEL

from rl_envs.support import all_of
from rl_megatron import RunConfig, Trainer
from rl_megatron._commands.train import prepare_inputs
from rl_megatron._episodes.feeds import open_feed
from rl_megatron._generate.endings import Endings
from rl_megatron._generate.engine import Engine
from rl_megatron._learner.learner import network_of
from rl_megatron._store.ahead import with_unfinished
from rl_megatron._store.progress import Progress

PROMPTS, GROUP, LONGEST = 8, 8, 16  # the last in medians
PEOPLE = ("a baker", "an old sailor", "two sisters", "a night nurse", "a chess player", "a farmer")
PLACES = ("Lisbon", "a mountain village", "a railway station", "the desert", "a flooded town")


def lengths_of(group, median, independent):
    """Log-normal, so that the longest of a step's answers has 16 times the median."""
    count = PROMPTS * GROUP
    normal = statistics.NormalDist()
    sigma = math.log(LONGEST) / normal.inv_cdf(1 - 0.5 / count)
    rng = random.Random(group // PROMPTS)
    scores = [normal.inv_cdf((at + 0.5) / count) for at in rng.sample(range(count), count)]
    if independent:
        scores = [rng.gauss() for _ in scores]
    own = scores[group % PROMPTS * GROUP :][:GROUP]
    return [max(1, round(median * min(LONGEST, math.exp(sigma * score)))) for score in own]


class SetLengths(Engine):
    """The built-in engine, on which each answer ends at the length that it was dealt."""

    def __init__(self, network, sampling, tokenizer, options):
        super().__init__(network, sampling, tokenizer)
        self.rules.ends = frozenset()
        self.endings = Endings(self.rules, tokenizer)
        self.options = options
        self.ends = {}  # by group and seed: the length of the prompt and its whole answer

    async def generate(self, request):
        return await all_of(self.one(request, seed) for seed in request.seeds)

    async def one(self, request, seed):
        known = self.ends.setdefault(request.affinity, {})
        if seed not in known:
            lengths = lengths_of(request.affinity, self.options.median, self.options.independent)
            known[seed] = len(request.prompt) + lengths[len(known)]
        missing = known[seed] - len(request.prompt)
        limit = min(missing, request.max_new_tokens)
        asked = dataclasses.replace(request, seeds=[seed], max_new_tokens=limit)
        (answer,) = await super().generate(asked)
        return dataclasses.replace(answer, stop_reason="stop") if limit == missing else answer


class Side:
    def __init__(self, config, trainer, options, stack):
        inputs = prepare_inputs(config, lambda response: len(response) % 2)
        self.engine = SetLengths(
            network_of(trainer.policy), config.sampling, inputs.tokenizer, options
        )
        feed = open_feed(config, inputs, trainer.policy, dict, make_generator=lambda: self.engine)
        self.feed = stack.enter_context(feed)
        self.progress = Progress()
        self.steps = self.tokens = self.seconds = self.stale = 0

    def step(self):
        started = time.perf_counter()
        data = self.feed.draw(self.steps, self.steps + 1, self.progress)()
        self.seconds += time.perf_counter() - started
        self.progress = with_unfinished(self.progress.after(data.taken), [data])
        self.steps += 1
        tokens = sum(sample.response_length for sample in data.samples)
        self.tokens += tokens
        self.stale += tokens * data.metrics.get("staleness", 0)

    @property
    def passes(self):
        """Decoding steps for each thousand tokens."""
        return 1000 * self.engine.counts["steps"] / self.tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--median", type=int, default=12, help="of the answers' lengths")
    parser.add_argument("--round-tokens", type=int, default=6)
    parser.add_argument("--in-flight", type=int, default=14)
    parser.add_argument("--max-staleness", type=int, default=2)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--every", type=int, default=5, help="steps for each without the feature")
    parser.add_argument("--independent", action="store_true", help="draw each length by itself")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        texts = [f"Write a story about {who} in {where}." for who in PEOPLE for where in PLACES]
        rows = "".join(json.dumps({"prompt": text}) + "\n" for text in texts)
        (folder / "prompts.jsonl").write_text(rows)
        sampling = {"prompts_per_step": PROMPTS, "group_size": GROUP, "batch_size": 256}
        sampling["max_new_tokens"] = LONGEST * options.median
        keys = ("round_tokens", "in_flight", "max_staleness")
        configs = [
            RunConfig(
                model=options.model,
                out=folder / "out",
                steps=options.steps,
                exact=True,
                data={"prompts": folder / "prompts.jsonl"},
                sampling=sampling | more,
            )
            for more in ({}, {key: getattr(options, key) for key in keys})
        ]
        trainer = Trainer(configs[0])
        short = argparse.Namespace(median=1, independent=False)
        Side(configs[0], trainer, short, stack).step()  # loads the kernels
        whole, partial = (Side(config, trainer, options, stack) for config in configs)
        for step in range(options.steps):  # in turn, so that both meet the same machine
            if step % options.every == 0:
                whole.step()
            partial.step()
    print("| | steps | tokens | decoding steps for 1,000 | tokens/s | mean staleness |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, side in (("whole episodes", whole), ("partial rollouts", partial)):
        print(
            f"| {name} | {side.steps} | {side.tokens:,} | {side.passes:.1f} "
            f"| {side.tokens / side.seconds:.0f} | {side.stale / side.tokens:.2f} |"
        )
    speed = partial.tokens / partial.seconds / (whole.tokens / whole.seconds)
    print(f"| ratio | | | {partial.passes / whole.passes:.2f}× | {speed:.2f}× | |")


if __name__ == "__main__":
    main()
