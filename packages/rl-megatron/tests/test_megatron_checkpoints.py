"""What a checkpoint records, which ones stay, and numbers that must never reach one."""

import json
import os
import pathlib
import shutil
import threading

import pytest
import torch
from megatron_faults import STEPS, results, write_task
from megatron_fixtures import command, model_bytes, read_metrics
from megatron_published import make_published, save_tensors, stored_tensors
from safetensors.torch import load_file, save_file

from rl_megatron import _files
from rl_megatron._files import replace_text
from rl_megatron._store.folder import RunFolder
from rl_megatron._store.retention import Retention

KL = ("--set", "algorithm.kl_coef=0.1", "--lr", "0.01")


@pytest.fixture
def tiny(tiny):
    return lambda name: tiny(name, num_hidden_layers=2, hidden_size=16)


def train(config, *flags, status=0, **options):
    found, printed, error = command(
        "train", config, "--out", config.parent / "out", *flags, **options
    )
    assert found == status, error
    return printed + error


def saved(out):
    return sorted(int(name.removeprefix("step-")) for name in os.listdir(out / "checkpoints"))


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    config = write_task(tmp_path_factory.mktemp("kept"))
    settings = ["keep_last=1", "keep_every=3", "keep_best=1", "eval_every=1", "save_every=50"]
    train(config, *(word for setting in settings for word in ("--set", setting)))
    return config


@pytest.fixture
def config(kept, tmp_path):
    return shutil.copytree(kept.parent, tmp_path / "copy") / "run.toml"


def test_the_last_every_third_and_the_best_stay_also_after_a_step(config):
    out = config.parent / "out"
    rewards = [row["eval_reward"] for row in read_metrics(out)]
    best = 1 + rewards.index(max(rewards))
    assert saved(out) == sorted({best, 3, STEPS})
    inputs = ("--config", config, "--rollouts", out / "rollouts/step-000001.jsonl")
    assert command("step", *inputs, "--out", out, "--resume")[0] == 0
    assert saved(out) == sorted({best, 3, STEPS + 1})


def test_which_checkpoints_are_kept():
    retention, steps = Retention(last=2, every=4, best=2), []
    for step, reward in enumerate([0.1, 0.9, 0.5, 0.2, 0.5, float("nan"), 0.3, 0.0, 0.4, 0.1], 1):
        retention = retention.after(step, {"eval_reward": reward})
        steps = [one for one in [*steps, step] if one not in retention.dropped([*steps, step])]
    assert steps == [2, 3, 4, 8, 9, 10]


@pytest.mark.parametrize("name", ["manifest.json", "shard-*"])
def test_a_damaged_checkpoint_names_the_older_one_which_then_works(config, name):
    out = config.parent / "out"
    unbroken, (*_, older, newest) = results(out), sorted((out / "checkpoints").iterdir())
    (file,) = newest.glob(name)
    content = bytearray(file.read_bytes())
    content[content.index(b'"step": ') + 8 if name.endswith("json") else -9] ^= 1
    file.write_bytes(content)
    error = train(config, "--resume", status=2)
    assert f"{file}: the checkpoint is damaged" in error
    assert f"An older one is kept, {older}. To go on from it, move {newest.name} out" in error
    if name == "shard-*":
        newest.rename(config.parent / "damaged")
        train(config, "--resume", "--set", "eval_every=1")
        assert results(out) == unbroken


def test_a_resume_names_the_inputs_that_changed(config):
    assert "have changed" not in train(config, "--resume")  # they have only moved
    for name in ("prompts.jsonl", "task.py"):
        (config.parent / name).write_text((config.parent / name).read_text() + "\n")
    stored = json.loads((config.parent / "model/config.json").read_text())
    stored["rope_parameters"]["rope_theta"] = 7.0
    (config.parent / "model/config.json").write_text(json.dumps(stored))
    (line,) = (x for x in train(config, "--resume").splitlines() if "have changed" in x)
    for change in (
        "rope_theta was 500.0 and is 7.0",
        "data.prompts",
        "data.env",
        "task.py:brevity",
    ):
        assert change in line
    assert "eval_prompts" not in line


