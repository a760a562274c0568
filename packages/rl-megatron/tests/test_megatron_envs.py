"""Environments, tools and rewards through `train`, on a model with a dozen words."""

import json
import subprocess
import sys
import tomllib

import pytest
from megatron_fixtures import (
    add_tokenizer,
    command,
    make_model,
    model_bytes,
    on_ranks,
    read_metrics,
)
from transformers import AutoTokenizer

import rl_megatron
from rl_megatron import Answer, InputError, Sample, load_config
from rl_megatron._config.files import dump_config
from rl_megatron._data.sample import plain

# With `forgets`, only the latest turns are shown, so that history is rewritten.
TEMPLATE = (
    "{{ 'w' ~ strftime_now('%-d') }} {% for m in messages[-3 if forgets else 0:] %}"
    "{{ '<s> ' if m.role == 'assistant' }}{{ m.content }} </s> {% endfor %}<s> "
)
CONFIG = """
model = "{model}"
out = "{out}"
steps = 2

[optimizer]
lr = 3e-3

[data]
prompts = "prompts.jsonl"
shuffle = false

[sampling]
prompts_per_step = 3
group_size = 4
max_new_tokens = 3
max_turns = 3
"""
TASK = """
import random, time

class Echo:
    def __init__(self, label, seed):
        self.label, self.rng = label, random.Random(seed)

    def step(self, response):
        time.sleep(random.SystemRandom().random() / 20)
        won = self.label in response.split()
        return f"w{self.rng.randrange(3, 12)}", float(won), won

def brevity(response):
    return -len(response)

def moody(response, label):
    if response == "w5" and label == "w6":
        raise ValueError("not \\x1b[2J today")
    return {"w3": 3, "w4": 2, "w5": None, "w6": 1}[response] if label != "w8" else None

def hangs(response, label):
    time.sleep(60 * (label == "w7"))
    return 0
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"vocab_size": 12, "num_hidden_layers": 2, "tie_word_embeddings": False}
    folder = make_model(tmp_path_factory.mktemp("words"), "llama", **shape)
    add_tokenizer(folder, 12)
    AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture
def config(model, tmp_path):
    rows = [{"prompt": f"w{word}", "label": f"w{word}"} for word in (6, 7, 8)]
    rows[1]["chat_template_kwargs"] = {"forgets": True}
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "run.toml").write_text(CONFIG.format(model=model, out=tmp_path / "out"))
    return tmp_path / "run.toml"


def with_data(config, *lines):
    config.write_text(config.read_text().replace("[data]", "\n".join(["[data]", *lines])))
    return config


def read_samples(out):
    return [json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()]


def test_an_exact_run_depends_on_neither_delays_nor_the_layout_nor_the_day(config, tmp_path):
    with_data(
        config,
        'env = "task.py:Echo"',
        'eval_prompts = "prompts.jsonl"',
        'reward = ["task.py:brevity"]',
        "reward_weights = [0.01]",
    )
    whole, broken = tmp_path / "whole", tmp_path / "broken"

    def train(out, *flags, ranks=None):
        exact = ("--exact", "--set", "sampling.top_p=0.9", "--set", "eval_every=1")
        status, _, error = command("train", config, "--out", out, *exact, *flags, ranks=ranks)
        assert status == 0, error

    train(whole, "--set", "data.date=2024-03-09")
    train(broken, "--set", "data.date=2024-03-09", "--steps", 1, "--dp", 2, ranks=2)
    train(broken, "--resume", "--tp", 2, ranks=2)
    samples, metrics = read_samples(whole), read_metrics(whole)
    assert (read_samples(broken), read_metrics(broken)) == (samples, metrics)
    assert model_bytes(broken) == model_bytes(whole)
    assert tomllib.loads((broken / "resolved.toml").read_text())["data"]["date"] == "2024-03-09"

    assert {row["ended"] for row in samples} == {"done", "max_turns"}
    assert all(len(row["messages"]) == 2 * row["turns"] + 1 for row in samples)
    first = metrics[0]
    assert first["turns"] == sum(row["turns"] for row in samples[:12]) / 12 > 1
    assert first["reward"] == pytest.approx(first["reward/env"] + 0.01 * first["reward/brevity"])
    assert "eval_reward" in first


class Counting:
    """Answers w3, w4, w5, w6 and so on, and notes each call."""

    calls = []  # noqa: RUF012

    def load_weights(self, weights):
        pass

    def sample(self, requests):
        self.calls.append([(list(request.prompt), len(request.seeds)) for request in requests])
        return [[Answer([3 + at]) for at in range(len(request.seeds))] for request in requests]


def test_an_episode_without_a_verdict_is_left_out_of_the_update(config, tmp_path):
    with_data(config, 'reward = "task.py:moody"', 'on_reward_error = "skip"', "date = 2024-03-09")

    def run(config):
        [metrics] = rl_megatron.train(config, make_sampler=Counting)
        by_hand = [
            Sample([9, word, 2, 1, answer], 1, reward, word)
            for word in (6, 7)
            for answer, reward in ((3, 3), (4, 2), (6, 1))
        ]
        rl_megatron.step(config, by_hand, tmp_path / "by_hand")
        nothing = config.model_copy(update={"out": tmp_path / "nothing"})
        with pytest.raises(InputError, match=r"nothing to train on.*jsonl:1: a reward was None"):
            rl_megatron.train(nothing, make_sampler=Counting, reward=lambda response: None)
        return metrics, Counting.calls[0]

    [(metrics, call)] = on_ranks(run, load_config(config, {"steps": 1}))
    assert call == [([9, word, 2, 1], 4) for word in (6, 7, 8)]
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "by_hand")
    assert (metrics["reward"], metrics["errors"], metrics["no_verdict"]) == (2, 1, 5)
    rows = read_samples(tmp_path / "out")
    assert [row["reward"] for row in rows] == [3, 2, None, 1] * 2 + [None] * 4
    assert "ValueError: not \\x1b[2J today" in rows[2]["error"]


class Caller(Counting):
    """Calls a tool, which the word w3 spells, and then says the tool's reply."""

    def sample(self, requests):
        return [[Answer([3, 2] if 3 not in r.prompt else r.prompt[-3:-2])] for r in requests]


