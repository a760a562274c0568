"""The built-in sampler in exact mode, beside `transformers.generate` on the same requests."""

import argparse
import functools
import math
import random
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, StoppingCriteria
from transformers.utils.logging import disable_progress_bar

from rl_detcollective import matmul
from rl_megatron import Request, Trainer, TrainerConfig

LONG_TAIL = [6, 9, 12, 14, 17, 20, 22, 24, 26, 30, 35, 42, 50, 64, 90, 160]
PROMPT, ANSWERS = 64, 4


class AtLimits(StoppingCriteria):
    def __init__(self, lengths):
        self.lengths = lengths

    def __call__(self, input_ids, scores, **_):
        return input_ids.shape[1] >= self.lengths


def timed(work):
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def generate(model, prompts, limits, answers):
    """One batch, which ends with its longest answer. That is how TRL calls it."""
    ids = torch.tensor(prompts, device=model.device)
    lengths = ids.shape[1] + torch.tensor(limits, device=model.device).repeat_interleave(answers)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=True,
        top_k=0,
        top_p=1.0,
        temperature=1.0,
        num_return_sequences=answers,
        max_new_tokens=max(limits),
        pad_token_id=0,
        stopping_criteria=[AtLimits(lengths)],
    )


def sample(trainer, prompts, limits, answers):
    requests = [
        Request(prompt, range(at * answers, (at + 1) * answers), limit, 1.0, 1.0)
        for at, (prompt, limit) in enumerate(zip(prompts, limits, strict=True))
    ]
    return sum(len(answer.tokens) for group in trainer.sample(requests) for answer in group)


def machine_limits(model):
    """Operations a second in a large product, and the seconds to read every weight once."""
    size = 8192 if model.device.type == "cuda" else 1536
    square = torch.randn(size, size, device=model.device, dtype=model.dtype)
    flat = torch.ones(model.num_parameters(), device=model.device, dtype=model.dtype)
    # Either product may be the faster, and a few tries can all fall in a shared host's slow spell.
    tries = [functools.partial(f, square, square) for f in (torch.mm, matmul) for _ in range(25)]
    product = min(timed(one)[0] for one in tries)
    return 2 * size**3 / product, min(timed(flat.sum)[0] for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    parser.add_argument("--ours-only", action="store_true", help="skip the baseline")
    options = parser.parse_args()
    disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).eval()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    # A copy with no end token, so that both sides draw the same number of tokens.
    model.config.eos_token_id = model.generation_config.eos_token_id = None
    model.save_pretrained((folder := tempfile.TemporaryDirectory()).name)
    trainer = Trainer(TrainerConfig(model=folder.name, dtype=options.dtype, exact=True))

    rng, count, length = random.Random(0), *((2, 8) if options.quick else (16, 64))
    ids = range(20, min(40_000, model.config.vocab_size))
    prompts = [rng.choices(ids, k=PROMPT) for _ in range(count)]
    for run, side in ((sample, trainer), (generate, model)):
        run(side, prompts[:2], [2, 2], ANSWERS)

    flops, read_seconds = machine_limits(model)
    print("| Answers | Lockstep, tokens/s | generate, tokens/s | Ratio | Share of the limit |")
    print("| --- | --- | --- | --- | --- |")
    for name, limits, answers in (
        (f"{count} × {ANSWERS}, of {length} tokens", [length] * count, ANSWERS),
        (f"{count} × {ANSWERS}, long-tailed", LONG_TAIL[:count], ANSWERS),
        (f"One, of {length} tokens", [length], 1),
    ):
        work = (prompts[: len(limits)], limits, answers)
        sample(trainer, *work)  # this records its steps
        ours, tokens = timed(lambda work=work: sample(trainer, *work))
        theirs = math.nan
        if not options.ours_only:
            theirs, _ = timed(lambda work=work: generate(model, *work))
        arithmetic = 2 * model.num_parameters() * (tokens + PROMPT * len(limits)) / flops
        limit, kind = max((arithmetic, "arithmetic"), (max(limits) * read_seconds, "memory"))
        print(
            f"| {name} | {tokens / ours:.1f} | {tokens / theirs:.1f} | {theirs / ours:.2f}× "
            f"| {limit / ours:.0%} of {kind} |",
            flush=True,
        )
    bandwidth = model.num_parameters() * model.dtype.itemsize / read_seconds
    print(f"\nLimits: {flops / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
