import contextlib
import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from rl_detcollective import _cli
from rl_detcollective._collectives import api
from rl_testing import run_ranks


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda(2))])
def test_check_under_torchrun(device):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
    command = f"{launcher} --nproc-per-node 2 -m rl_detcollective check --device {device}"
    result = subprocess.run(
        [sys.executable, *command.split(), "--sizes", "1KiB", "1MiB"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("same bits") == 7
    assert "1 MiB" in result.stdout
    assert result.stdout.count("PASS") == 1


def check_with_a_wrong_order(output):
    if dist.get_rank() == 2:
        api.add_tree = lambda leaves, out: out.copy_(sum(leaves[::-1]))
    with open(f"{output}-{dist.get_rank()}", "w") as file, contextlib.redirect_stdout(file):
        return _cli._report(torch.device("cpu"), "gloo", [])


def test_check_fails_on_every_rank_when_one_adds_in_another_order(tmp_path):
    assert run_ranks(check_with_a_wrong_order, 3, args=(tmp_path / "out",)) == [1, 1, 1]
    report = (tmp_path / "out-0").read_text()
    assert "DIFFERS on ranks" in report
    assert report.endswith("FAIL\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check", "runs under torchrun"),
        ("check --sizes 1MB", "not a size"),
        ("check --sizes 5GiB", "not a size"),
        ("check --timeout 0", "--timeout must be"),
    ],
)
def test_misuse_is_explained(arguments, message, capsys, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(SystemExit, match="2"):
        _cli.main(arguments.split())
    assert message in capsys.readouterr().err