def test_a_tools_reply_reaches_the_model_and_is_not_trained_on(config, model, tmp_path):
    call = '<tool_call>{"name":"look"}</tool_call>'
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"][call] = tokenizer["model"]["vocab"].pop("w3")
    (own := tmp_path / "model").mkdir()
    for path in model.iterdir():
        (own / path.name).write_bytes(path.read_bytes())
    (own / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "tools.py").write_text("def look():\n    return 'w6'\n")
    with_data(config, 'tools = "tools.py"')

    def run(config):
        trained, update = [], rl_megatron.Trainer.update
        rl_megatron.Trainer.update = lambda self, batch: (
            trained.extend(batch) or update(self, batch)
        )
        [metrics] = rl_megatron.train(config, make_sampler=Caller)
        return metrics, [{k: plain(v) for k, v in vars(s).items()} for s in trained]

    [(metrics, samples)] = on_ranks(run, load_config(config, {"steps": 1, "model": str(own)}))
    assert (metrics["tool_calls"], metrics["turns"], metrics["ended/done"]) == (1, 2, 1)
    assert metrics["reward"] == pytest.approx(1 / 3)
    assert samples[0]["tokens"][-6:] == [3, 2, 6, 2, 1, 6]
    assert samples[0]["loss_mask"] == [1, 1, 0, 0, 0, 1]
    # The second prompt's template rewrites history.
    assert [sample["rollout_id"] for sample in samples[4:8]] == [4, 4, 5, 5]


def test_a_reward_that_hangs_on_the_second_rank_names_its_prompt(config):
    with_data(config, 'reward = "task.py:hangs"', "reward_timeout = 0.5")
    status, _, error = command("train", config, "--dp", 2, ranks=2)
    assert status == 2
    assert "prompts.jsonl:2: the reward 'hangs' did not return within 0.5 s" in error


@pytest.mark.parametrize(
    ("crash", "told"),
    [("os._exit(0)", "ended the run with os._exit(0)"), ("ctypes.string_at(0)", "Segmentation")],
)
def test_code_that_ends_the_process_is_named(config, tmp_path, crash, told):
    (tmp_path / "crash.py").write_text(f"import ctypes, os\n{crash}\n")
    with_data(config, 'reward = "crash.py:score"')
    ended = subprocess.run(
        [sys.executable, "-m", "rl_megatron", "train", config], capture_output=True, text=True
    )
    assert ended.returncode != 0
    assert told in ended.stderr
    assert "crash.py" in ended.stderr


def test_beside_an_environment_a_reward_counts_only_if_it_was_written(config, tmp_path):
    def stored(**overrides):
        return tomllib.loads(dump_config(load_config(config, overrides)))["data"]

    assert stored()["reward"] == "exact"
    with_data(config, 'env = "task.py:Echo"')
    assert ("reward" in stored(), stored()["env"]) == (False, f"{tmp_path}/task.py:Echo")
    assert stored(**{"data.reward": "exact"})["reward"] == "exact"


def test_a_value_nested_too_deeply_is_refused(config):
    with pytest.raises(InputError, match="nested too deeply"):
        load_config(with_data(config, "reward = " + "[" * 5000 + "]" * 5000))
