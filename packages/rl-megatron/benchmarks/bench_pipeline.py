"""Sampling on pipeline stages that work at the same time, beside stages that take turns."""

import argparse
import functools
import math
import random
import time
from unittest import mock

from transformers.utils.logging import disable_progress_bar

from rl_megatron import Layout, Learner, Request, TrainerConfig
from rl_megatron._dist.launch import launch

PROMPT, GROUP = 32, 4


def measure(config, options):
    """Each way's best tokens a second, for each number of answers."""
    disable_progress_bar()
    learner = Learner(config, frozen=True)
    rng = random.Random(0)

    def run(requests, overlap):
        with mock.patch("rl_megatron._generate.engine._overlap", return_value=overlap):
            started = time.perf_counter()
            groups = learner.sample(requests)
        answers = [answer.tokens for group in groups for answer in group]
        return answers, sum(map(len, answers)) / (time.perf_counter() - started)

    rows = []
    for count in options.answers:
        prompts = [rng.choices(range(20, 1000), k=PROMPT) for _ in range(math.ceil(count / GROUP))]
        requests = [Request(prompt, range(GROUP), options.tokens, 1.0, 1.0) for prompt in prompts]
        best = {1: 0.0, config.layout.pp: 0.0}
        found = []
        for _ in range(options.rounds):
            for overlap in best:
                answers, speed = run(requests, overlap)
                best[overlap] = max(best[overlap], speed)
                found.append(answers)
        if any(answers != found[0] for answers in found):
            raise SystemExit("the answers differ")
        rows.append((GROUP * len(prompts), *best.values()))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pp", type=int, default=2)
    parser.add_argument("--answers", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    config = TrainerConfig(model=options.model, exact=True, layout=Layout(pp=options.pp))
    rows = launch(config.layout, functools.partial(measure, config, options))
    print("| Answers | In turns, tokens/s | At once | Ratio |")
    print("| --- | --- | --- | --- |")
    for count, in_turns, at_once in rows:
        print(f"| {count} | {in_turns:.0f} | {at_once:.0f} | {at_once / in_turns:.2f}× |")


if __name__ == "__main__":
    main()
