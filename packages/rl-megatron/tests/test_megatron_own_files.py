"""A run, a save and an evaluation delete or replace only the files that they wrote."""

import json
import os
import pathlib
import shutil

import pytest
from megatron_fixtures import command, make_config, make_samples, on_ranks, read_metrics
from safetensors.torch import load_file

import rl_megatron
from rl_megatron import InputError
from rl_megatron._files import ledger
from rl_megatron._store.log_files import cut_after

STORED = pathlib.Path(__file__).with_name("stored_run_v3")


@pytest.fixture
def task(tmp_path):
    """A tiny task with the run `out` that format 3 stored after two of its three steps."""
    folder = shutil.copytree(STORED, tmp_path / "task")
    os.utime(folder / "out/checkpoints/step-000002/manifest.json")  # git keeps no times
    return folder


def train(task, *flags, out="out", status=0):
    found, printed, error = command("train", task / "run.toml", "--out", task / out, *flags)
    assert found == status, error
    return printed + error


def put(folder, *names):
    """Files of the user's. The result checks that they are still as they were."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")

    def check():
        assert [(folder / name).read_text() for name in names] == [f"my {x}" for x in names]

    return check


def names(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def test_a_run_stored_in_format_3_goes_on_and_its_checkpoint_is_kept(task):
    # `next_step.json` has what the release that stored it logged for the third step.
    text = (task / "run.toml").read_text()
    (task / "run.toml").write_text(text.replace("keep_every = 2\n", ""))
    check = put(task / "out", "hf/README.md", "hf/model_best.safetensors")
    assert "keep_every was 2 and is unset" in train(task, "--resume")
    expected = json.loads((task / "next_step.json").read_text())
    logged = read_metrics(task / "out")[-1]
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    train(task, "--resume", "--steps", 4)  # this one no longer knows of keep_every
    assert names(task / "out/checkpoints") == ["step-000002", "step-000004"]
    assert not list(task.rglob("*.kept"))
    check()


def test_overwrite_takes_an_earlier_release_s_run_and_its_rollouts_and_nothing_else(task):
    out = task / "out"
    (old_events,) = (out / "tensorboard").iterdir()
    check = put(out, "hf/notes.md", "rollouts/mine.jsonl", "checkpoints/step-000002/why.txt")
    flags = ("--overwrite", "--steps", 1, "--set", "save_rollouts=false")
    train(task, *flags)
    check()
    assert not old_events.exists()
    assert names(out / "rollouts") == ["mine.jsonl"]
    assert names(out / "checkpoints/step-000002") == ["why.txt"]
    assert [row["step"] for row in read_metrics(out)] == [1]


def test_overwrite_leaves_a_folder_that_holds_no_run_as_it_is(task):
    out = task / "theirs"
    check = put(
        out,
        *("hf/hub/blob", "tensorboard/other", "tensorboard/events.out.tfevents.1.host.2.0"),
        *("checkpoints/step-100/weights", "checkpoints/step-000100/manifest.json"),
    )
    train(task, "--overwrite", "--steps", 2, out="theirs")
    saved = out / "rollouts/step-000002.jsonl"
    inputs = ("--config", task / "run.toml", "--rollouts", saved)
    assert "its own input" in command("step", *inputs, "--out", out, "--overwrite")[2]
    train(task, "--overwrite", "--steps", 1, "--set", "save_rollouts=false", out="theirs")
    check()
    assert not (out / "rollouts").exists()
    assert len(names(out / "tensorboard")) == 3
    assert names(out / "checkpoints") == ["step-000001", "step-000100", "step-100"]


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "resolved.toml", "hf/model.safetensors", "rollouts/step-000001.jsonl"]
)
def test_a_new_run_that_needs_the_name_of_a_user_s_file_is_refused(task, name):
    check = put(task / "new", name)
    assert f"{name} is in the way" in train(task, "--overwrite", out="new", status=2)
    check()


def test_the_user_s_additions_and_edits_outlive_another_save(task):
    (task / "model/README.md").write_text("the base model's card")
    train(task, "--steps", 1, out="new")
    hf = task / "new/hf"
    check = put(hf, "README.md", "generation_config.json", "model_best.safetensors")
    put(hf, "model.safetensors")
    train(task, "--resume", out="new")
    check()
    assert (hf / "model.safetensors.kept").read_text() == "my model.safetensors"
    assert "model.norm.weight" in load_file(hf / "model.safetensors")


def test_overwrite_is_refused_if_it_would_take_the_adapter_to_start_from(task):
    train(task, "--steps", 1, "--set", "lora.rank=2", out="new")
    adapter = task / "new/adapter"
    flags = ("--overwrite", "--set", f"lora.adapter={adapter}")
    assert f"its own input, {adapter}" in train(task, *flags, out="new", status=2)
    assert (adapter / "adapter_model.safetensors").exists()


def test_a_save_from_python_keeps_the_weights_that_are_there(tiny, tmp_path):
    def save(config):
        trainer = rl_megatron.Trainer(config)
        trainer.update(make_samples()[:3])
        with pytest.raises(InputError, match=r"model\.safetensors is in the way"):
            trainer.save_model(base)
        trainer.save_adapter(base)
        for _ in range(2):
            trainer.save_model(tmp_path / "both")
            trainer.save_adapter(tmp_path / "both")
        shutil.move(base, tmp_path / "moved")
        trainer.save_checkpoint(tmp_path / "checkpoint")

    base = shutil.copytree(tiny("llama", num_hidden_layers=1), tmp_path / "base")
    weights = (base / "model.safetensors").read_bytes()
    on_ranks(save, make_config(base, lora={"rank": 2}))
    assert (tmp_path / "moved/model.safetensors").read_bytes() == weights
    for folder in ("moved", "both"):
        found = sorted(path.name for path in (tmp_path / folder).glob("*.safetensors*"))
        assert found == ["adapter_model.safetensors", "model.safetensors"]


def test_eval_replaces_its_own_results_and_no_others(task):
    def evaluate(out):
        return command("eval", task / "run.toml", "--prompts", task / "prompts.jsonl", "--out", out)

    assert [evaluate(task / "results")[0] for _ in range(2)] == [0, 0]
    assert names(task / "results") == ["eval.json", "eval_samples.jsonl"]
    check = put(task / "results", "eval.json")
    status, _, error = evaluate(task / "results")
    assert (status, "eval.json is in the way" in error) == (2, True)
    check()


def test_a_run_that_was_copied_without_its_hidden_files_keeps_its_logs(task):
    held_out = task / "held_out.jsonl"
    held_out.write_text(json.dumps({"prompt": "w4 w4 w4", "label": "w4"}) + "\n")
    flags = ("--exact", "--resume", "--set", f"data.eval_prompts={held_out}")
    train(task, *flags, "--steps", 1, out="new")
    (task / "new" / ledger.LEDGER).unlink()
    train(task, *flags, "--steps", 2, out="new")
    assert not list(task.rglob("*.kept"))
    assert len(json.loads((task / "new/starts.json").read_text())) == 2


def test_a_resume_that_could_not_save_is_refused_before_it_trains(task):
    shutil.rmtree(task / "out/hf")
    check = put(task / "out", "hf")
    assert "hf: the run saves there, and this is not a folder" in train(task, "--resume", status=2)
    check()


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('{"step": 1, "a": 0}\n{"step": 2, "a": 0}', '{"step": 1, "a": 0}\n{"step": 2, "a": 0}\n'),
        ('{"step": 2, "a": 0}\n{"step": 3, "a', '{"step": 2, "a": 0}\n'),
        ('{"a":0,"step":2}\r\n{"a":0,"step":3}\r\n', '{"a":0,"step":2}\r\n'),
        ('{"step": 3, "a": 0}\n{"note": 1}\n{"step": 4, "a": 0}\n', '{"note": 1}\n'),
    ],
    ids=["no last line end", "half a row", "through jq", "a note"],
)
def test_a_resume_cuts_only_the_rows_of_later_steps(tmp_path, text, kept):
    (log := tmp_path / "metrics.jsonl").write_bytes(text.encode())
    cut_after(log, 2)
    assert log.read_bytes() == kept.encode()


def test_a_ledger_reaches_nothing_outside_its_folder(tmp_path):
    check = put(tmp_path, "outside", "model/inside")
    names = ("../outside", f"{tmp_path}/outside", "*")
    ledger.claim(tmp_path / "model", "model", dict.fromkeys(names))
    ledger.remove_written(tmp_path / "model", "model")
    check()


def test_a_resume_names_a_changed_seed_from_a_copy_and_after_a_failed_try(task):
    (task / "broken.py").write_text("def reward(response):\n    raise KeyError\n")
    told = "seed was 0 and is 5"
    failing = ("--seed", 5, "--set", f"data.reward={task}/broken.py:reward")
    assert told in train(task, "--resume", *failing, status=2)
    assert told in train(task, "--resume", "--seed", 5)
    copy = shutil.copytree(task / "out/checkpoints/step-000003", task / "elsewhere/a/b")
    assert "seed was 5 and is 0" in train(task, "--resume", copy, "--steps", 4, out="new")


def length(response):
    return float(len(response))


def test_a_reward_from_python_is_recorded_and_nothing_stands_in_for_it(task):
    config = rl_megatron.load_config(task / "run.toml", {"out": task / "new", "steps": 1})
    on_ranks(lambda config: rl_megatron.train(config, reward=length)[0]["step"], config)
    held_out = ("--prompts", task / "prompts.jsonl")
    status, _, error = command("eval", task / "new", *held_out)
    assert (status, "the run's reward was <the Python function length>" in error) == (2, True)
    reward = f"data.reward={task}/reward.py:brevity"
    assert command("eval", task / "new", *held_out, "--set", reward)[0] == 0
    assert "the argument reward was length (source" in train(task, "--resume", out="new")


def test_a_resume_names_a_changed_module_that_the_reward_imports(task):
    (task / "reward.py").write_text("from scale_of_it import X\nbrevity = lambda response: X\n")
    for scale, steps in ((1, 1), (20, 2)):
        (task / "scale_of_it.py").write_text(f"X = {scale}\n")
        printed = train(task, "--resume", "--steps", steps, out="new")
    assert "the content of the module scale_of_it.py" in printed
