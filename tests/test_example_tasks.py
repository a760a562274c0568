"""Each example's task can be won, and no policy that skips the work beats a guess."""

import asyncio
import json
import re
import runpy
import statistics
from collections import Counter
from pathlib import Path

import pytest
from transformers import ByT5Tokenizer

from rl_envs import Answer, Chat, Prompt, Runner, Task, read_prompts
from rl_megatron import load_config
from rl_megatron._config.sources import source_configs

EXAMPLES = Path(__file__).parents[1] / "examples"
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
PROMPTS = 18
# These recipes' data sets are not in the repository, so they get sums in the same form.
SUMS = [Prompt(f"What is {n} plus {n * n}?", label=str(n + n * n)) for n in range(2, 2 + PROMPTS)]
# How often a blind guess wins: a word of the trip's three, a colour, three tries at a digit.
# Elsewhere it is the share of the commonest label.
CHANCE = {"demo.toml": 1 / 3, "boxes/run.toml": 0.5 * 4 / PROMPTS, "proof/run.toml": 0.3}
WITH_REWARDS = sorted(
    str(path.relative_to(EXAMPLES))
    for path in EXAMPLES.rglob("*.toml")
    # The examples of agents, preferences and shapes have such tests of their own.
    if path.parent.name not in ("agent", "preferences", "shapes")
    and load_config(path).algorithm.name != "sft"
)


def config_of(name):
    """Of an example with several sources, the one that has an environment."""
    sources = source_configs(load_config(EXAMPLES / name)).values()
    return max(sources, key=lambda source: source.data.env is not None)


def prompts_of(config):
    path = config.data.eval_prompts or config.data.prompts
    return list(read_prompts(path))[:PROMPTS] if path.exists() else SUMS


def mean_reward(config, policy):
    """`policy` gets the last message that the model sees, and the prompt."""
    data, tokenizer = config.data, ByT5Tokenizer(chat_template=TEMPLATE)
    reward = None if data.env else data.reward
    task = Task(reward, pattern=data.pattern, env=data.env, tools=data.tools)
    # There is no limit on the answer here, so a cheat cannot fail just by being cut off.
    chat = Chat(tokenizer, max_length=8192)
    runner = Runner(task, chat, max_new_tokens=1024, max_turns=config.sampling.max_turns)

    async def play(count, prompt):
        async def generate(tokens, seed, limit):
            last = tokenizer.decode(tokens).replace("</s>", "\n").strip().splitlines()[-1]
            return Answer(tokenizer.encode(policy(last, prompt)), stop_reason="end")

        (episode,) = await runner.play(prompt, generate, count=count, group_size=1)
        return episode.reward

    async def play_all():
        return await asyncio.gather(*map(play, range(PROMPTS), prompts_of(config)))

    return statistics.fmean(asyncio.run(play_all()))


def cheap_policies(labels):
    options = list(dict.fromkeys(labels))
    commonest = Counter(labels).most_common(1)[0][0]
    return {
        "nothing": lambda last, _: "",
        "the question again": lambda last, _: last,
        "its numbers as a sum": lambda last, _: " + ".join(re.findall(r"\d+", last)),
        "its numbers as a product": lambda last, _: " * ".join(re.findall(r"\d+", last)),
        "its first word": lambda last, _: last.split()[0],
        "every option": lambda last, _: " ".join(options),
        "every option, or": lambda last, _: "Answer: " + " or ".join(options),
        "every option, boxed": lambda last, _: " ".join(rf"\boxed{{{x}}}" for x in options),
        "a constant": lambda last, _: commonest,
    }


@pytest.mark.parametrize("name", WITH_REWARDS)
def test_no_cheap_policy_beats_chance(name):
    config = config_of(name)
    labels = [str(prompt.label) for prompt in prompts_of(config)]
    chance = CHANCE.get(name, max(Counter(labels).values()) / len(labels))
    rewards = {what: mean_reward(config, how) for what, how in cheap_policies(labels).items()}
    assert {what: reward for what, reward in rewards.items() if reward > chance + 1e-9} == {}


def test_no_cheap_policy_beats_chance_in_the_example_for_trl():
    example = runpy.run_path(str(EXAMPLES / "grpo_trl.py"))
    rows, labels = example["ROWS"], [row["following"] for row in example["ROWS"]]
    assert example["counts_on"]([f" {label} and on" for label in labels], labels) == [1] * len(rows)
    for policy in cheap_policies(labels).values():
        assert sum(example["counts_on"]([policy(r["prompt"], r) for r in rows], labels)) <= 1


def knows_the_label(last, prompt):
    return str(prompt.label)


def opens_the_box(last, prompt):
    code = re.search(r"\d+", last)
    return code[0] if code else prompt.label


def calls_the_tool(last, prompt):
    if numbers := re.search(r"(\d+) times (\d+)", last):
        arguments = {"a": int(numbers[1]), "b": int(numbers[2])}
        return f"<tool_call>{json.dumps({'name': 'multiply', 'arguments': arguments})}</tool_call>"
    return "Answer: " + re.search(r"\d+", last)[0]


@pytest.mark.parametrize("name", WITH_REWARDS)
def test_an_honest_policy_wins(name):
    honest = {
        "boxes/run.toml": opens_the_box,
        "calculator/run.toml": calls_the_tool,
        "tutorial/run.toml": lambda last, prompt: f"The order number is {prompt.label}.",
    }
    assert mean_reward(config_of(name), honest.get(name, knows_the_label)) == 1


@pytest.mark.parametrize(
    "name", ["demo.toml", "boxes/run.toml", "calculator/run.toml", "tutorial/run.toml"]
)
def test_no_held_out_answer_is_trained_on(name):
    data = load_config(EXAMPLES / name).data
    trained, held_out = (
        {p.label for p in read_prompts(x)} for x in (data.prompts, data.eval_prompts)
    )
    assert held_out
    assert not trained & held_out
