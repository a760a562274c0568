"""`eval`, `diff`, and what a run logs and shows."""

import itertools
import json
import re
import shutil
import statistics
from dataclasses import replace

import pytest
import torch
from megatron_fixtures import (
    command,
    make_config,
    make_samples,
    on_ranks,
    read_metrics,
    write_rollouts,
)
from megatron_server import read_lines, settings, write_run
from safetensors.torch import load_file, save_file

import rl_megatron
from rl_megatron import RunError, Sample, load_config
from rl_megatron._episodes.evaluation import pass_at
from rl_megatron._logs.console import Console
from rl_megatron.cli import main

REWARD = "def echoes(response, label):\n    return float(label in response.split())\n"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = write_run(tmp_path_factory.mktemp("eval"))
    path.with_name("rewards.py").write_text(REWARD)
    rows = [f"w4 w{word},w{word},{'ab'[word % 2]}/set\n" for word in range(5, 12)]
    path.with_name("held.csv").write_text("prompt,label,data_source\n" + "".join(rows))
    text = path.read_text().replace("reward =", 'eval_prompts = "held.csv", reward =')
    path.write_text("exact = true\neval_answers = 6\n" + text)
    return path


def run_command(*arguments, **options):
    status, printed, error = command(*arguments, **options)
    assert status == 0, error
    return printed


@pytest.fixture(scope="module")
def trained(config):
    """A run's folder, and what it printed."""
    return config.parent / "run", run_command("train", config, "--out", config.parent / "run")


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for answers in range(1, 7):
        for passed, k in itertools.product(range(answers + 1), range(1, answers + 1)):
            subsets = [min(some) < passed for some in itertools.combinations(range(answers), k)]
            assert pass_at(k, answers, passed) == pytest.approx(statistics.mean(subsets))


def test_eval_of_a_checkpoint_gives_what_training_logged(trained, tmp_path):
    printed = run_command("eval", trained[0], "--out", tmp_path, "--dp", 2, ranks=2)
    summary, logged = json.loads((tmp_path / "eval.json").read_text()), read_metrics(trained[0])[-1]
    rows = read_lines(tmp_path / "eval_samples.jsonl")
    rewards = torch.tensor([row["reward"] for row in rows], dtype=torch.float64).view(7, 6)
    assert summary["step"] == 3
    for source, some in {"": rewards, "a/set": rewards[1::2], "b/set": rewards[::2]}.items():
        found = summary["data_sources"][source] if source else summary
        pairs = torch.stack([torch.combinations(row).amax(1).mean() for row in some])
        expected = {"reward": some.mean(1), "pass_at_2": pairs, "pass_at_6": some.amax(1)}
        for name, values in expected.items():
            mean, error = values.mean().item(), values.std().item() / len(some) ** 0.5
            assert (found[name], found[f"{name}_se"]) == pytest.approx((mean, error))
            assert logged[f"eval_{name}{source and '/'}{source}"] == found[name]
            line = rf"{source or r'.all.'} +{len(some)} .*{mean:.3f} \+- {error:.3f}"
            assert re.search(line, printed)
    assert 0 < summary["pass_at_1"] < summary["pass_at_4"]


def test_eval_of_a_model_needs_no_file_of_settings(config, trained, tmp_path):
    inputs = ["--model", config.parent / "model", "--prompts", config.with_name("held.csv")]
    flags = settings(data__reward=f"{config.parent}/rewards.py:echoes", eval_temperature=0.7)
    flags += [*settings(sampling__max_new_tokens=4), "--answers", 6, "--exact", "--out", tmp_path]
    run_command("eval", *inputs, *flags)
    summary, logged = json.loads((tmp_path / "eval.json").read_text()), read_metrics(trained[0])[0]
    assert summary["reward"] == logged["eval_reward_before"]
    assert summary["data_sources"]["a/set"]["pass_at_4"] == logged["eval_pass_at_4_before/a/set"]


