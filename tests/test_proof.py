"""A run depends on its seed, data and settings, and on nothing else: with many features at once."""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import proof
import pytest
import torch
import torch.distributed as dist
from megatron_fixtures import command
from megatron_server import read_lines
from workspace import ROOT

from rl_megatron._commands.digests import digest_run
from rl_megatron.cli import main
from rl_testing import RankError


def check_runs(unbroken, broken):
    """They agree, and each feature was at work."""
    one, other = digest_run(unbroken), digest_run(broken)
    assert [key for key in one | other if one.get(key) != other.get(key)] == []

    steps = read_lines(unbroken / "metrics.jsonl")
    assert [row["lag"] for row in steps] == [0, 1, 1, 1, 1, 1]
    assert all(row["tokens_saved"] > 0 < row["grad_norm"] for row in steps)
    assert all(row["expert_load"] > 1 and row["reference_kl"] > 0 for row in steps[1:])
    assert any(row["drawn_prompts"] > 3 for row in steps)
    assert steps[0]["sampler_gap"] == 0 < steps[1]["sampler_gap"]
    for run in (unbroken, broken):
        kept = [row.get("drafts_kept") or 0 for row in read_lines(run / "metrics.jsonl")]
        assert any(0 < share < 1 for share in kept)

    episodes = read_lines(broken / "samples.jsonl")
    games = [row for row in episodes if row["source"] == "game"]
    agents = [row for row in episodes if row["source"] == "agent"]
    assert (len(games), len(agents)) == (6 * 2 * 4, 6 * 4)
    assert all(row["turns"] == 3 for row in agents)
    # The checkpoint of step 2 has the draw that version 1 made, so these went through the loss.
    assert any({1, 2} <= dict(row["versions"]).keys() and row["turns"] > 1 for row in games)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return proof.write_model(tmp_path_factory.mktemp("proof"))


def test_a_run_that_loses_a_rank_ends_with_the_bits_of_an_unbroken_one(model, tmp_path):
    """`make proof` on one instruction set, since a second would have to compile its kernels."""
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    train = ["train", proof.CONFIG, "--model", model, "--resume", "--out"]

    def lose_a_rank():
        def watch():
            while not proof.has_work_to_lose(broken):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

        if dist.get_rank() == 3:
            threading.Thread(target=watch, daemon=True).start()

    assert command(*train, unbroken)[0] == 0
    with pytest.raises(RankError, match="SIGKILL"):
        command(*train, broken, *proof.FIRST_LAYOUT, ranks=4, before=lose_a_rank)
    assert len(read_lines(broken / "metrics.jsonl")) < 6
    status, printed, _ = command(*train, broken, *proof.SECOND_LAYOUT, ranks=4)
    assert (status, "unfinished group(s), from their turns" in printed) == (0, True)
    check_runs(unbroken, broken)
    status, printed, _ = command("replay", broken, *proof.REPLAY)
    assert (status, "step 5 agrees with the log" in printed) == (0, True)


def test_the_agents_calls_overlap(model, tmp_path):
    flags = ["--model", model, "--out", tmp_path, "--set", "data.sequential_agent=true"]
    status, _, error = command("train", proof.CONFIG, *flags)
    assert (status, "while another of its calls was under way" in error) == (2, True)


@pytest.mark.parametrize(
    ("flag", "status", "verdict"),
    [
        ("--exact", 0, "every layout gave the same bits"),
        pytest.param("--no-exact", 1, "the layouts disagree", marks=pytest.mark.slow),
    ],
)
def test_verify_compares_whole_runs(model, capsys, flag, status, verdict):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs 2 GPUs, or none")
    flags = ["--model", str(model), "--steps", "2", "--layouts", "dp=1", "tp=2,ep=2", flag]
    flags += ["--set", "data.sources.agent.weight=0", "--set", "loggers=[]"]
    assert main(["verify", str(proof.CONFIG), *flags]) == status
    *runs, last = capsys.readouterr().out.splitlines()
    assert [line.split("  ")[0] for line in runs] == ["dp=1", "tp=2,ep=2", "tp=2,ep=2, then dp=1"]
    assert last == verdict
    assert ("(step 1)" in runs[1]) == bool(status)


@pytest.mark.slow
def test_make_proof_shows_it(tmp_path):
    arguments = [sys.executable, ROOT / "tools" / "proof.py", "--out", tmp_path]
    printed = subprocess.run(arguments, check=True, capture_output=True, text=True).stdout
    assert "rank 3 died of SIGKILL" in printed
    first, second, unbroken = re.findall(r"kernels for (\S+),", printed)
    assert first == proof.older_processor()["NUMBA_CPU_NAME"] != second == unbroken
    assert "every run gave the same bits\n" in printed
    assert printed.endswith("step 5 agrees with the log\n")
    check_runs(tmp_path / "unbroken", tmp_path / "broken")