def test_the_reference_never_moves_unasked(step, tiny, tmp_path):
    step("out", *KL)
    moved = (*KL, "--resume", tmp_path / "out", "--model", tmp_path / "out/hf")
    assert "reference would move" in step("next", *moved, status=2)
    printed = step("next", *moved, "--set", f"reference_model={tiny('llama')}")
    assert "have changed" not in printed
    assert read_metrics(tmp_path / "next")[0]["reference_kl"] > 0
    printed = step("other", *moved, "--set", f"reference_model={tmp_path / 'out/hf'}")
    assert "the content of the reference" in printed

    path = tmp_path / "out/checkpoints/step-000001/manifest.json"
    manifest = json.loads(path.read_text())
    names = ("step", "optimizer_steps", "shapes", "files", "checksums")
    path.write_text(json.dumps({"version": 2} | {name: manifest[name] for name in names}))
    assert "reference would move" in step("old", *moved, status=2)


def test_training_goes_on_while_an_earlier_step_is_written(config):
    def write_only_after_the_next_step():
        from rl_megatron._logs import loggers
        from rl_megatron._store import folder

        logged, log = threading.Event(), loggers.JsonLines.log

        def wait_for_it(self):
            assert logged.wait(60)

        def log_and_tell(self, metrics, episodes):
            log(self, metrics, episodes)
            if metrics["step"] == 4:
                logged.set()

        loggers.JsonLines.log = log_and_tell
        folder.RunFolder.flush_logs = wait_for_it

    def third():
        (file,) = (config.parent / "out/checkpoints/step-000003").glob("shard-*")
        return load_file(file)

    expected = {name: tensor.clone() for name, tensor in third().items()}
    flags = ("--overwrite", "--set", "save_every=3", "--set", "keep_last=2")
    train(config, *flags, before=write_only_after_the_next_step)
    torch.testing.assert_close(third(), expected, atol=0, rtol=0)


def test_a_replaced_folder_is_never_missing(tmp_path, monkeypatch):
    def save(text):
        staging = _files.start_folder(tmp_path / "hf")
        (staging / "config.json").write_text(text)
        _files.replace_folder(staging, tmp_path / "hf", {pathlib.Path("config.json")})

    def rename_once(source, target):
        monkeypatch.setattr(os, "rename", lambda *_: 1 / 0)
        rename(source, target)

    rename = os.rename
    save("first")
    for name in "ab":
        (tmp_path / name).mkdir()
    monkeypatch.setattr(os, "rename", rename_once)
    if _files._exchange(tmp_path / "a", tmp_path / "b"):
        save("first")  # with no rename at all
    monkeypatch.setattr(_files, "_exchange", lambda *_: False)  # as on NFS
    with pytest.raises(ZeroDivisionError):
        save("second")
    monkeypatch.undo()
    _files.remove_scratch(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "hf"]
    assert (tmp_path / "hf/config.json").read_text() == "first"


def test_a_checkpoint_that_a_kill_left_set_aside_is_resumed(step, tmp_path):
    step("out")
    checkpoint = tmp_path / "out/checkpoints/step-000001"
    checkpoint.rename(_files.scratch(checkpoint, "replaced"))
    assert f"resumed from {checkpoint}" in step("out", "--resume")