def test_eval_says_whose_weights_it_takes_when_given_a_run_and_a_model(config, trained):
    model = ["--model", config.parent / "model"]
    logged = read_metrics(trained[0])
    of_run = run_command("eval", trained[0], *model)
    of_model = run_command("eval", trained[0] / "resolved.toml", *model)
    assert "the weights are the checkpoint's" in of_run
    assert re.search(rf".all. +7 +{logged[-1]['eval_reward']:.3f}", of_run)
    assert "checkpoint" not in of_model
    assert re.search(rf".all. +7 +{logged[0]['eval_reward_before']:.3f}", of_model)


def test_eval_names_what_it_lacks(config, tmp_path, capsys):
    assert main(["eval", "--model", "m"]) == 2
    assert "give --prompts" in capsys.readouterr().err
    assert main(["eval", str(config), "--checkpoint", str(tmp_path)]) == 2
    assert f"--checkpoint {tmp_path}: no checkpoint there" in capsys.readouterr().err
    assert main(["eval", str(config.parent / "model")]) == 2
    assert "it holds a model, which --model takes" in capsys.readouterr().err


def test_the_phases_fit_in_their_step_and_the_console_tells_of_health(trained):
    row = read_lines(trained[0] / "metrics.jsonl")[-1]
    passes = row["score_seconds"] + row["gradient_seconds"] + row["optimizer_seconds"]
    phases = [row[f"{name}_seconds"] for name in ("sample", "update", "eval")]
    assert 0 < min(phases) < sum(phases) < row["step_seconds"]
    assert 0 < passes < row["update_seconds"]
    assert (row["lr"], row["peak_memory_gib"] > 0) == (2e-3, True)
    line = r"step 2: reward \S+ equal groups \d+%, length \d, truncated \d+%, entropy .* s left\n"
    assert re.search(line, trained[1])
    assert "loss" not in trained[1]


def test_the_time_left_follows_the_recent_steps(config, capsys):
    console = Console(load_config(config, {"steps": 102}))
    for step, seconds in ((1, 30), (2, 60)):
        times = {"step_seconds": seconds, "update_seconds": 1}
        console.log({"step": step, "skipped": 0, "trained_tokens": step - 1} | times, [])
    assert capsys.readouterr().out.splitlines() == [
        "step 1: 30.0 s, 50 min left",
        "step 1: every token is masked, so nothing was trained",
        "step 2: 60.0 s, 1 h 15 min left",
    ]


def test_running_out_of_memory_names_the_settings_that_would_help(tiny):
    def run(config):
        trainer = rl_megatron.Trainer(config, loss=lambda _: torch.empty(1 << 58))
        with pytest.raises(RunError) as error:
            trainer.update(make_samples()[1:3])
        return str(error.value)

    (told,) = on_ranks(run, make_config(tiny("llama"), {"recompute": True}))
    assert re.search(r"ran out of memory.*--max-tokens below 128.*--tp.*estimate", told, re.S)
    assert "--recompute" not in told


def diff(capsys, *runs):
    status = main(["diff", *map(str, runs)])
    return status, "".join(capsys.readouterr())


LATE_REWARD = """
import itertools
calls = itertools.count()
def echoes(response, label, prompt):
    return float(label in response.split()) + (prompt.startswith("w3") and next(calls) == 11)
"""


@pytest.mark.parametrize(
    ("change", "parting"),
    [
        ({"data__shuffle": False}, "step 1, in the prompts"),
        ({"sampling__top_k": 2}, "step 1, in the answers"),
        ({"data__reward": "late.py:echoes"}, "step 2, in the rewards"),
        ({"optimizer__eps": 1.0001e-8}, "step 1, in the update: weights_digest"),
    ],
    ids=["prompts", "answers", "rewards", "update"],
)
def test_diff_names_the_setting_the_step_and_the_stage(
    config, trained, tmp_path, monkeypatch, capsys, change, parting
):
    (tmp_path / "late.py").write_text(LATE_REWARD)
    if "data__reward" in change:
        change = {"data__reward": str(tmp_path / change["data__reward"])}
    flags = [*settings(**change, eval_answers=1), "--steps", 2]
    run_command("train", config, "--out", tmp_path / "other", *flags)
    status, printed = diff(capsys, trained[0], tmp_path / "other")
    assert status == 1
    assert f"  {next(iter(change)).replace('__', '.')}: " in printed
    assert f"the runs part at {parting}" in printed
    assert "the evaluations differ at step 0" in printed


