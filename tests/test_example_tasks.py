"""The examples with turns can be won, and only by using what a turn revealed."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from transformers import ByT5Tokenizer

from rl_envs import Answer
from rl_megatron import load_config
from rl_megatron._episodes.task import Inputs, load_task, make_runner, read_prompt_files

EXAMPLES = Path(__file__).parents[1] / "examples"
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


def open_the_box(last):
    return re.search(r"\w+ box", last)[0] if "box" in last else None


def call_the_tool(last):
    if numbers := re.search(r"(\d+) times (\d+)", last):
        call = {"name": "multiply", "arguments": dict(zip("ab", numbers.groups(), strict=True))}
        return f"<tool_call>{json.dumps(call)}</tool_call>"


@pytest.mark.parametrize(("name", "act"), [("boxes", open_the_box), ("calculator", call_the_tool)])
def test_an_example_is_won_by_reading_the_reply(name, act):
    config = load_config(EXAMPLES / name / "run.toml")
    task, tokenizer = load_task(config, None), ByT5Tokenizer(chat_template=TEMPLATE)
    prompts, held_out = read_prompt_files(config, task)
    assert not {prompt.label for prompt in prompts} & {prompt.label for prompt in held_out}
    runner = make_runner(config, task, Inputs(tokenizer, 4096, 384, prompts, held_out))

    def rewards(error):
        async def generate(tokens, seed, limit):
            last = tokenizer.decode(tokens).splitlines()[-1]
            text = act(last) or str(int(re.search(r"\d+", last)[0]) + error)
            return Answer(tokenizer.encode(text + "\n", add_special_tokens=False))

        episodes = asyncio.run(runner.play(held_out[0], generate, count=0, group_size=2))
        return [(episode.reward, episode.turns) for episode in episodes]

    assert (rewards(0), rewards(1)) == ([(1, 2)] * 2, [(0, 2)] * 2)
