"""`train` on servers: one built on transformers, and with RL_CLIENTS_TEST_SERVE the real ones."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import megatron_families  # noqa: F401 (it adds the tiny models)
import pytest
from megatron_fixtures import add_tokenizer, command, make_model, read_metrics
from megatron_server import WORDS, Server, read_lines, settings, write_run
from transformers import AutoModelForCausalLM

import rl_megatron
from rl_megatron import InputError, load_config

LAUNCHER = os.environ.get("RL_CLIENTS_TEST_SERVE")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("servers"))


@pytest.fixture
def serve(config):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Server(config.parent / "model", **options))


def train(config, out, urls, *flags, engine="vllm", **options):
    flags = [*settings(sampling__engine=engine, sampling__urls=urls, sampling__patience=1), *flags]
    return command("train", config, "--out", out, *flags, **options)


def test_the_trainer_agrees_with_the_servers_while_one_dies(config, serve, tmp_path, monkeypatch):
    monkeypatch.setenv("RL_CLIENTS_API_KEY", secret := "a-secret-key")
    dying, other = serve(dies_at=1, key=secret), serve(key=secret)
    dying.returns_kept_ids = other.returns_kept_ids = True
    flags = [*settings(sampling__top_k=5), "--tp", 2]
    status, printed, error = train(config, tmp_path, [dying.url, other.url], *flags, ranks=2)
    assert status == 0, error
    metrics = read_lines(tmp_path / "metrics.jsonl")
    assert [row["sampler_gap"] < 1e-4 < row["grad_norm"] for row in metrics] == [True] * 3
    assert all(row["trainer_wait_seconds"] > 0 < row["sampler_wait_seconds"] for row in metrics)
    for server in (dying, other):  # a group each
        first = [request for request in server.requests if request[0] == 0]
        assert (len(first), len(set(first))) == (4, 1)
    assert [version for version, *_ in other.requests] == [0] * 4 + [1] * 8 + [2] * 8
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(secret.encode() in content for content in [*written, printed.encode()])
    assert not list(tmp_path.glob("server-weights/*"))


def test_a_mixture_s_routing_is_replayed_and_its_adapter_reaches_the_server(config, tmp_path):
    model = make_model(tmp_path / "model", "mixtral", vocab_size=WORDS, num_experts_per_tok=2)
    # A real server's loader fuses the experts itself. This one takes the names as they come.
    fused = AutoModelForCausalLM.from_pretrained(model)
    fused.save_pretrained(model, save_original_format=False)
    add_tokenizer(model, WORDS)
    with Server(model) as server:
        server.route_otherwise()
        flags = ("--model", model, "--lr", 0.05, *settings(lora__rank=2))
        status, _, error = train(config, tmp_path / "out", [server.url], *flags)
    assert status == 0, error
    metrics = read_lines(tmp_path / "out/metrics.jsonl")
    assert [row["sampler_gap"] < 1e-4 < row["grad_norm"] for row in metrics] == [True] * 3
    name = "model.layers.0.mlp.experts.down_proj"
    assert not server.model.state_dict()[name].equal(fused.state_dict()[name])


def test_a_server_with_lora_gets_the_adapter_alone_in_any_dtype(config, serve, tmp_path):
    vars(server := serve()).update(takes_adapters=True, dtype="torch.bfloat16")
    flags = ("--lr", 0.05, "--tp", 2, *settings(lora__rank=2))
    status, _, error = train(config, tmp_path, [server.url], *flags, ranks=2)
    assert status == 0, error
    metrics = read_metrics(tmp_path)
    assert [row["sampler_gap"] < 1e-4 < row["grad_norm"] for row in metrics] == [True] * 3
    assert (server.paths.count("/v1/load_lora_adapter"), "reload_weights" in server.paths) == (3, 0)
    assert not list(tmp_path.glob("server-weights/*"))


def wait_for(file):
    deadline = time.monotonic() + 100
    while not file.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_servers_draw_ahead_during_the_update_and_evaluate_the_newest(config, serve, tmp_path):
    server, flag, updating = serve(), tmp_path / "drawing", tmp_path / "updating"
    generate = server.generate

    def watched(*args, **options):
        sampled = [request for request in server.requests if request[2]]
        if len(sampled) == 8 and "seed" in options:  # This draw and the update need each other.
            wait_for(updating)
            flag.touch()
        return generate(*args, **options)

    def mark_the_update():
        update = rl_megatron.Trainer.update

        def marked(self, samples):
            updating.touch()
            wait_for(flag)
            return update(self, samples)

        rl_megatron.Trainer.update = marked

    server.generate = watched
    held_out = settings(data__eval_prompts=str(config.parent / "prompts.jsonl"), eval_every=2)
    flags = [*settings(sampling__lag=1), *held_out]
    status, _, error = train(config, tmp_path / "out", [server.url], *flags, before=mark_the_update)
    assert status == 0, error
    sampled = [version for version, _, temperature in server.requests if temperature]
    assert sampled == [0] * 16 + [1] * 8 + [2] * 8  # the last for a step past `steps`
    greedy = [version for version, _, temperature in server.requests if not temperature]
    assert greedy == [0] * 7 + [2] * 7 + [3] * 7
    assert [row["lag"] for row in read_metrics(tmp_path / "out")] == [0, 1, 1]
    assert (tmp_path / "out/checkpoints/step-000003/episodes.json").exists()


def test_with_no_server_left_the_run_saves_and_can_go_on(config, serve, tmp_path):
    server, lag = serve(dies_at=1), settings(sampling__lag=1)
    status, _, error = train(config, tmp_path, [server.url], *lag)
    assert status == 1
    assert f"{server.url} did not answer" in error
    assert "Step 2 is saved" in error
    status, _, error = train(config, tmp_path, [server.url], *lag, "--resume", "--steps", 4)
    assert status == 1  # which must not cost it the lost draw's weights
    status, _, error = train(config, tmp_path, [serve().url], *lag, "--resume", "--steps", 4)
    assert status == 0, error
    assert not list(tmp_path.glob("server-weights/*"))
    train(config, whole := tmp_path / "whole", [serve().url], *lag, "--steps", 4)
    assert read_metrics(tmp_path) == read_metrics(whole)
    assert [row["lag"] for row in read_metrics(tmp_path)] == [0, 1, 1, 1]
    labels = [row["label"] for row in read_lines(tmp_path / "samples.jsonl")[::4]]
    assert len(set(labels[:7])) == 7  # no prompt of the epoch was lost


def test_a_half_loaded_server_is_named_and_not_trained_on(config, serve, tmp_path):
    server = serve()
    server.skips = ("lm_head.weight",)
    status, _, error = train(config, tmp_path, [server.url])
    assert status == 1
    assert f"{server.url} does not have the trainer's model" in error
    assert "sampling.probe_tolerance" in error
    assert len(read_metrics(tmp_path)) == 1
    assert {version for version, *_ in server.requests} == {0}


def test_a_server_s_nan_is_not_trained_on_and_the_run_saves(config, serve, tmp_path):
    server = serve()
    server.nan_at, server.returns_kept_ids = 1, True
    status, _, error = train(config, tmp_path, [server.url], *settings(sampling__top_k=1024))
    assert status == 1
    assert "not finite" in error
    assert "Step 1 is saved" in error
    assert [row["sampler_gap"] < 1e-4 for row in read_metrics(tmp_path)] == [True]


@pytest.mark.parametrize(
    ("fault", "flags", "message"),
    [
        ({"context": 64}, settings(sampling__max_new_tokens=63), "65"),
        ({"dtype": "torch.bfloat16"}, settings(lora__rank=2), "float32"),
    ],
    ids=["short context", "adapter in bfloat16"],
)
def test_a_server_that_would_spoil_answers_is_found_at_the_start(
    config, serve, tmp_path, fault, flags, message
):
    vars(server := serve()).update(fault)
    status, _, error = train(config, tmp_path, [server.url], *flags)
    assert (status, server.requests) == (1, [])
    assert message in error.partition(server.url)[2]


@pytest.mark.parametrize("urls", ["http://me:hunter2@127.0.0.1:1", ["http://h:1/?key=hunter2"]])
def test_a_password_in_an_address_is_refused_and_not_shown(config, urls):
    with pytest.raises(InputError, match="RL_CLIENTS_API_KEY") as from_file:
        load_config(config, {"sampling.urls": urls})
    with pytest.raises(ValueError, match="RL_CLIENTS_API_KEY") as from_python:
        rl_megatron.RunConfig(**dict(load_config(config)) | {"sampling": {"urls": urls}})
    assert "hunter2" not in f"{from_file.value} {from_python.value}"


VLLM = {"sampling.engine": "vllm", "sampling.urls": ["http://127.0.0.1:1"]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sampling.engine": "vllm"}, "needs the servers' addresses"),
        ({"sampling.urls": ["http://127.0.0.1:1"]}, "urls needs engine"),
        (VLLM | {"sampling.urls": ["127.0.0.1:1"]}, "sampling.urls: .* http://host:port"),
        ({"sampling.stream_weights": True}, "stream_weights needs"),
        (VLLM | {"sampling.top_p": 0.9}, "top_p needs a top_k"),
        (VLLM | {"temperature": 0.001}, "servers need at least 0.01"),
    ],
)
def test_settings_that_servers_cannot_keep_are_refused(config, changes, message):
    with pytest.raises(InputError, match=message):
        rl_megatron.train(load_config(config, changes))


KILLING_REWARD = """
import os, signal

