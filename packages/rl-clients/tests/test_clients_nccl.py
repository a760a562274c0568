"""What matters with servers on GPUs: NCCL's settings, and the cost of SGLang's seeds."""

import asyncio
import importlib.metadata
import json
import os
import subprocess
import sys
import threading
from unittest import mock

import clients_fake as fake
import pytest
import torch
import torch.distributed as dist
from aiohttp import web

from rl_clients import Client, ServerCommand, ServerError, _stream
from rl_clients._errors import Unavailable
from rl_clients._server_side.rl_clients_nccl import nccl_settings

OURS = {"nccl_version": "2.27.5", "nccl_cumem": "1"}


async def stating(engine, settings):
    server = await fake.start(engine, extra_metric_labels=settings)

    async def answer(request):
        if (await request.json())["method"] == "rl_nccl":
            return web.json_response({"results": [settings or {}]})
        return None

    server.faults["/collective_rpc"] = answer
    return server


@pytest.mark.parametrize("engine", fake.ENGINES)
@pytest.mark.parametrize(
    ("theirs", "text"),
    [
        (OURS, None),
        (None, None),
        (OURS | {"nccl_version": "2.30.7"}, "has NCCL '2.30.7', and this process 2.27.5"),
        (OURS | {"nccl_cumem": "0"}, "has NCCL_CUMEM_ENABLE '0', and this process 1"),
    ],
)
async def test_another_nccl_is_found_before_any_group_is_made(engine, theirs, text, monkeypatch):
    monkeypatch.setattr(_stream, "nccl_settings", lambda: OURS)
    servers = [await stating(engine, OURS), await stating(engine, theirs)]
    async with Client(engine, [server.url for server in servers]) as client:
        assert await client.nccl_mismatch() == (text and f"{servers[1].url} {text}")
        if text:
            with pytest.raises(ServerError, match=f"{text}. Send the weights through a folder"):
                await client._pool.servers[1].engine.receive({"w": mock.Mock(is_cuda=True)})
            assert not servers[1].session


def test_the_version_is_that_of_the_installed_library(monkeypatch):
    packages = importlib.metadata.distributions()
    versions = [x.version for x in packages if x.name.startswith("nvidia-nccl")]
    if not versions:
        pytest.skip("needs a torch with NCCL")
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "0")
    assert nccl_settings() == {"nccl_version": versions[0], "nccl_cumem": "0"}


@pytest.mark.parametrize(("inherited", "expected"), [({}, "1"), ({"NCCL_CUMEM_ENABLE": "0"}, "0")])
def test_sglang_gets_the_sender_s_setting_only_for_a_stream(inherited, expected):
    def setting(**fields):
        command = ServerCommand(engine="sglang", model="m", key="k", **fields)
        return command.environment(inherited).get("NCCL_CUMEM_ENABLE")

    assert (setting(streams=True), setting()) == (expected, inherited.get("NCCL_CUMEM_ENABLE"))


@pytest.mark.slow
def test_sglang_is_made_to_state_its_nccl(tmp_path, monkeypatch):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/launch_server.py").write_text("import sys; print(sys.argv[1])")
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "0")
    command = ServerCommand(engine="sglang", model="m", key="k", streams=True)
    environment = command.environment(dict(os.environ, PYTHONPATH=str(tmp_path)))
    words = [sys.executable, *command.arguments("127.0.0.1", 8000)]
    flag, labels = subprocess.check_output(words, env=environment, text=True).split("=")
    assert (flag, json.loads(labels)) == ("--extra-metric-labels", nccl_settings())


async def test_a_broadcast_that_never_returns_is_given_up(monkeypatch):
    """NCCL's first call waits for its peers without a limit."""
    released, modes = threading.Event(), []

    class Stuck:
        Options = mock.Mock

        def __init__(self, *_):
            modes.append(os.environ.get("TORCH_NCCL_BLOCKING_WAIT"))

        def broadcast(self, _):
            released.wait(30)

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Stuck, raising=False)
    monkeypatch.setattr(_stream, "_GRACE_SECONDS", 0)
    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
    http = mock.Mock(url="http://127.0.0.1:1", timeout=20)  # only the address is used
    group = _stream.WeightGroup(http, 1, lambda *_: asyncio.sleep(0), cuda=True)
    await group._join(cuda=True)
    http.timeout = 0.05
    with pytest.raises(Unavailable, match=r"did not answer in 0\.05 s.*NCCL_CUMEM_ENABLE"):
        await group.send({"w": torch.ones(1)})
    released.set()
    assert (modes, os.environ.get("TORCH_NCCL_BLOCKING_WAIT")) == (["1"], None)


@pytest.mark.parametrize(
    ("settings", "top_k", "is_seeded"),
    [
        ({"sampling_backend": "flashinfer"}, 5, False),
        ({"sampling_backend": "flashinfer"}, None, True),
        ({"sampling_backend": "flashinfer", "enable_deterministic_inference": True}, 5, True),
        ({"sampling_backend": "pytorch"}, 5, True),
    ],
)
async def test_sglang_gets_no_seed_that_would_only_slow_it(settings, top_k, is_seeded):
    server, seeds = await fake.start("sglang", **settings), []

    async def note(request):
        seeds.append((await request.json())["sampling_params"].get("sampling_seed"))

    async with Client("sglang", server.url) as client:
        server.faults["/generate"] = note
        await client.generate([5], seed=7, max_new_tokens=2, top_k=top_k)
    assert seeds == [7 if is_seeded else None]
