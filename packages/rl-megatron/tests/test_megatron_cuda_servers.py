"""`stream_weights` to a server whose NCCL is not the trainer's."""

import pytest
from megatron_fixtures import read_metrics
from megatron_server import Server, settings, write_run
from test_megatron_servers import train

from rl_clients._server_side.rl_clients_nccl import nccl_settings


def as_if_on_a_gpu():
    from rl_megatron._generate import server_driver

    server_driver._uses_nccl = lambda _: True


@pytest.mark.skipif(not nccl_settings(), reason="needs a torch with NCCL")
def test_another_version_of_nccl_sends_the_weights_through_the_folder(tmp_path):
    config = write_run(tmp_path)
    with Server(tmp_path / "model") as server:
        server.receiver = lambda *_: {"results": [{"nccl_version": "2.0.1"}]}
        flags = settings(sampling__stream_weights=True)
        status, _, error = train(
            config, tmp_path / "out", [server.url], *flags, before=as_if_on_a_gpu
        )
    assert status == 0, error
    assert f"stream_weights is turned off, as {server.url} has NCCL '2.0.1'" in error
    assert [row["sampler_gap"] < 1e-4 for row in read_metrics(tmp_path / "out")] == [True] * 3
    updates = [path for path in server.paths if path.startswith(("rl_", "reload"))]
    assert updates == ["rl_nccl"] + ["reload_weights"] * 3