calls = 0

def echoes(response, label):
    global calls
    if (calls := calls + 1) == 8 + 1:
        os.killpg({server}, signal.SIGKILL)
    return response.split().count(label) + len(response) / 100
"""


@pytest.mark.slow
@pytest.mark.skipif(not LAUNCHER, reason="RL_CLIENTS_TEST_SERVE names no launcher")
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_real_server_agrees_for_three_steps_and_is_killed(config, tmp_path, monkeypatch, engine):
    monkeypatch.setenv("RL_CLIENTS_ADMIN_KEY", "test")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url, launch = f"http://127.0.0.1:{port}", [LAUNCHER, engine, config.parent / "model", str(port)]
    launch += ["--admin-api-key", "test"] * (engine == "sglang")
    with subprocess.Popen(launch, process_group=0) as server:
        try:
            ways = [{}, {"sampling__stream_weights": True, "sampling__top_k": 5}]
            for number, way in enumerate(ways if engine == "sglang" else ways[:1]):
                flags = settings(sampling__patience=220, **way)
                out = tmp_path / f"out{number}"
                status, _, error = train(config, out, [url], *flags, engine=engine)
                assert status == 0, error
                metrics = read_metrics(out)
                assert [row["sampler_gap"] < 1e-3 < row["grad_norm"] for row in metrics] == [
                    True
                ] * 3
            (tmp_path / "kills.py").write_text(KILLING_REWARD.format(server=server.pid))
            flags = [*settings(data__reward=f"{tmp_path}/kills.py:echoes"), "--steps", 9]
            status, _, error = train(config, tmp_path / "killed", [url], *flags, engine=engine)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
    steps = len(read_metrics(tmp_path / "killed"))
    assert (status, steps in (1, 2)) == (1, True)
    assert url in error
    assert (tmp_path / f"killed/checkpoints/step-00000{steps}").exists()
