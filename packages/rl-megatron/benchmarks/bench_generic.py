"""A model without a family, beside a plain `transformers` loop and `generate`."""

import argparse
import random
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from rl_megatron import Learner, Request, Sample, TrainerConfig


def best_of(rounds: int, *jobs: Callable[[], object]) -> list[float]:
    """The jobs take turns, after one round that warms them up."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(1 + rounds):
        for job, own in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            own.append(time.perf_counter() - start)
    return [min(own[1:]) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    learner = Learner(TrainerConfig(model=arguments.model))
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    rng = random.Random(0)
    rows = [rng.choices(range(10, 5000), k=rng.randint(60, 140)) for _ in range(8)]
    samples = [Sample.unscored(row, len(row) - 32) for row in rows]

    def our_update() -> None:
        learner.forward_backward(samples, lambda tokens: -tokens.scores)
        learner.optimizer_step()

    def their_update() -> None:
        for row in rows:
            ids = torch.tensor([row])
            logits = model(ids[:, :-1], logits_to_keep=len(row) - 32, use_cache=False).logits[0]
            torch.nn.functional.cross_entropy(logits, ids[0, 32:], reduction="sum").backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    counts = []

    def our_answers() -> None:
        (answers,) = learner.sample([Request(rows[0][:32], range(8), 24, 1.0, 1.0)])
        counts.append(max(len(answer.tokens) for answer in answers))

    def their_answers() -> None:
        lengths = {"min_new_tokens": counts[-1], "max_new_tokens": counts[-1]}
        ids = torch.tensor([rows[0][:32]] * 8)
        options = {"attention_mask": torch.ones_like(ids), "pad_token_id": 0}
        model.generate(ids, do_sample=True, top_k=0, **lengths, **options)

    for name, jobs in {
        "an update": (our_update, their_update),
        "8 answers": (our_answers, their_answers),
    }.items():
        ours, theirs = best_of(arguments.rounds, *jobs)
        print(f"{name}: {ours:.2f} s against {theirs:.2f} s, {theirs / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main()
