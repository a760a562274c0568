"""`rl-megatron train` and its sampler, on a model with a dozen words."""

import collections
import json
import shutil

import pytest
import torch
from megatron_fixtures import (
    add_tokenizer,
    command,
    make_model,
    model_bytes,
    on_ranks,
    read_metrics,
)
from rl_megatron._generate.transformers_sampler import TransformersSampler
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

import rl_megatron
from rl_megatron import Answer, Request
from rl_megatron._families.find import find_models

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


def train(config, out, *flags, **options):
    status, printed, error = command("train", config, "--out", out, *flags, **options)
    assert status == 0, error
    return printed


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
    train(config, whole)
    train(config, broken, "--steps", 2)  # six prompts, three a step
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
    """Stands where a server's client would, and reads no weights."""

    def load_weights(self, weights):
        pass

    def sample(self, requests):
        return [[Answer(request.prompt[-1:]) for _ in request.seeds] for request in requests]


def test_the_api_takes_another_sampler_and_reward(config):
    def run(config):
        def reward(response, label):
            return 0.25 * (response == label)

        return rl_megatron.train(config, make_sampler=Parrot, reward=reward)

    for history in on_ranks(run, rl_megatron.load_config(config, {"layout.tp": 2, "steps": 2})):
        assert [metrics["reward"] for metrics in history] == [0.25, 0.25]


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


def sampler_for(model, batch_size):
    spec, cpu = find_models(rl_megatron.TrainerConfig(model=str(model)))[0], torch.device("cpu")
    return TransformersSampler(spec, {2}, cpu, torch.float32, batch_size=batch_size, exact=False)


def test_sampled_log_probs_are_those_of_a_plain_forward_pass(model):
    prompts = [[5], [3, 4, 9, 2, 7], [8, 8]]
    requests = [
        Request(prompt, range(9 * at, 9 * at + 6), 8, 0.8, 0.9) for at, prompt in enumerate(prompts)
    ]
    groups, plain = (
        sampler_for(model, 64).sample(requests),
        AutoModelForCausalLM.from_pretrained(model),
    )
    assert len({len(answer.tokens) for group in groups for answer in group}) > 2
    for prompt, group in zip(prompts, groups, strict=True):
        for answer in group:
            assert 2 not in answer.tokens[:-1]
            assert answer.tokens[-1] == 2 or len(answer.tokens) == 8
            logits = plain(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1]
            for row, token, kept, found in zip(
                logits, answer.tokens, answer.kept_ids, answer.log_probs, strict=True
            ):
                chances = (row.detach() / 0.8).softmax(0)
                assert chances[kept[:-1]].sum() < 0.9 <= chances[kept].sum()
                assert found == pytest.approx(
                    (chances[token] / chances[kept].sum()).log().item(), abs=1e-5
                )
    alone = sampler_for(model, 1).sample(requests)
    assert [[a.tokens for a in group] for group in alone] == [[a.tokens for a in g] for g in groups]


def test_new_weights_reach_the_head_of_a_tied_model_that_stores_it_twice(tiny, tmp_path):
    path = shutil.copytree(tiny("qwen3"), tmp_path / "model") / "model.safetensors"
    tensors = load_file(tiny("qwen3") / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": table.clone()}, path, {"format": "pt"})
    samplers = [sampler_for(folder, 64) for folder in (path.parent, tiny("qwen3"))]
    for sampler in samplers:
        sampler.load_weights([("model.embed_tokens.weight", table.flip(0))])
    twice, once = (sampler.sample([Request([5, 6], [0], 4, 1.0, 1.0)]) for sampler in samplers)
    assert twice == once


def test_answers_follow_the_model_s_distribution(model):
    (answers,) = sampler_for(model, 64).sample([Request([5, 6], range(4000), 1, 1.0, 1.0)])
    counts = torch.bincount(torch.tensor([answer.tokens[0] for answer in answers]), minlength=WORDS)
    chances = (
        AutoModelForCausalLM.from_pretrained(model)(torch.tensor([[5, 6]])).logits[0, -1].softmax(0)
    )
    assert ((counts - 4000 * chances).abs() < 4 * (4000 * chances).sqrt()).all()