def test_a_folder_that_cannot_be_used_is_refused_plainly(step, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for name in (tmp_path / "loop", tmp_path / ("x" * 300), "~no-such-user/out"):
        assert step("unused", f"--out={name}", status=2).startswith(f"rl-megatron: --out {name}: ")
    assert r"caf\udce9: the name is not UTF-8" in step(os.fsdecode(b"caf\xe9"), status=2)


def scaled(model, folder, name, factor):
    tensors = load_file(shutil.copytree(model, folder) / "model.safetensors")
    tensors[name] = tensors[name].sign() * factor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_reference_that_overflows_is_named(step, tiny, tmp_path):
    reference = scaled(tiny("llama"), tmp_path / "reference", "model.norm.weight", 3e38)
    error = step("out", *KL, "--set", f"reference_model={reference}", status=1)
    assert "samples[0]: the reference gives token 0 of the response the log-probability" in error


def test_weights_that_overflow_are_named_and_not_saved(step, tmp_path):
    step("out")
    before = model_bytes(tmp_path / "out")
    flags = ("--resume", "--lr", "1e30", "--set", "optimizer.weight_decay=1e30", "--tp", 2)
    error = step("out", *flags, ranks=2, status=1)
    assert "the policy's weights are not finite, first in model.embed_tokens.weight" in error
    assert (saved(tmp_path / "out"), model_bytes(tmp_path / "out")) == ([1], before)


def test_a_gradient_is_named_where_it_first_fails_and_skips_in_a_row_stop_the_run(step, tmp_path):
    (tmp_path / "loss.py").write_text("def loss(x):\n    return (0 * x.log_probs).sqrt()\n")
    bad = ("--resume", "--set", f"algorithm.loss={tmp_path}/loss.py:loss")
    bad += ("--set", "optimizer.max_skipped=2")
    told = "the policy's gradient is not finite, first in model.norm.weight"
    assert f"step 1: {told}" in step("out", *bad, "--pp", 2, ranks=2)
    step("out", "--resume")
    step("out", *bad)
    error = step("out", *bad, status=1)
    assert f"2 steps in a row were skipped (optimizer.max_skipped): {told}" in error
    assert [row["skipped"] for row in read_metrics(tmp_path / "out")] == [1, 0, 1, 1]


def test_an_adapter_resumes_only_on_the_weights_that_it_was_trained_on(step, tmp_path):
    lora = ("--set", "lora.rank=2", "--lr", "0.01", "--resume")
    step("out", *lora)
    assert (tmp_path / "out/adapter/adapter_model.safetensors").exists()
    merged = ("--model", tmp_path / "out/hf")
    assert "Resume with the run's first --model" in step("out", *lora, *merged, status=2)
    assert "step 2:" in step("out", *lora)


def test_a_resume_needs_the_routers_biases_that_the_run_began_with(tmp_path):
    model = make_published(tmp_path / "model", "glm4_moe")
    rows = [{"tokens": [3, 4, 5 + x], "response_length": 1, "reward": x} for x in (0, 1)]
    rollouts = tmp_path / "rollouts.jsonl"
    rollouts.write_text("".join(json.dumps(row | {"group_index": 0}) + "\n" for row in rows))
    step = ("step", "--rollouts", rollouts, "--out", tmp_path / "out", "--resume", "--model")
    assert command(*step, model)[0] == 0
    assert command(*step, tmp_path / "out/hf")[0] == 0
    tensors = stored_tensors(model)
    bias = next(name for name in tensors if "correction_bias" in name)
    save_tensors(model, tensors | {bias: tensors[bias] + 1})
    status, _, error = command(*step, model)
    assert status == 2
    assert "such as its routers' biases" in error


def test_a_sampler_that_overflows_is_named(config):
    model = scaled(config.parent / "model", config.parent / "large", "model.norm.weight", 3e38)
    error = train(config, "--overwrite", "--model", model, status=1)
    assert "the sampler's logits are not finite at position 2" in error


def test_a_checkpoint_stored_in_format_2_goes_on_with_its_episodes(config):
    # Written after two steps of this run. `next_step.json` has what the third then logged.
    stored = pathlib.Path(__file__).with_name("stored_checkpoint_v2")
    train(config, "--overwrite", "--resume", stored / "step-000002", "--steps", 3)
    expected = json.loads((stored / "next_step.json").read_text())
    (logged,) = read_metrics(config.parent / "out")
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_tidying_after_a_save_leaves_a_file_that_the_next_step_is_writing(tmp_path):
    def lines():
        yield "first\n"
        RunFolder(tmp_path).tidy(Retention())  # as the save's thread may, at any moment
        yield "second\n"

    replace_text(tmp_path / "file", lines())
    assert (tmp_path / "file").read_text() == "first\nsecond\n"
