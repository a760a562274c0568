"""Episodes with a slow tool, the cost of a late turn, and opening a large file of prompts.

Each is beside what one would write by hand with transformers. The generator answers at once.
"""

import argparse
import asyncio
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from transformers import AutoTokenizer

from rl_envs import Answer, Chat, Prompt, Runner, Task, read_prompts

CALL = '<tool_call>{"name": "look", "arguments": {"key": "a"}}</tool_call>'
PAGE = "The quick brown fox jumps over the lazy dog. " * 10


def look(key: str):
    """Look up a key.

    Args:
        key: What to look up.
    """
    time.sleep(0.05)
    return "Nothing is there."


class Pages:
    async def step(self, response):
        return PAGE, 0.0, False


def episodes(tokenizer, task, count, turns, group_size):
    answer = Answer([*tokenizer.encode(CALL), tokenizer.eos_token_id], stop_reason="end")
    runner = Runner(task, Chat(tokenizer, max_length=10**6), max_turns=turns)

    async def generate(tokens, seed, limit):
        return answer

    async def play_all():
        groups = await asyncio.gather(
            *(
                runner.play(Prompt(f"Find {n}.", "a"), generate, count=n, group_size=group_size)
                for n in range(count // group_size)
            )
        )
        if {episode.turns for group in groups for episode in group} != {turns}:
            raise RuntimeError("an episode ended early")

    asyncio.run(play_all())


def by_hand(tokenizer, count, turns, *, uses_tool):
    """Decode each answer, and put the whole conversation through the template again."""
    answer = tokenizer.encode(CALL)

    async def play(n, threads):
        messages = [{"role": "user", "content": f"Find {n}."}]
        for turn in range(turns):
            tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            text, reply = tokenizer.decode(answer), PAGE
            if uses_tool and turn < turns - 1:
                call = json.loads(text.removeprefix("<tool_call>").removesuffix("</tool_call>"))
                reply = await asyncio.wrap_future(threads.submit(look, **call["arguments"]))
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": reply}]

    async def play_all():
        with ThreadPoolExecutor(count) as threads:
            await asyncio.gather(*(play(n, threads) for n in range(count)))

    asyncio.run(play_all())


def best_seconds(repeats, *sides):
    def seconds(side):
        start = time.perf_counter()
        side()
        return time.perf_counter() - start

    rounds = [[seconds(side) for side in sides] for _ in range(repeats)]
    return [min(column) for column in zip(*rounds, strict=True)]


def report(what, ours, theirs, unit="s"):
    print(
        f"{what:<44}{ours:8.2f} {unit:<3}{theirs:8.2f} {unit:<3}{theirs / ours:7.1f}×", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    options = parser.parse_args()
    count, rows, repeats = (16, 1000, 1) if options.quick else (1024, 10**6, 2)
    tokenizer, tools = (
        AutoTokenizer.from_pretrained(options.model, model_max_length=10**6),
        Task(tools=[look]),
    )

    print(f"{'':<44}{'rl-envs':>10}{'by hand':>12}")
    times = best_seconds(
        repeats,
        lambda: episodes(tokenizer, tools, count, 4, 8),
        lambda: by_hand(tokenizer, count, 4, uses_tool=True),
    )
    report(f"{count:,} episodes of 4 turns, 50 ms a tool call", *times)

    for turns, many in (4, 128), (64, 2):
        times = best_seconds(
            repeats,
            lambda turns=turns, many=many: episodes(tokenizer, Task(env=Pages), many, turns, 1),
            lambda turns=turns, many=many: by_hand(tokenizer, many, turns, uses_tool=False),
        )
        report(f"a turn, in episodes of {turns}", *(1e3 * t / turns / many for t in times), "ms")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prompts.jsonl")
        line = json.dumps({"prompt": [{"role": "user", "content": "What is N + 0?"}], "label": "N"})
        path.write_text("".join(line.replace("N", str(n)) + "\n" for n in range(rows)))

        def open_and_check():
            prompts, task = read_prompts(path), Task()
            task.check(prompts)
            Runner(task, Chat(tokenizer, max_length=8192)).check(prompts)

        def only_parse():
            with path.open() as file:
                return [json.loads(line) for line in file]

        report(f"{rows:,} prompts, beside json.loads", *best_seconds(1, open_and_check, only_parse))


if __name__ == "__main__":
    main()
