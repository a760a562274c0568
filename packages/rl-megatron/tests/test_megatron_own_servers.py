"""Servers that the run starts: a small stand-in, and with RL_CLIENTS_TEST_SERVE the real ones."""

import ast
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from megatron_fixtures import (
    add_tokenizer,
    command,
    make_config,
    make_model,
    on_ranks,
    read_metrics,
)
from megatron_server import WORDS, Server, read_lines, settings, write_run
from megatron_server_program import fake_server_python

import rl_megatron
from rl_megatron import InputError, load_config
from rl_megatron._dist.server_places import RankPlace, place
from rl_megatron._dist.server_plan import check_can_serve, servers_to_place
from rl_megatron._families.find import find_policy
from rl_testing import RankError

LAUNCHER = os.environ.get("RL_CLIENTS_TEST_SERVE")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    config = write_run(tmp_path_factory.mktemp("own-servers"))
    fake_server_python(config.parent)
    return config


def train(config, out, *flags, status=0, **options):
    own = {"engine": "vllm", "servers": 1, "server_python": str(config.parent / "python")}
    given = settings(**{f"sampling__{key}": value for key, value in own.items()})
    found, printed, error = command("train", config, "--out", out, *given, *flags, **options)
    assert found == status, error
    return printed + error


def log_of(out, number=1):
    return (out / f"server-logs/server-{number}.log").read_text()


def processes(out):
    logs = "".join(path.read_text() for path in out.glob("server-logs/*"))
    return [int(pid) for pair in re.findall(r"processes (\d+) (\d+)", logs) for pid in pair]


def agrees(out, steps=3, gap=1e-4):
    return [row["sampler_gap"] < gap < row["grad_norm"] for row in read_metrics(out)] == [
        True
    ] * steps


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"servers": 1}, "servers needs engine"),
        ({"engine": "vllm", "servers": 1, "urls": ["http://127.0.0.1:1"]}, "give one"),
        ({"engine": "vllm", "urls": ["http://127.0.0.1:1"], "server_tp": 2}, "servers is 0"),
        ({"engine": "vllm", "servers": 1, "server_args": ["--api-key=hunter2"]}, "a fresh key"),
        ({"engine": "vllm", "servers": 1, "share_devices": True, "stream_weights": True}, "NCCL"),
    ],
)
def test_settings_that_disagree_are_refused(config, changes, words):
    with pytest.raises(InputError, match=words) as refusal:
        load_config(config, {f"sampling.{key}": value for key, value in changes.items()})
    assert "hunter2" not in str(refusal.value)


def test_servers_take_the_free_gpus_or_the_ranks_own_and_stay_on_one_host():
    ranks = [RankPlace(host, device, list("45670")) for host in "ab" for device in "45"]
    assert place(ranks, 3, 1, shares=False) == [(0, ["6"]), (2, ["6"]), (0, ["7"])]
    assert place(ranks, 2, 2, shares=True) == [(0, ["4", "5"]), (2, ["4", "5"])]
    with pytest.raises(InputError, match=r"room for 2 such.*share_devices"):
        place(ranks, 3, 2, shares=False)
    on_cpus = [RankPlace(host, None, ()) for host in "aab"]
    assert place(on_cpus, 3, 2, shares=False) == [(0, []), (2, []), (0, [])]


def test_the_flags_follow_the_run_and_each_plan_has_a_fresh_key(config):
    own = {"sampling.engine": "vllm", "sampling.servers": 2, "dtype": "bfloat16"}
    more = {"sampling.server_tp": 2, "sampling.top_k": 5, "lora.rank": 3}
    plain, other = (servers_to_place(load_config(config, own | x)) for x in ({}, more))
    words = " ".join(other.command.arguments("127.0.0.1", 1))
    for flag in ("tensor-parallel-size 2", "return-sampling-mask", "max-lora-rank 8", "dtype bf"):
        assert f"--{flag}" in words
    assert (other.count, other.gpus, plain.command.adapter_rank) == (2, 2, None)
    assert plain.command.key != other.command.key
    assert other.command.key not in repr(other) + words
    assert servers_to_place(load_config(config, own | {"sampling.share_devices": True})) is None


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (settings(sampling__server_args=["--mistyped"]), 1, "server-1.log.*arguments: --mistyped"),
        (settings(sampling__server_python="/nowhere"), 2, "server_python: /nowhere is neither"),
    ],
)
def test_a_server_that_cannot_start_is_named_at_once(config, tmp_path, flags, status, words):
    assert re.search(words, train(config, tmp_path, *flags, status=status), re.DOTALL)


