"""Episodes with a slow tool, and the cost of a turn in short and long episodes.

The baseline is a loop that decodes each answer, and puts the whole conversation through
`apply_chat_template` again. The generator answers at once.
"""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from envs_timing import compare, main, page, play, tokenizer

from rl_envs import Task

CALL = '<tool_call>{"name": "look", "arguments": {"key": "a"}}</tool_call>'


def look(key: str):
    """Look up a key.

    Args:
        key: What to look up.
    """
    time.sleep(0.05)
    return "Nothing is there."


class Pages:
    def __init__(self, seed):
        self.seed = seed
        self.turn = 0

    async def step(self, response):
        self.turn += 1
        return page(self.seed, self.turn), 0.0, False


def by_hand(episodes, turns, *, uses_tool=False):
    answer = tokenizer().encode(CALL)

    async def episode(number, threads):
        messages = [{"role": "user", "content": "Begin."}]
        for turn in range(turns):
            tokenizer().apply_chat_template(messages, add_generation_prompt=True)
            text = tokenizer().decode(answer)
            reply = page(number, turn)
            if uses_tool and turn < turns - 1:
                call = json.loads(text.removeprefix("<tool_call>").removesuffix("</tool_call>"))
                reply = await asyncio.wrap_future(threads.submit(look, **call["arguments"]))
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": reply}]

    async def all_episodes():
        with ThreadPoolExecutor(episodes) as threads:
            await asyncio.gather(*(episode(number, threads) for number in range(episodes)))

    asyncio.run(all_episodes())


def tools():
    ours = partial(play, Task(tools=[look]), CALL, 1024, 4)
    baseline = partial(by_hand, 1024, 4, uses_tool=True)
    compare("1,024 episodes of 4 turns, 50 ms a tool call", ours, baseline, repeats=2)


def turns():
    for length, episodes in (4, 128), (64, 2):
        ours = partial(play, Task(env=Pages), CALL, episodes, length)
        baseline = partial(by_hand, episodes, length)
        compare(f"a turn, in episodes of {length}", ours, baseline, per=length * episodes)
    long, short = (partial(play, Task(env=Pages), CALL, n, 640 // n) for n in (1, 10))
    compare("a turn, in an episode of 640, beside ours of 64", long, short, per=640)


if __name__ == "__main__":
    main(__doc__, tools, turns)
