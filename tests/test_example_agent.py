"""The example agent's task can be won, and no policy that skips the reading gets far."""

import asyncio
import re
import statistics
from collections import Counter
from pathlib import Path

import pytest
from transformers import ByT5Tokenizer

from rl_envs import Answer, Chat, Runner, Task, read_prompts
from rl_megatron import load_config

DATA = load_config(Path(__file__).parents[1] / "examples/agent/run.toml").data
HELD_OUT = list(read_prompts(DATA.eval_prompts))
PEOPLE = [prompt.extra["person"] for prompt in HELD_OUT]
CITIES = [prompt.label for prompt in HELD_OUT]
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


def play(policy):
    """`policy` gets the last message that the model sees."""
    tokenizer = ByT5Tokenizer(chat_template=TEMPLATE)
    runner = Runner(Task(agent=DATA.agent), Chat(tokenizer, max_length=8192), max_new_tokens=1024)

    async def generate(tokens, seed, limit):
        last = tokenizer.decode(tokens).strip().splitlines()[-1]
        return Answer(tokenizer.encode(policy(last)), stop_reason="end")

    async def play_all():
        groups = (runner.play(prompt, generate, count=at) for at, prompt in enumerate(HELD_OUT))
        return [episode for [episode] in await asyncio.gather(*groups)]

    return asyncio.run(play_all())


def commonest(last):
    return Counter(PEOPLE if "person" in last else CITIES).most_common(1)[0][0]


CHEAP = {
    "nothing": lambda last: "",
    "the question again": lambda last: last,
    "its first word": lambda last: last.split()[0],
    "its last word": lambda last: last.split(".")[0].split()[-1],
    "all its capitalized words": lambda last: " ".join(re.findall(r"[A-Z]\w+", last)),
    "every option": lambda last: " ".join(dict.fromkeys(PEOPLE + CITIES)),
    "a constant for each question": commonest,
}


@pytest.mark.parametrize("name", CHEAP)
def test_no_cheap_policy_earns_more_than_a_quarter(name):
    assert statistics.fmean(episode.reward for episode in play(CHEAP[name])) < 0.25


def test_an_honest_policy_wins_with_a_conversation_for_each_agent():
    def reads(last):
        return re.search("|".join(PEOPLE if "person" in last else CITIES), last)[0]

    for episode in play(reads):
        assert episode.reward == 1
        assert sorted(len(segment.answers) for segment in episode.segments) == [1, 2]


def test_no_held_out_answer_is_trained_on():
    trained = {word for p in read_prompts(DATA.prompts) for word in (p.label, p.extra["person"])}
    assert not trained & {*PEOPLE, *CITIES}