def test_a_rotary_factor_that_only_sglang_reads_is_refused_with_its_cure(config, tmp_path):
    """As in DeepSeek-R1-0528-Qwen3-8B, where it cancels YaRN's own factor."""
    path = shutil.copytree(config.parent / "model", tmp_path / "model") / "config.json"
    stored = json.loads(path.read_text())
    yarn = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782488562869419}
    stored["rope_parameters"] |= yarn | {"original_max_position_embeddings": 32}
    path.write_text(json.dumps(stored))

    def check(engine):
        given = {"model": str(path.parent), "sampling.engine": engine, "sampling.servers": 1}
        check_can_serve(own := load_config(config, given), find_policy(own))

    check("vllm")
    flags = ["--model", path.parent, *settings(sampling__engine="sglang")]
    assert '"attention_factor": 1.0 ' in train(config, tmp_path / "out", *flags, status=2)
    assert not (tmp_path / "out").exists()
    stored["rope_parameters"]["attention_factor"] = 1.0
    path.write_text(json.dumps(stored))
    check("sglang")


def test_the_only_server_dies_in_a_draw_which_is_made_again_from_the_same_weights(config, tmp_path):
    """With a lag and streamed weights, of which the trainer by then has only a later version."""
    lag = settings(sampling__lag=1, steps=4)
    dies = ["--dies-at", "1", "--marks", str(tmp_path / "died")]
    flags = settings(sampling__stream_weights=True, sampling__server_args=dies)
    train(config, out := tmp_path / "out", *lag, *flags, "--dp", 2, "--exact", ranks=2)
    with Server(config.parent / "model") as server:
        given = settings(sampling__engine="vllm", sampling__urls=[server.url])
        command("train", config, "--out", whole := tmp_path / "whole", *lag, *given, "--exact")
    assert read_lines(out / "samples.jsonl") == read_lines(whole / "samples.jsonl")
    assert read_metrics(out) == read_metrics(whole)
    _, after = log_of(out).split("the server ended with status 3")
    assert re.search("call draw at (.*)", after)[1] == "1"
    assert "reload_weights" not in log_of(out)
    assert [psutil.pid_exists(pid) for pid in processes(out)] == [False] * 4


def test_two_servers_take_turns_with_the_trainer_and_none_outlives_a_sigkill(config, tmp_path):
    def die_in_the_third_update():
        update = rl_megatron.Trainer.update

        def checked(self, samples):
            for number in (1, 2):
                assert (
                    re.findall("call (/sleep|/wake_up)", log_of(tmp_path, number))[-1] == "/sleep"
                )
            if self.step == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return update(self, samples)

        rl_megatron.Trainer.update = checked

    flags = settings(sampling__servers=2, sampling__share_devices=True, lora__rank=2)
    with pytest.raises(RankError, match="SIGKILL"):
        train(config, tmp_path, *flags, "--lr", 0.05, before=die_in_the_third_update)
    assert agrees(tmp_path, steps=2)
    for number in (1, 2):
        calls = re.findall("call (draw|/sleep|/wake_up|/v1/load|reload)", log_of(tmp_path, number))
        turn = ["/wake_up", "/v1/load", *["draw"] * 4, "/sleep"]
        assert calls == ["/sleep", *turn * 3]
    left = [psutil.Process(pid) for pid in processes(tmp_path) if psutil.pid_exists(pid)]
    assert (len(processes(tmp_path)), psutil.wait_procs(left, timeout=30)[1]) == (4, [])


