"""What the benchmarks share: a command line, interleaved timing, and a generator with no model."""

import argparse
import asyncio
import functools
import time

from transformers import AutoTokenizer

from rl_envs import Answer, Chat, Prompt, Runner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL, model_max_length=10**7)


def page(*place):
    """450 characters, which differ from place to place, so that no cache has them."""
    return f"Page {place}. " + "The quick brown fox jumps over the lazy dog. " * 10


def play(task, reply, episodes, turns, *, prompt=None, seconds=0, **options):
    """Episodes of so many turns, all at once. The model takes `seconds` for each `reply`."""
    answer = Answer([*tokenizer().encode(reply), tokenizer().eos_token_id], stop_reason="end")
    runner = Runner(task, Chat(tokenizer(), max_length=10**7), max_turns=turns, **options)

    async def generate(tokens, seed, limit):
        if seconds:
            await asyncio.sleep(seconds)
        return answer

    prompt = prompt or Prompt("Begin.", "a")
    group = asyncio.run(runner.play(prompt, generate, count=0, group_size=episodes))
    if {(one.turns, len(one.segments), one.tool_errors) for one in group} != {(turns, 1, 0)}:
        raise RuntimeError("an episode did not go as planned")


def compare(what, ours, baseline, *, per=1, repeats=3):
    """Print each side's best time, for one of `per` things."""

    def milliseconds(side):
        start = time.perf_counter()
        side()
        return 1e3 * (time.perf_counter() - start) / per

    rounds = [(milliseconds(ours), milliseconds(baseline)) for _ in range(repeats)]
    own, other = map(min, zip(*rounds, strict=True))
    print(f"{what:<58}{own:10.4g} ms{other:10.4g} ms{other / own:8.2f}×", flush=True)


def main(description, *parts, optional=()):
    """Run the parts that the command line names, or all but the optional ones."""
    by_name = {part.__name__: part for part in (*parts, *optional)}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=by_name)
    names = parser.parse_args().only or [part.__name__ for part in parts]
    print(f"{'':<58}{'rl-envs':>13}{'baseline':>13}")
    for name in names:
        by_name[name]()
