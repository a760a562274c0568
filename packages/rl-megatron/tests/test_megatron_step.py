"""`rl-megatron step`, as a user runs it."""

import dataclasses
import json
import os
import pathlib
import shutil
import tomllib

import pytest
import torch
from megatron_fixtures import (
    command,
    make_config,
    make_samples,
    model_bytes,
    on_ranks,
    read_metrics,
    write_rollouts,
)
from megatron_reference import Reference
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import rl_megatron

PPO = ("--algorithm", "ppo", "--lr", "2e-3", "--set", "optimizer.eps=1e-3")
EXACT = ("--exact", "--set", "exact_chunk=32")


@pytest.mark.parametrize(("model", "ranks"), [("llama", None), ("qwen2", 4)])
def test_it_writes_a_model_that_transformers_loads(step, tiny, tmp_path, model, ranks):
    layout = ("--tp", 2, "--pp", 2) if ranks else ()
    printed = step(
        "out", "--lr", "2e-3", "--set", "optimizer.eps=1e-3", *layout, model=model, ranks=ranks
    )
    assert f"kernel: {'triton' if torch.cuda.is_available() else 'numba'}" in printed

    reference = Reference(make_config(tiny(model)))
    expected = reference.update(make_samples())
    (logged,) = map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines())
    assert logged["step"] == 1
    assert logged["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)
    assert logged.keys() >= {
        "loss",
        "reward",
        "entropy",
        "kl",
        "clip_fraction",
        "tokens_per_second",
        "balance",
        "tokens_saved",
    }
    trained, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out/hf", output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(
        trained.state_dict(), reference.policy.state_dict(), atol=2e-6, rtol=0
    )
    assert tomllib.loads((tmp_path / "out/resolved.toml").read_text())["optimizer"]["lr"] == 2e-3


def test_a_large_model_is_written_in_several_files(step, tmp_path):
    def shrink_files():
        from rl_megatron._model import export

        export.SHARD_BYTES = 100_000

    step("one", "--dtype", "bfloat16")
    step("many", "--dtype", "bfloat16", before=shrink_files)
    assert len(list((tmp_path / "many/hf").glob("*.safetensors"))) > 2
    one, many = (AutoModelForCausalLM.from_pretrained(tmp_path / x / "hf") for x in ("one", "many"))
    assert many.dtype == torch.bfloat16
    torch.testing.assert_close(many.state_dict(), one.state_dict(), atol=0, rtol=0)


def test_resumed_steps_are_one_run_even_across_layouts(step, tiny, tmp_path):
    flags = (*PPO, "--set", "optimizer.critic_lr=3e-3", "--resume")
    step("out", *flags, "--dp", 2, "--tp", 2, "--distributed-optimizer", ranks=4)
    step("out", *flags, "--pp", 2, "--model", tmp_path / "out/hf", ranks=2)
    step("out", *flags, "--cp", 3, "--distributed-optimizer", ranks=3)

    reference = Reference(make_config(tiny("llama"), algorithm={"name": "ppo"}))
    for number, logged in enumerate(read_metrics(tmp_path / "out"), 1):
        assert logged["step"] == number
        for key, value in reference.update(make_samples()).items():
            assert logged[key] == pytest.approx(value, rel=1e-4, abs=1e-6), (number, key)
    trained = load_file(tmp_path / "out/hf/model.safetensors")
    torch.testing.assert_close(trained, reference.weights("policy"), atol=5e-6, rtol=0)
    assert os.listdir(tmp_path / "out/checkpoints") == ["step-000003"]


def test_exact_bfloat16_resumes_with_its_master_weights(step, tiny, tmp_path):
    def unbroken(config):
        trainer = rl_megatron.Trainer(config)
        for _ in range(3):
            trainer.update(make_samples())
        trainer.save_model(tmp_path / "unbroken/hf")

    settings = {"dtype": "bfloat16", "exact": True, "exact_chunk": 32}
    on_ranks(
        unbroken, make_config(tiny("qwen3"), {}, {"name": "ppo"}, {"critic_lr": 1e-5}, **settings)
    )
    flags = (*PPO, *EXACT, "--dtype", "bfloat16", "--resume")
    step("out", *flags, "--tp", 2, model="qwen3", ranks=2)
    step("out", *flags, "--dp", 2, "--distributed-optimizer", model="qwen3", ranks=2)
    step("copy", *flags, tmp_path / "out", model="qwen3")
    assert model_bytes(tmp_path / "copy") == model_bytes(tmp_path / "unbroken")
    assert len(read_metrics(tmp_path / "out")) == 2


def test_a_run_stored_in_format_1_still_resumes(tmp_path):
    # Written after one PPO step at TP 2. `next_step.json` has what the second step then logged.
    stored = shutil.copytree(pathlib.Path(__file__).with_name("stored_run_v1"), tmp_path / "run")
    inputs = ("--config", stored / "resolved.toml", "--rollouts", stored / "rollouts.jsonl")
    status, printed, error = command("step", *inputs, "--out", stored, "--resume", "--tp", 1)
    assert status == 0, error
    assert "unset" not in printed  # keys that are new since then have not changed
    expected = json.loads((stored / "next_step.json").read_text())
    logged = {name: read_metrics(stored)[1][name] for name in expected["metrics"]}
    assert logged == pytest.approx(expected["metrics"], rel=1e-4, abs=1e-6)
    gains = load_file(stored / "hf/model.safetensors")["model.norm.weight"]
    assert gains.tolist() == pytest.approx(expected["model.norm.weight"], abs=1e-6)


def test_a_non_finite_gradient_is_announced_and_logged_as_null(step, tmp_path):
    printed = step("out", "--set", "algorithm.entropy_coef=1e300")
    assert "the gradient was not finite, so its update was skipped" in printed
    (logged,) = read_metrics(tmp_path / "out")
    assert (logged["grad_norm"], logged["skipped"]) == (None, 1)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"rollout_log_probs": None}, ["--set", "algorithm.correction=mask"], ":4: there are no"),
        ({"rollout_top_p_token_ids": [7], "rollout_top_p_token_offsets": [0, 1]}, [], ":4 has"),
    ],
    ids=["log-probabilities", "top-p"],
)
def test_a_row_unlike_the_others_is_named_by_its_line(step, tmp_path, changes, flags, message):
    samples = make_samples()
    samples[3] = dataclasses.replace(samples[3], **changes)
    write_rollouts(tmp_path / "rollouts.jsonl", samples)
    assert f"rollouts.jsonl{message}" in step("out", *flags, status=2)
