"""Four ranks on two hosts, which are network namespaces joined by a virtual cable.

Run it inside `unshare --map-root-user --net`, so that the machine's own network is untouched.
"""

import ctypes
import hashlib
import json
import multiprocessing
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from det_reference import FLOATS, bits, leaves

from rl_detcollective import DeterministicCollective, ExactSum

CLONE_NEWNET = 0x40000000
fork = multiprocessing.get_context("fork")


def digests():
    """The transport and a digest of results for the world, and then for this rank's pair."""
    found = []
    for group in (None, dist.new_subgroups(2)[0]):
        digest = hashlib.sha256()
        with DeterministicCollective(group, max_size_bytes=1 << 16) as c:
            for dtype in FLOATS:
                own = leaves(4, (40_000,), dtype)[dist.get_rank()]
                digest.update(bits(c.all_reduce(own)) + bits(c.reduce_scatter(own)))
            digest.update(bits(ExactSum(own.shape).add(own).all_reduce(c).value()))
        found.append([c.transport, digest.hexdigest()])
    return found


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def run_rank(rank, directory):
    torch.set_num_threads(1)
    store, limit = f"file://{directory}/store", timedelta(seconds=40)
    dist.init_process_group("gloo", store, limit, world_size=4, rank=rank)
    (directory / f"{rank}.json").write_text(json.dumps(digests()))
    dist.barrier()


def run_host(host, directory, cabling):
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "unshare")
    cabling.wait()
    cabling.wait()
    ip("link set lo up")
    ip(f"address add 10.0.0.{host + 1}/24 dev cable{host}")
    ip(f"link set cable{host} up")
    cabling.wait()
    os.environ["GLOO_SOCKET_IFNAME"] = f"cable{host}"
    for process in [start(run_rank, rank, directory) for rank in (2 * host, 2 * host + 1)]:
        process.join()


def start(target, *args):
    process = fork.Process(target=target, args=args)
    process.start()
    return process


if __name__ == "__main__":
    cabling = fork.Barrier(3, timeout=30)
    hosts = [start(run_host, host, Path(sys.argv[1]), cabling) for host in range(2)]
    cabling.wait()
    ip(f"link add cable0 netns {hosts[0].pid} type veth peer name cable1 netns {hosts[1].pid}")
    cabling.wait()
    cabling.wait()
    for host in hosts:
        host.join()