def test_diff_ignores_time_and_a_half_written_line_and_reads_older_settings(
    trained, tmp_path, capsys
):
    other = shutil.copytree(trained[0], tmp_path / "other")
    rows = read_lines(other / "metrics.jsonl")[:2]
    lines = [json.dumps(row | {"update_seconds": 9, "balance": 2}) + "\r\n" for row in rows]
    (other / "metrics.jsonl").write_text("".join(lines) + '{"step": 3, "lo', "utf-8-sig")
    (other / "samples.jsonl").write_bytes((other / "samples.jsonl").read_bytes()[:-9])
    text = (other / "resolved.toml").read_text()
    (other / "resolved.toml").write_text(text.replace("dynamic = false\n", ""))
    agreed = "the settings are the same\nthe runs agree in all the steps that both made, 1 to 2\n"
    assert diff(capsys, trained[0], other) == (0, agreed)
    (other / "resolved.toml").write_text(text.replace("exact = true", "exact = false"))
    assert "rounding alone may part them" in diff(capsys, trained[0], other)[1]
    (other / "samples.jsonl").write_text('{"step": "1"}\r')
    assert "samples.jsonl:1: step must be a number" in diff(capsys, trained[0], other)[1]
    (other / "samples.jsonl").unlink()
    assert "other logs no episodes of step 1" in diff(capsys, trained[0], other)[1]
    status, printed = diff(capsys, trained[0], tmp_path)
    assert (status, "not a run's folder" in printed) == (2, True)


def test_diff_shows_no_password_that_an_earlier_release_stored(trained, tmp_path, capsys):
    path = shutil.copytree(trained[0], tmp_path / "other") / "resolved.toml"
    path.write_text(path.read_text().replace("urls = []", 'urls = ["http://me:s3cret@host"]'))
    assert 'sampling.urls: [] | ["http://***@host"]' in diff(capsys, trained[0], path.parent)[1]


def test_diff_finds_swapped_rows_other_groups_and_other_log_probabilities(
    step, tiny, tmp_path, capsys
):
    samples = [
        Sample([5, 6, 7 + at], 1, float(at % 3), at // 2, rollout_log_probs=[-7.0])
        for at in range(4)
    ]
    model = tiny("qwen3", num_hidden_layers=1, tie_word_embeddings=False)
    path = shutil.copytree(model, tmp_path / "swapped") / "model.safetensors"
    tensors = load_file(path)
    table = tensors["model.embed_tokens.weight"]
    table[[100, 900]] = table[[900, 100]]  # of ids that no sample has
    save_file(tensors, path)

    def run(name, samples, *flags, model=model, **options):
        write_rollouts(tmp_path / "rollouts.jsonl", samples)
        step(name, "--exact", "--model", model, *flags, **options)
        return diff(capsys, tmp_path / "first", tmp_path / name)

    assert run("first", samples)[0] == 0
    layout = ("--tp", 2, "--dp", 2, "--distributed-optimizer")
    assert run("sharded", samples, *layout, ranks=4)[0] == 0
    regrouped = [replace(one, group_index=at % 2) for at, one in enumerate(samples)]
    resampled = [*samples[:3], replace(samples[3], rollout_log_probs=[-7.5])]
    for (status, printed), part in [
        (run("rows", samples, model=path.parent), "in the update: weights_order_digest"),
        (run("groups", regrouped), "in the groups"),
        (run("sampler", resampled), "in the sampler's log-probabilities"),
    ]:
        assert (status, part in printed) == (1, True), printed
