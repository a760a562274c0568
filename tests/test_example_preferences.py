"""The example from `sft` to GRPO, on the real model: each stage gains, and no cheap answer pays."""

import json
import re
import runpy
import shutil
import statistics
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from workspace import ROOT

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/preferences"


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    copy = shutil.copytree(EXAMPLE, clone / "examples/preferences")
    for stage in sorted(copy.glob("*.toml")):
        subprocess.run([sys.executable, "-m", "rl_megatron", "train", stage], cwd=clone, check=True)
    return clone / "runs/preferences"


@pytest.mark.parametrize(
    ("stage", "metric", "sign"),
    [
        ("sft", "eval_loss", -1),
        ("dpo", "eval_accuracy", 1),
        ("reward_model", "eval_accuracy", 1),
        ("grpo", "eval_reward", 1),
    ],
)
def test_each_stage_improves_its_held_out_figure(runs, stage, metric, sign):
    rows = read_rows(runs / stage / "metrics.jsonl")
    assert sign * (rows[-1][metric] - rows[0][f"{metric}_before"]) > 0.1


def test_no_cheap_policy_beats_a_guess_among_the_sentences_words(runs):
    model = AutoModelForSequenceClassification.from_pretrained(runs / "reward_model/hf")
    tokenizer = AutoTokenizer.from_pretrained(runs / "reward_model/hf")
    from_the_question = runpy.run_path(str(EXAMPLE / "rewards.py"))["from_the_question"]
    rows = read_rows(EXAMPLE / "held_out_prompts.jsonl")[:18]

    def options(question):
        return [word for word in re.findall(r"[A-Z]\w+", question) if word not in ("In", "Name")]

    def mean_reward(policy):
        answers = [policy(row["prompt"][-1]["content"]) for row in rows]
        chats = [
            [*row["prompt"], {"role": "assistant", "content": answer}]
            for row, answer in zip(rows, answers, strict=True)
        ]
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
        with torch.no_grad():
            scores = model(**batch).logits.mean().item()
        prompts = [row["prompt"] for row in rows]
        return scores + statistics.fmean(map(from_the_question, answers, prompts))

    chance = statistics.fmean(mean_reward(lambda q, at=at: options(q)[at]) for at in range(3))
    cheap = {
        "nothing": lambda question: "",
        "the question again": lambda question: question,
        "every option": lambda question: ", ".join(options(question)),
        **{word: lambda question, word=word: word for word in ("London", "Laura", "June", "Yes")},
    }
    rewards = {name: mean_reward(policy) for name, policy in cheap.items()}
    print(f"chance {chance:.2f}", {name: round(value, 2) for name, value in rewards.items()})
    assert {name: value for name, value in rewards.items() if value > chance} == {}
