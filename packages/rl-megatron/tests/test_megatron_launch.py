"""The command starting its own ranks, and joining torchrun's."""

import contextlib
import importlib.util
import io
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from megatron_faults import write_task
from megatron_fixtures import (
    BACKEND,
    PRELOAD,
    command,
    make_config,
    make_samples,
    model_bytes,
    read_metrics,
    skip_without_devices,
    write_rollouts,
)

import rl_megatron
from rl_megatron import RunError
from rl_megatron.cli import main
from rl_testing import RankError, run_ranks


@pytest.fixture
def inputs(tiny, tmp_path):
    skip_without_devices(2)
    rollouts = write_rollouts(tmp_path / "rollouts.jsonl", make_samples())
    return ["--model", str(tiny("llama")), "--rollouts", str(rollouts), "--set", "exact_chunk=32"]


def test_verify_prints_one_digest_for_every_layout(inputs, capsys):
    assert main(["verify", *inputs]) == 0
    *lines, verdict = capsys.readouterr().out.splitlines()
    layouts, digests = zip(*(line.split() for line in lines), strict=True)
    assert layouts == ("dp=1", "max_tokens=1", "dp=2", "tp=2", "cp=2", "pp=2")
    assert len(set(digests)) == 1
    assert verdict == "every layout gave the same bits"


def test_verify_names_the_first_tensor_that_differs(inputs, capsys):
    assert main(["verify", *inputs, "--no-exact", "--layouts", "dp=1", "tp=2"]) == 1
    assert "differs first at policy." in capsys.readouterr().out


def test_verify_varies_a_size_that_the_file_sets(inputs, tmp_path):
    (tmp_path / "run.toml").write_text("[layout]\ntp = 2\n")
    flags = ["verify", *inputs, "--no-exact", str(tmp_path / "run.toml")]
    assert main([*flags, "--layouts", "dp=1", "tp=2"]) == 1
    assert main([*flags, "--layouts", "dp=1", "tp=1"]) == 2


def test_one_script_may_call_several_layouts_in_turn_and_quietly(tiny, tmp_path):
    skip_without_devices(2)
    script = (
        "import sys\n"
        "from rl_megatron import *\n"
        "for dp in (1, 2, 1):\n"
        "    config = TrainerConfig(model=sys.argv[1], layout=Layout(dp=dp))\n"
        "    step(config, [Sample([5, 6, 7], 2, 1.0, 0)], sys.argv[2], resume=True)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tiny("llama"), tmp_path], capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")  # nor any of Megatron's warnings
    assert [row["step"] for row in read_metrics(tmp_path)] == [1, 2, 3]


def test_a_file_that_one_launched_rank_lacks_stops_all_with_its_name(inputs, tmp_path):
    def as_under_torchrun():
        rank = int(os.environ["RANK"])
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        os.environ["LOCAL_RANK"] = str(rank)
        flags = ["--out", str(tmp_path / "out"), "--config", str(tmp_path / f"host{rank}.toml")]
        with contextlib.redirect_stderr(io.StringIO()) as error:
            return main(["step", *inputs, "--dp", "2", *flags]), error.getvalue()

    (tmp_path / "host0.toml").touch()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for status, error in run_ranks(as_under_torchrun, 2, backend=None, preload=PRELOAD):
        assert status == 2
        assert "host1.toml: No such file" in error


def linger_on_rank_one(inputs):
    import torch.distributed as dist

    time.sleep(100 * dist.get_rank())
    return inputs.log_probs


def test_a_rank_waits_only_as_long_as_it_is_told(tiny, step):
    def set_minutes(minutes):
        return lambda: os.environ.update(RL_MEGATRON_TIMEOUT_MINUTES=minutes)

    def run(config):
        set_minutes("0.1")()
        rl_megatron.Trainer(config, loss=linger_on_rank_one).update(make_samples())

    skip_without_devices(2)
    config = make_config(tiny("llama"), {"dp": 2})
    with pytest.raises(RankError, match=r"(?si)rank 0.*time.*6000 ?m"):
        run_ranks(run, 2, args=(config,), backend=BACKEND, preload=PRELOAD, timeout=90)
    assert "number of minutes, not '2h'" in step("out", before=set_minutes("2h"), status=2)


def die_on_rank_one(inputs):
    import torch.distributed as dist

    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return inputs.log_probs


def raise_on_rank_one(inputs):
    import torch.distributed as dist

    return inputs.log_probs * (1 / (1 - dist.get_rank()))


@pytest.mark.parametrize(
    ("loss", "cause"),
    [(die_on_rank_one, "rank 1 died of SIGKILL"), (raise_on_rank_one, "(?s)rank 1.*ZeroDivision")],
)
def test_a_lost_rank_ends_the_job_with_the_cause(tiny, tmp_path, loss, cause):
    skip_without_devices(2)
    config, out = make_config(tiny("llama"), {"dp": 2}), tmp_path / "out"
    assert rl_megatron.step(config, make_samples(), out)["step"] == 1
    with pytest.raises(RunError, match=cause):
        rl_megatron.step(config, make_samples(), out, resume=True, loss=loss)
    assert rl_megatron.step(config, make_samples(), out, resume=True)["step"] == 2


