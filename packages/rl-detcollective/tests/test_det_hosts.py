import json
import os
import subprocess
import sys

import det_two_hosts
import pytest
import torch.distributed as dist
from det_two_hosts import digests

from rl_detcollective._transports import shared_memory
from rl_testing import run_ranks

PRIVATE_NETWORK = ["unshare", "--map-root-user", "--net"]


@pytest.fixture(scope="module")
def expected():
    """The bits of one host, with gloo between hosts and shared memory within each."""
    one_host = run_ranks(digests, 4)
    assert {transport for rank in one_host for transport, _ in rank} == {"shared memory"}
    return [[["gloo", world[1]], pair] for world, pair in one_host]


def test_two_network_namespaces_match_one_host(expected, tmp_path):
    cable = ["ip", "link", "add", "left", "type", "veth", "peer", "name", "right"]
    try:
        subprocess.run([*PRIVATE_NETWORK, *cable], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot make network namespaces here: {getattr(error, 'stderr', error)}")
    command = [*PRIVATE_NETWORK, sys.executable, det_two_hosts.__file__, tmp_path]
    subprocess.run(command, check=True, timeout=100)
    assert [json.loads((tmp_path / f"{r}.json").read_text()) for r in range(4)] == expected


def with_socket_names_per_host():
    address, host = shared_memory._address, dist.get_rank() // 2
    shared_memory._address = lambda token: f"{address(token)}-on-{host}"
    return digests()


def test_ranks_that_cannot_reach_each_others_sockets_match_one_host(expected):
    assert run_ranks(with_socket_names_per_host, 4) == expected


def with_one_rank_opting_out():
    if dist.get_rank() == 3:
        os.environ["RL_DETCOLLECTIVE_SHARED_MEMORY"] = "0"
    return digests()


def test_one_rank_can_switch_shared_memory_off_for_its_groups(expected):
    found = run_ranks(with_one_rank_opting_out, 4)
    assert found[:2] == expected[:2]
    assert found[3] == [["gloo", digest] for _, digest in expected[3]]
