"""`rl-megatron train` and its sampler, on a model with a dozen words."""

import asyncio
import collections
import json

import pytest
import torch
from megatron_fixtures import (
    add_tokenizer,
    command,
    make_model,
    model_bytes,
    on_ranks,
    read_metrics,
    train,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

import rl_megatron
from rl_megatron import Answer

WORDS = 12
CONFIG = """
model = "{model}"
out = "{out}"
steps = 4
eval_every = 2
exact_chunk = 2

[optimizer]
lr = 3e-3

[data]
prompts = "prompts.jsonl"
eval_prompts = "prompts.jsonl"
reward = "rewards.py:echoes"

[sampling]
prompts_per_step = 3
group_size = 4
max_new_tokens = 5
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # Untied, since a tied model starts out repeating its last token, which is the task.
    shape = {"vocab_size": WORDS, "num_hidden_layers": 2, "tie_word_embeddings": False}
    folder = make_model(tmp_path_factory.mktemp("words"), "llama", **shape)
    add_tokenizer(folder, WORDS)
    return folder


@pytest.fixture
def config(model, tmp_path):
    rows = [
        {"prompt": "w3 " * (word % 3) + f"w{word}", "label": f"w{word}"} for word in range(6, 12)
    ]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "rewards.py").write_text(
        "def echoes(response, label):\n    return float(label in response.split())\n"
    )
    path = tmp_path / "run.toml"
    path.write_text(CONFIG.format(model=model, out=tmp_path / "out"))
    return path


def read_samples(out):
    return [json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_it_learns_and_leaves_its_records(config, tmp_path, algorithm):
    out = tmp_path / "out"
    sizes = ["--set", "sampling.group_size=16", "--set", "sampling.prompts_per_step=6"]
    sizes += ["--set", "sampling.max_new_tokens=1", "--set", "eval_every=10"]
    printed = train(config, out, "--algorithm", algorithm, "--steps", 20, *sizes)
    metrics = read_metrics(out)
    assert metrics[0]["eval_reward_before"] < 0.4 < 0.8 < metrics[-1]["eval_reward"]
    assert [row["step"] for row in metrics if "eval_reward" in row] == [10, 20]
    assert " -> " in printed
    samples = read_samples(out)
    assert len(samples) == 20 * 96
    assert sum(row["reward"] for row in samples[-96:]) / 96 == metrics[-1]["reward"]
    board = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("reward")
    assert [event.value for event in board] == pytest.approx([row["reward"] for row in metrics])
    assert AutoTokenizer.from_pretrained(out / "hf").encode("w7") == [7]
    assert AutoModelForCausalLM.from_pretrained(out / "hf").config.vocab_size == WORDS
    assert command("plot", out, "--out", tmp_path / "curves.png")[0] == 0
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_resuming_at_the_end_of_an_epoch_equals_an_unbroken_run(config, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    exact = ["--exact"] * torch.cuda.is_available()  # a CPU repeats its bits without
    train(config, whole, *exact)
    train(config, broken, *exact, "--steps", 2)  # six prompts, three a step
    train(broken / "resolved.toml", broken, "--steps", 4, "--resume")
    assert read_samples(broken) == read_samples(whole)
    assert read_metrics(broken) == read_metrics(whole)
    assert model_bytes(broken) == model_bytes(whole)
    second_epoch = collections.Counter(row["label"] for row in read_samples(broken)[24:])
    assert list(second_epoch.values()) == [4] * 6


def test_another_number_of_prompts_a_step_goes_on_from_the_same_prompt(config, tmp_path):
    out = tmp_path / "out"
    train(config, out, "--steps", 1)
    train(config, out, "--steps", 4, "--resume", "--set", "sampling.prompts_per_step=1")
    assert list(collections.Counter(row["label"] for row in read_samples(out)).values()) == [4] * 6


def test_held_out_prompts_without_labels_do_not_score_on_any_match(config, tmp_path):
    (tmp_path / "held.csv").write_text("prompt,gold\nw6,w6\n")
    regex = ["--set", "data.reward=regex", "--set", "data.pattern=w."]
    held_out = ["--set", f"data.eval_prompts={tmp_path / 'held.csv'}"]
    status, _, error = command("train", config, *regex, *held_out)
    assert status == 2
    assert "held.csv:2: this prompt has no label but others do" in error


def test_an_exact_run_may_change_layout_halfway(config, tmp_path):
    flags = ["--exact", "--algorithm", "ppo", "--dtype", "bfloat16", "--set", "sampling.top_p=0.9"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(config, whole, *flags, before=lambda: torch.set_num_threads(2))
    train(config, broken, *flags, "--steps", 2, "--tp", 2, "--cp", 2, ranks=4)
    train(config, broken, *flags, "--resume", "--pp", 2, ranks=2)
    assert read_samples(broken) == read_samples(whole)
    assert read_metrics(broken) == read_metrics(whole)
    assert model_bytes(broken) == model_bytes(whole)


class Parrot:
    """Stands where a server's client would. It has an event loop of its own, as those often do."""

    calls = None

    def __init__(self):
        Parrot.calls = []

    def load_weights(self, weights):
        self.calls.append(next(iter(weights))[0])

    def sample(self, requests):
        async def answer():
            return [[Answer(request.prompt[-1:]) for _ in request.seeds] for request in requests]

        self.calls.append([(request.prompt[-1], len(request.seeds)) for request in requests])
        return asyncio.run(answer())


def test_the_api_takes_another_sampler_and_reward_also_in_a_notebook(config):
    def run(config):
        def reward(response, label):
            return 0.25 * (response == label)

        async def cell():
            return rl_megatron.train(config, make_sampler=Parrot, reward=reward)

        return asyncio.run(cell()), Parrot.calls

    config.write_text(config.read_text().replace('eval_prompts = "prompts.jsonl"', ""))
    changes = {"layout.tp": 2, "steps": 2, "data.shuffle": False}
    (history, first), (_, second) = on_ranks(run, rl_megatron.load_config(config, changes))
    assert [metrics["reward"] for metrics in history] == [0.25, 0.25]
    # New weights, then one call a step: a request for each prompt, with all its seeds, in order.
    assert first == ["lm_head.weight", [(6, 4), (8, 4)], "lm_head.weight", [(9, 4), (11, 4)]]
    assert second == ["lm_head.weight", [(7, 4)], "lm_head.weight", [(10, 4)]]


def test_a_reward_that_fails_on_one_rank_names_the_prompt(config, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def echoes(response, label):\n    return 1 / (label != 'w7')\n"
    )
    status, _, error = command("train", config, "--dp", 2, ranks=2)
    assert status == 2
    assert "prompts.jsonl:2" in error
    assert "ZeroDivisionError" in error


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ('{"prompt": "w3"', [], "prompts.jsonl:7"),
        (
            json.dumps({"prompt": "w3 " * 300, "label": "w3"}),
            [],
            "prompts.jsonl:7: the prompt has 300",
        ),
        ("", ["--tp", "3"], "These work: --tp 1, --tp 2, --tp 4"),
        ("", ["--model", "./absent"], "--model ./absent: there is no such folder"),
        ("", ["--set", "sampling.group_size=1"], "every advantage would be 0"),
    ],
    ids=["bad row", "long prompt", "layout", "model", "group"],
)
def test_mistakes_get_one_line_before_any_training(config, tmp_path, row, flags, message):
    with (tmp_path / "prompts.jsonl").open("a") as file:
        file.write(row)
    status, printed, error = command("train", config, *flags)
    assert (status, printed, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not (tmp_path / "out").exists()


def test_saved_rollouts_repeat_the_update_and_the_sampler_agrees_with_it(config, tmp_path):
    out, again = tmp_path / "out", tmp_path / "again"
    flags = ["--exact", "--set", "sampling.top_k=5", "--set", "algorithm.mini_batches=2"]
    train(config, out, *flags, "--steps", 2, "--set", "save_rollouts=true")
    assert [row["sampler_gap"] for row in read_metrics(out)] == [0, 0]
    for path in sorted((out / "rollouts").iterdir()):
        inputs = ("--config", out / "resolved.toml", "--rollouts", path)
        assert command("step", *inputs, "--out", again, "--resume")[0] == 0
    assert model_bytes(again) == model_bytes(out)


LOGGER = """
class Flaky:
    def __init__(self, config):
        self.file = open(config.out / "mine.txt", "w")

    def log(self, metrics, episodes):
        print(metrics["step"], metrics["reward"], len(episodes), file=self.file)
        raise ConnectionError("the dashboard is down")

    def close(self):
        print("closed", file=self.file, flush=True)
"""


def test_a_logger_gets_each_step_and_cannot_end_the_run(config, tmp_path):
    (tmp_path / "mine.py").write_text(LOGGER)
    config.write_text('loggers = ["mine.py:Flaky"]\n' + config.read_text())
    printed = train(config, out := tmp_path / "out", "--steps", 2)
    assert "ConnectionError: the dashboard is down (mine.py:8); the run goes on" in printed
    lines = [f"{row['step']} {row['reward']} 12" for row in read_metrics(out)]
    assert (out / "mine.txt").read_text().splitlines() == [*lines, "closed"]