def test_ranks_end_when_the_command_is_killed(tiny, tmp_path):
    skip_without_devices(2)
    script = tmp_path / "job.py"
    script.write_text(
        "import os, pathlib, sys, time\n"
        "from rl_megatron import Layout\n"
        "from rl_megatron._dist.launch import launch\n"
        "def linger():\n"
        "    (pathlib.Path(sys.argv[1]) / f'{os.getpid()}.pid').touch()\n"
        "    time.sleep(200)\n"
        "if __name__ == '__main__':\n"
        "    launch(Layout(dp=2), linger)\n"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, script, tmp_path], env=environment) as job:
        while len(files := list(tmp_path.glob("*.pid"))) < 2:
            assert job.poll() is None
            time.sleep(0.05)
        ranks = [psutil.Process(int(file.stem)) for file in files]
        job.kill()
    assert psutil.wait_procs(ranks, timeout=60)[1] == []


def test_a_job_of_another_size_is_refused(inputs, tmp_path):
    status, _, error = command("step", *inputs, "--out", tmp_path / "out", "--tp", 4, ranks=2)
    assert status == 2
    assert "needs 4 ranks, but the job has 2" in error


@pytest.fixture
def two_hosts():
    """Two network namespaces of our own, joined by a cable: their names and addresses."""
    hosts = {f"lockstep-{os.getpid()}-{index}": f"10.77.0.{index}" for index in (1, 2)}

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    with contextlib.ExitStack() as cleanup:
        try:
            for host in hosts:
                ip("netns", "add", host)
                cleanup.callback(ip, "netns", "delete", host)
            first, second = hosts
            ip(
                "-n",
                first,
                "link",
                "add",
                "cable",
                "type",
                "veth",
                "peer",
                "cable",
                "netns",
                second,
            )
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs the ip command, and permission to make network namespaces")
        for host, address in hosts.items():
            ip("-n", host, "address", "add", f"{address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", host, "link", "set", device, "up")
        yield hosts


@pytest.mark.slow
def test_torchrun_on_two_hosts_gives_the_bits_of_one_rank(inputs, tmp_path, two_hosts):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "CUDA_VISIBLE_DEVICES": ""}
    step = ["step", *inputs, "--exact", "--lr", "1e-3", "--out"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun.append(f"--master-addr={next(iter(two_hosts.values()))}")
    program = ["-m", "rl_megatron", *step, tmp_path / "two", "--tp", "2"]
    jobs = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, *torchrun, f"--node-rank={index}", *program],
            env=environment,
        )
        for index, host in enumerate(two_hosts)
    ]
    try:
        assert [job.wait(timeout=240) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.terminate()
    assert command(*step, tmp_path / "one")[0] == 0
    assert model_bytes(tmp_path / "two") == model_bytes(tmp_path / "one")


LISTENING = """
import psutil

def reward(response):
    for port in psutil.Process().net_connections("tcp"):
        if port.status == psutil.CONN_LISTEN:
            print("listens on", port.laddr.ip, flush=True)
    return len(response)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "ranks"), [("local", 1), ("local", 2), ("ray", 2)])
def test_ranks_of_one_host_stay_off_its_network(tmp_path, two_hosts, launcher, ranks):
    host, address = next(iter(two_hosts.items()))
    config = write_task(tmp_path)
    (tmp_path / "listening.py").write_text(LISTENING)
    train = ["train", config, "--steps=1", f"--dp={ranks}", f"--launcher={launcher}"]
    train += ["--out", tmp_path / "out", "--set", f"data.reward={tmp_path}/listening.py:reward"]
    program = [sys.executable, "-m", "rl_megatron", *train]
    if launcher == "ray":
        if importlib.util.find_spec("ray") is None:
            pytest.skip("needs Ray")
        program = [sys.executable, "-c", ON_ONE_NODE, address, *program]
    # The host's name means its address on the cable, as on most clusters.
    named = ["unshare", "--uts", "sh", "-c", f'hostname {address} && exec "$@"', "sh"]
    done = subprocess.run(
        ["ip", "netns", "exec", host, *named, *program],
        env={k: v for k, v in os.environ.items() if k != "GLOO_SOCKET_IFNAME"},
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"listens on ([\d.:a-f]+)", done.stdout)) == {"127.0.0.1"}


ON_ONE_NODE = """
import os, subprocess, sys
from megatron_ray import Cluster

with Cluster({"num_cpus": 2, "node_ip_address": sys.argv[1]}) as cluster:
    sys.exit(subprocess.call(sys.argv[2:], env=os.environ | cluster.environment))
"""

COUNT_GROUPS_AT_EXIT = """
import atexit, gc, sys
import torch.distributed as dist
from rl_megatron.cli import main

@atexit.register
def count():
    held = [x for x in gc.get_referents(*gc.get_objects()) if type(x) is dist.ProcessGroup]
    print(f"groups left: {len(held)}")

sys.exit(main())
"""


def test_no_gloo_group_is_alive_when_python_shuts_down(inputs, tmp_path):
    """A live group's thread can abort a rank whose work is done."""
    launched = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}
    step = ["step", *inputs, "--algorithm", "ppo", "--out", tmp_path / "run"]
    done = subprocess.run(
        [sys.executable, "-c", COUNT_GROUPS_AT_EXIT, *step],
        env=os.environ | launched | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "groups left: 0"
