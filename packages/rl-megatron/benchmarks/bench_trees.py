"""An update on an agent's turns, with and without prefix trees, and on samples that share nothing.

The turns: 224 shared tokens, then 4 episodes of 3 turns, each of 32 sampled and 30 observed
tokens, and one sample a turn. The trainers take turns, and each one's best update counts.
"""

import argparse
import dataclasses
import random
import sys
import time

from workloads import MODEL

from rl_megatron import Sample, Trainer, TrainerConfig


def agent_turns(scale):
    rng, samples = random.Random(0), []

    def text(count):
        return rng.choices(range(20, 900), k=count // scale)

    prompt = text(224)
    for episode in range(4):
        history, reward = prompt, rng.random()
        for _ in range(3):
            answer = text(32)
            samples.append(Sample(history + answer, len(answer), reward, 0, rollout_id=episode))
            history = history + answer + text(30)
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--updates", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="an eighth of the tokens, once")
    options = parser.parse_args()
    settings = {
        "plain": {"layout": {"share_prompts": False}},
        "trees": {},
        "exact trees": {"exact": True},
    }
    trainers = {
        name: Trainer(TrainerConfig(model=options.model, dtype=options.dtype, **each))
        for name, each in settings.items()
    }
    scale = 8 if options.quick else 1
    turns = agent_turns(scale)
    unrelated = [
        dataclasses.replace(sample, tokens=[20 + index, *sample.tokens[1:]])
        for index, sample in enumerate(turns[::6])
    ]
    cases = [("turns", turns, name) for name in trainers]
    cases += [("unrelated", unrelated, name) for name in ("plain", "trees")]
    for trainer in trainers.values():
        trainer.update(agent_turns(16)[::3])  # Loads the kernels, and touches Adam's memory.
    best, saved = {}, {}
    for _ in range(1 if options.quick else options.updates):
        for data, samples, name in cases:
            start = time.perf_counter()
            saved[data, name] = trainers[name].update(samples)["tokens_saved"]
            seconds = time.perf_counter() - start
            print(f"{data}, {name}: {seconds:.2f} s", file=sys.stderr)
            best[data, name] = min(seconds, best.get((data, name), seconds))
    for (data, name), seconds in best.items():
        print(
            f"{data:10} {name:12} {saved[data, name]:4.0%} saved  {seconds:6.2f} s  "
            f"{best[data, 'plain'] / seconds:.2f}x as fast"
        )


if __name__ == "__main__":
    main()