def steps_around_an_offload(config):
    from megatron_simulated_cuda import simulated_cuda

    from rl_megatron._learner.learner import network_of
    from rl_megatron._learner.offload import networks_on_host

    samples = [rl_megatron.Sample([5, 6, 7, 8], 2, 0.0, 0)]
    found = []
    with simulated_cuda():
        for leaves in (False, True):
            learner, norms = rl_megatron.Learner(config), []
            network = network_of(learner)
            held = [x.param for x in network.weights] + [x.param.main_grad for x in network.weights]
            held += [x for shard in network.optimizer.shards for x in (shard.master, shard.exp_avg)]
            for _ in range(2):
                learner.forward_backward(samples, lambda tokens: -tokens.scores)
                for is_stepped in (False, True):  # with gradients to keep, and without
                    norms += [learner.optimizer_step()] if is_stepped else []
                    if leaves:
                        with networks_on_host():
                            assert {tensor.untyped_storage().nbytes() for tensor in held} == {0}
            found.append([*norms, *(x.master.cpu().tolist() for x in network.optimizer.shards)])
    return found


@pytest.mark.skipif(
    torch.cuda.is_available() or not importlib.util.find_spec("triton"),
    reason="needs Triton and no GPU",
)
def test_the_trainer_frees_a_simulated_gpu_and_goes_on_with_the_same_bits(tiny):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = make_config(tiny("qwen3", vocab_size=60, **shape))
    ((stayed, left),) = on_ranks(steps_around_an_offload, config)
    assert stayed == left
    assert stayed[0] != stayed[1]


KILLING_REWARD = """
import os, signal, urllib.error, urllib.request
from pathlib import Path

import psutil

calls = 0

def echoes(response, label):
    global calls
    if (calls := calls + 1) == 8:
        # The one server of this run: the child of the supervisor that this rank started.
        (supervisor,) = (x for x in psutil.Process().children() if "--port" in x.cmdline())
        (server,) = supervisor.children()
        words = server.cmdline()
        url = f"http://127.0.0.1:{words[words.index('--port') + 1]}/server_info"
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30)
        except urllib.error.HTTPError as error:
            keys = [v for k, v in server.environ().items() if k.endswith("API_KEY")]
            pids = [x.pid for x in (supervisor, *supervisor.children(recursive=True))]
            Path(__file__).with_name("seen").write_text(repr((error.code, keys, words, pids)))
        if os.environ.get("KILLS"):
            server.send_signal(signal.SIGKILL)
    return response.split().count(label) + len(response) / 100
"""


@pytest.mark.slow
@pytest.mark.skipif(not LAUNCHER, reason="RL_CLIENTS_TEST_SERVE names no launcher")
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("way", ["streamed and killed", "an adapter on shared devices"])
def test_a_real_server_that_the_run_starts(config, tmp_path, monkeypatch, engine, way):
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {LAUNCHER} {engine} python "$@"\n')
    python.chmod(0o755)
    (tmp_path / "kills.py").write_text(KILLING_REWARD)
    given = {"sampling__engine": engine, "sampling__server_python": str(python)}
    given["data__reward"] = f"{tmp_path}/kills.py:echoes"
    if is_killed := way == "streamed and killed":
        monkeypatch.setenv("KILLS", "1")
        given |= {"sampling__stream_weights": True}
    else:
        given |= {"sampling__share_devices": True, "lora__rank": 4, "optimizer__lr": 0.05}
    if engine == "sglang" and not is_killed:  # on a CPU it pads odd widths, but not an adapter's
        shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
        shape |= {"num_key_value_heads": 2, "num_hidden_layers": 2, "rope_parameters": None}
        shape |= {"tie_word_embeddings": False, "vocab_size": WORDS}
        add_tokenizer(model := make_model(tmp_path / "model", "llama", **shape), WORDS)
        given["model"] = str(model)
    # A command of its own, as the launcher may have to install the server, and it starts twice.
    flags = ["--out", out := tmp_path / "out", *settings(**given, sampling__servers=1)]
    subprocess.run([sys.executable, "-m", "rl_megatron", "train", config, *flags], check=True)
    assert agrees(out, gap=1e-3)
    assert log_of(out).count("] starting ") == 1 + is_killed
    assert ("load_lora_adapter" in log_of(out)) != is_killed
    status, keys, words, pids = ast.literal_eval((tmp_path / "seen").read_text())
    assert (status, len(keys)) == (401, 1)
    written = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert keys[0].encode() not in written + repr(words).encode()
    assert not any(map(psutil.pid_exists, pids))
