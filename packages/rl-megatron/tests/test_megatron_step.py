"""`rl-megatron step`, as a user runs it."""

import json
import os
import pathlib
import resource
import shutil
import signal
import subprocess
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
from rl_testing import RankError

PPO = ("--algorithm", "ppo", "--lr", "2e-3", "--set", "optimizer.eps=1e-3")
EXACT = ("--exact", "--set", "exact_chunk=32")


@pytest.fixture
def step(tiny, tmp_path):
    rollouts = write_rollouts(tmp_path / "rollouts.jsonl", make_samples())

    def run(out, *flags, model="llama", status=0, **options):
        inputs = ("--model", tiny(model), "--rollouts", rollouts, "--out", tmp_path / out)
        found, printed, error = command("step", *inputs, *flags, **options)
        assert found == status, error
        return error if status else printed

    return run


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
        from rl_megatron._model import hf_files

        hf_files._SHARD_BYTES = 100_000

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
    status, _, error = command("step", *inputs, "--out", stored, "--resume", "--tp", 1)
    assert status == 0, error
    expected = json.loads((stored / "next_step.json").read_text())
    assert read_metrics(stored)[1] == pytest.approx(expected["metrics"], rel=1e-4, abs=1e-6)
    gains = load_file(stored / "hf/model.safetensors")["model.norm.weight"]
    assert gains.tolist() == pytest.approx(expected["model.norm.weight"], abs=1e-6)


def test_a_non_finite_gradient_is_announced_and_logged_as_null(step, tmp_path):
    printed = step("out", "--set", "algorithm.entropy_coef=1e300")
    assert "the gradient was not finite, so its update was skipped" in printed
    (logged,) = read_metrics(tmp_path / "out")
    assert (logged["grad_norm"], logged["skipped"]) == (None, 1)


def test_another_run_is_never_overwritten_unasked(step, tmp_path):
    step("out")
    (tmp_path / "out/notes.txt").write_text("mine")
    first = model_bytes(tmp_path / "out")
    assert "already holds a run" in step("out", "--lr", "0.1", status=2)
    assert "has no critic" in step("out", *PPO, "--resume", status=2)
    assert "another model" in step("out", "--resume", model="qwen3", status=2)
    assert "no checkpoint there" in step("new", "--resume", tmp_path / "nowhere", status=2)
    assert "its own input" in step("out", "--overwrite", "--model", tmp_path / "out/hf", status=2)
    assert model_bytes(tmp_path / "out") == first
    assert not (tmp_path / "new").exists()

    step("out", "--lr", "0.1", "--overwrite")
    assert model_bytes(tmp_path / "out") != first
    assert [row["step"] for row in read_metrics(tmp_path / "out")] == [1]
    assert (tmp_path / "out/notes.txt").read_text() == "mine"


def test_a_damaged_or_newer_checkpoint_is_refused(step, tmp_path):
    step("out")
    checkpoint = tmp_path / "out/checkpoints/step-000001"
    (tensors,) = checkpoint.glob("*.safetensors")
    tensors.write_bytes(b"\xff" * tensors.stat().st_size)
    assert "damaged" in step("out", "--resume", status=2)
    os.truncate(tensors, 100)
    assert "cut short" in step("out", "--resume", status=2)
    (checkpoint / "manifest.json").write_text('{"version": 2}')
    assert "checkpoint version 2" in step("out", "--resume", status=2)
    assert len(read_metrics(tmp_path / "out")) == 1


@pytest.mark.parametrize("doomed", ["hf", "hf.partial", "step-000002.partial", "step-000001"])
def test_kill_9_during_a_save_loses_at_most_that_step(step, tmp_path, doomed):
    def die_before_renaming():
        rename = pathlib.Path.rename

        def maybe_die(path, target):
            if path.name == doomed:
                os.kill(os.getpid(), signal.SIGKILL)
            return rename(path, target)

        pathlib.Path.rename = maybe_die

    step("out", *PPO)
    shutil.copytree(tmp_path / "out", tmp_path / "unbroken")
    with pytest.raises(RankError, match="SIGKILL"):
        step("out", *PPO, "--resume", before=die_before_renaming)
    survivor = 2 if doomed == "step-000001" else 1  # the old one goes only once the new is whole
    assert f"step-{survivor:06d}" in step("out", *PPO, "--resume")
    for _ in range(survivor):
        step("unbroken", *PPO, "--resume")
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "unbroken")
    assert read_metrics(tmp_path / "out") == read_metrics(tmp_path / "unbroken")
    assert len(os.listdir(tmp_path / "out/checkpoints")) == 1


def test_a_write_that_fails_on_one_rank_ends_all_with_the_cause(step, tmp_path):
    def limit_rank_one():
        if torch.distributed.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    step("out", "--dp", 2, ranks=2)
    error = step("out", "--resume", "--dp", 2, ranks=2, before=limit_rank_one, status=1)
    assert "File too large" in error
    assert os.listdir(tmp_path / "out/checkpoints") == ["step-000001"]
    assert "step 2:" in step("out", "--resume")


def test_a_full_disk_keeps_the_last_checkpoint(step, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system is not allowed here")
    try:
        step("disk/out")
        assert "No space left on device" in step("disk/out", "--resume", status=1)
        shutil.copytree(disk / "out", tmp_path / "moved")
    finally:
        subprocess.run(["umount", disk], check=True)
    assert "step 2:" in step("moved", "--resume")
    assert [row["step"] for row in read_metrics(tmp_path / "moved")] == [1, 2]
