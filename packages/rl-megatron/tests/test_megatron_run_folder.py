"""A run's folder and its saves: nothing of the user's is lost, whatever goes wrong."""

import json
import os
import pathlib
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from megatron_fixtures import make_config, make_samples, model_bytes, on_ranks, read_metrics
from safetensors.torch import load_file

import rl_megatron
from rl_megatron import InputError
from rl_testing import RankError

PPO = ("--algorithm", "ppo", "--lr", "2e-3", "--set", "optimizer.eps=1e-3")
PPO += ("--exact",) * torch.cuda.is_available()  # a CPU repeats its bits without


@pytest.fixture
def tiny(tiny):
    """A save's time grows with the number of tensors, which is nothing that these tests check."""
    return lambda name: tiny(name, num_hidden_layers=1)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def logged_steps(out):
    return [row["step"] for row in read_metrics(out)]


def die_before_the_checkpoint():
    from rl_megatron._store import checkpoint

    checkpoint.prepare = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)


def test_resume_never_starts_afresh_over_results(step, tmp_path):
    foreign = tmp_path / "theirs/checkpoints/global_step_100"
    foreign.mkdir(parents=True)
    (foreign / "weights").write_text("theirs")
    step("ours")
    shutil.rmtree(tmp_path / "ours/checkpoints/step-000001")
    before = contents(tmp_path)
    for out in ("theirs", "ours"):
        assert "no checkpoint to go on from" in step(out, "--resume", status=2)
    assert contents(tmp_path) == before


def test_a_run_killed_before_its_first_save_starts_again_where_it_did(step, tmp_path):
    for out, origin, steps in (("first", (), [1]), ("second", (tmp_path / "first",), [2])):
        with pytest.raises(RankError, match="SIGKILL"):
            step(out, "--resume", *origin, before=die_before_the_checkpoint)
        step(out, "--resume")
        assert logged_steps(tmp_path / out) == steps


def test_a_named_checkpoint_is_the_one_that_is_loaded(step, tmp_path):
    step("out")
    best = tmp_path / "out/checkpoints/best"
    best.with_name("step-000001").rename(best)
    assert f"resumed from {best}" in step("out", "--resume", best)
    assert "give another --out" in step("out", "--resume", best, status=2)
    assert "no checkpoint there" in step("out", "--resume", best.with_name("step-9"), status=2)
    assert logged_steps(tmp_path / "out") == [1, 2]
    step("out", "--overwrite")
    assert sorted(os.listdir(best.parent)) == ["best", "step-000001"]


def test_folders_moved_to_another_disk_and_linked_stay_there(step, tmp_path):
    step("out")
    for name in ("checkpoints", "hf"):
        (tmp_path / "out" / name).rename(tmp_path / name)
        (tmp_path / "out" / name).symlink_to(tmp_path / name)
    first = model_bytes(tmp_path)
    step("out", "--resume")
    assert logged_steps(tmp_path / "out") == [1, 2]
    assert os.listdir(tmp_path / "checkpoints") == ["step-000002"]
    assert model_bytes(tmp_path) != first


def test_backups_and_additions_outlive_a_save(step, tmp_path):
    step("out")
    mine = [tmp_path / "out" / name for name in ("hf.old/a", "hf.partial/a", "hf/cards/README.md")]
    for path in mine:
        path.parent.mkdir()
        path.write_text("mine")
    step("out", "--resume")
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_save_replaces_only_an_earlier_one_of_its_kind(tiny, tmp_path):
    def save(config):
        trainer = rl_megatron.Trainer(config)
        trainer.save_checkpoint(tmp_path / "checkpoint")
        trainer.update(make_samples())
        trainer.save_checkpoint(tmp_path / "checkpoint")
        trainer.save_model(tmp_path)
        with pytest.raises(InputError, match="holds a checkpoint"):
            trainer.save_model(tmp_path / "checkpoint")
        with pytest.raises(InputError, match="holds a model"):
            trainer.save_checkpoint(tmp_path)
        os.chdir(tmp_path)
        with pytest.raises(InputError, match="name a folder inside it"):
            trainer.save_model(".")
        trainer.update(make_samples())
        trainer.load_checkpoint("checkpoint")
        assert (trainer.step, trainer.policy.steps) == (1, 1)
        restored = {name: tensor.cpu() for name, tensor in trainer.weights()}
        torch.testing.assert_close(restored, load_file("model.safetensors"), atol=0, rtol=0)

    on_ranks(save, make_config(tiny("qwen2")))


def test_a_folder_that_another_run_is_writing_is_refused_even_once_it_has_copied_it(step, tmp_path):
    (tmp_path / "out").mkdir()
    hold = (
        "import pathlib, sys; from rl_megatron._store.folder import RunFolder; "
        "(folder := RunFolder(pathlib.Path(sys.argv[1]))).lock(); "
        "import shutil; shutil.copytree(folder.path, folder.path.with_name('backup')); "
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / "out"], **pipes) as other:
        other.stdout.readline()
        assert "another run is writing there now" in step("out", "--overwrite", status=2)
        other.kill()
    assert "step 1:" in step("out")


def test_hosts_that_do_not_share_the_folder_are_refused_before_training(step, tmp_path):
    def own_disk():
        from rl_megatron._dist import shared_folder

        shared_folder._PATIENCE_SECONDS = 0.2
        (disk := tmp_path / f"host{torch.distributed.get_rank()}").mkdir()
        os.chdir(disk)

    error = step("unused", "--out", "out", "--dp", 2, ranks=2, before=own_disk, status=2)
    assert "a file system that all hosts share" in error
    assert os.listdir(tmp_path / "host0/out") == []


def test_a_checkpoint_without_one_rank_s_part_is_refused(step, tmp_path):
    step("out", "--tp", 2, ranks=2)
    path = tmp_path / "out/checkpoints/step-000001/manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["files"][name := max(manifest["files"])]
    path.with_name(name).unlink()
    path.write_text(json.dumps(manifest))
    assert "is missing" in step("out", "--resume", status=2)


def test_a_resumed_run_names_the_settings_that_changed(step):
    assert "differ" not in step("out", "--lr", "0.01")
    assert "before: optimizer.lr was 0.01 and is 1e-06\n" in step("out", "--resume")


def test_a_tilde_is_the_home_folder(step, tmp_path):
    def set_home():
        os.environ["HOME"] = str(tmp_path)
        os.chdir(tmp_path)

    step("unused", "--out=~/first", before=set_home)
    step("second", "--resume=~/first", before=set_home)
    assert (logged_steps(tmp_path / "first"), logged_steps(tmp_path / "second")) == ([1], [2])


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
    (checkpoint / "manifest.json").write_text('{"version": 99}')
    assert "checkpoint version 99" in step("out", "--resume", status=2)
    assert len(read_metrics(tmp_path / "out")) == 1


@pytest.mark.parametrize("doomed", ["hf", ".hf.*-partial", ".step-000002.*-partial", "step-000001"])
def test_kill_9_during_a_save_loses_at_most_that_step(step, tmp_path, doomed):
    def die_before_renaming():
        from rl_megatron import _files

        rename, _files._exchange = pathlib.Path.rename, lambda *_: False  # as on NFS

        def maybe_die(path, target):
            if path.match(doomed):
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
    mount = ["mount", "-t", "tmpfs", "-o", "size=1600k", "tmpfs", disk]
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
