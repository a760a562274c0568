import gc
import os
import resource
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from det_reference import assert_same, backends, device, leaves, transports, tree

import rl_detcollective
from rl_detcollective import DeterministicCollective, ExactSum
from rl_detcollective._transports import shared_memory
from rl_detcollective._transports.base import poll
from rl_testing import run_ranks

both_transports = pytest.mark.parametrize("shared_memory", [True, False])


def disagree():
    odd_one = dist.get_rank() == 1
    x = torch.ones(6, 500, device=device())
    for c in transports(max_size_bytes=4096):
        calls = {
            r"float32\[500, 6\]": lambda c=c: c.all_reduce(x.T),
            r"float32\[6, 5000\]": lambda c=c: c.all_reduce(x.repeat(1, 10)),
            r"float32\[0, 500\]": lambda c=c: c.all_reduce(x[:0]),
            "int32": lambda c=c: c.all_reduce(x.int(), async_op=True).wait(),
            "all_gather": lambda c=c: c.all_gather(x),
            "all_to_all": lambda c=c: c.all_to_all(x),
            "in float32": lambda c=c: c.all_reduce(x, accumulate_float32=True),
            "does not split": lambda c=c: c.reduce_scatter(x[:5]),
            "out must be": lambda c=c: c.all_reduce(x, out=x[:1]),
            "expanded": lambda c=c: c.all_reduce(x, out=x[:1].expand(6, 500)),
            "share memory": lambda c=c: c.all_reduce([x, x], out=[x, x]),
            "expected a tensor": lambda c=c: c.all_reduce(None),
            "cannot sum": lambda c=c: c.all_reduce(x.bool()),
            "is on meta": lambda c=c: c.all_reduce(x.to("meta")),
        }
        values = leaves(3, (6, 500))
        for message, call in calls.items():
            with pytest.raises((TypeError, ValueError), match=message):
                call() if odd_one else c.all_reduce(x, out=x)
            assert (x == 1).all()
            assert_same(c.all_reduce(values[c.rank]), tree(values), message)

    for option in ({"max_size_bytes": 4095}, {"timeout": -1}):
        with pytest.raises(ValueError, match=next(iter(option))):
            DeterministicCollective(**option if odd_one else {})
    with DeterministicCollective(max_size_bytes=4096 if odd_one else 1 << 20) as c:
        assert_same(c.all_reduce(values[c.rank]), tree(values))
    with pytest.raises(ValueError, match=r"ExactSum\[3, 2\]"):
        ExactSum((3, 2) if odd_one else (2, 3), device()).all_reduce()


@backends(3)
def test_every_rank_hears_of_a_disagreement_and_can_go_on(backend):
    run_ranks(disagree, 3, backend=backend)


def stay_away(shared_memory):
    side = dist.new_group()
    c = DeterministicCollective(timeout=0.5, shared_memory=shared_memory)
    if c.rank == 0:
        with pytest.raises(dist.DistError, match="rank 1"):
            c.all_reduce(torch.ones(3), async_op=True).wait()
        with pytest.raises(dist.DistError, match="earlier call failed"):
            c.all_reduce(torch.ones(3))
        with pytest.raises(dist.DistError, match=r"could not connect.*rank 1"):
            DeterministicCollective(side, timeout=0.2, shared_memory=shared_memory)
    dist.barrier()
    if c.rank == 1:
        with pytest.raises(dist.DistError, match="rank 0"):
            c.all_reduce(torch.ones(3))


@both_transports
def test_a_rank_that_never_arrives_is_named_at_the_time_out(shared_memory):
    run_ranks(stay_away, 2, args=(shared_memory,), timeout=30)


def poll_for_a_late_rank():
    side, x = dist.new_group(), torch.ones(1)
    if dist.get_rank() == 1:
        dist.barrier(side)
        time.sleep(0.2)
        dist.all_reduce(x)
        return
    work = dist.all_reduce(x, async_op=True)
    poll(work, 0.05)
    assert not work.is_completed()
    dist.barrier(side)
    poll(work, 3600)
    assert work.is_completed()
    assert x == 2


def test_polling_ends_with_the_work_or_at_its_limit():
    run_ranks(poll_for_a_late_rank, 2, timeout=30)


def shared_mappings():
    return [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:rl-det" in line
    ]


def lose_a_peer(shared_memory, store):
    """The peer is a child of this rank, as the launcher would stop us at another rank's death."""
    files = set(os.listdir("/dev/shm"))
    child = os.fork()
    rank = int(child == 0)
    try:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        c = DeterministicCollective(shared_memory=shared_memory, timeout=600)
        c.all_reduce(torch.ones(3))
        if rank == 1:
            time.sleep(0.2)
    finally:
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    assert len(shared_mappings()) == shared_memory
    with pytest.raises(dist.DistError, match="rank 1"):
        c.all_reduce(torch.ones(3))
    os.waitpid(child, 0)
    gc.collect()
    assert not shared_mappings()
    assert not [name for name in set(os.listdir("/dev/shm")) - files if "detcollective" in name]


@both_transports
def test_a_killed_rank_is_an_error_at_once_and_leaves_nothing(shared_memory, tmp_path):
    run_ranks(lose_a_peer, 1, args=(shared_memory, tmp_path / "store"), backend=None, timeout=30)


def lifetime():
    def held():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(shared_mappings())

    before = held()
    for turn in range(10):
        with DeterministicCollective(shared_memory=turn % 2 == 0) as c:
            work = c.all_reduce(torch.ones(100_000), async_op=True)
        assert (work.result() == 3).all()
    assert held() == before

    group = dist.new_group()
    rl_detcollective.all_reduce(torch.ones(1), group)
    (mapping,) = shared_mappings()
    assert mapping.endswith("(deleted)")  # it has no path by which another user could open it
    modes = {
        link.stat().st_mode & 0o777
        for link in Path("/proc/self/fd").iterdir()
        if "memfd:rl-det" in os.path.realpath(link)
    }
    assert modes == {0o600}
    dist.destroy_process_group(group)
    del group
    assert held() == before


def test_memory_is_private_and_freed_with_the_collective_or_its_group():
    run_ranks(lifetime, 3)


def short_of_memory():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    values, chosen = leaves(3, (257,)), []
    for size in (1 << 20, 4096):
        with DeterministicCollective(max_size_bytes=size) as c:
            assert_same(c.all_reduce(values[c.rank]), tree(values))
            chosen.append(c.transport)
    return chosen


def test_too_little_shared_memory_falls_back_to_gloo():
    assert run_ranks(short_of_memory, 3) == [["gloo", "shared memory"]] * 3


def test_ranks_that_see_different_caches_agree_on_the_pieces(tmp_path):
    def reduce():
        rank = dist.get_rank()
        shared_memory._CACHE_SIZE = tmp_path / str(rank)
        if size := ["8192K\n", "262144K\n", None][rank]:
            shared_memory._CACHE_SIZE.write_text(size)
        values = leaves(3, (700_001,))
        with DeterministicCollective() as c:
            assert_same(c.all_reduce(values[rank]), tree(values))
            return c.transport

    assert run_ranks(reduce, 3) == ["shared memory"] * 3


def survive_a_fork():
    with DeterministicCollective() as c:
        if (child := os.fork()) == 0:
            c.close()
            os._exit(0)
        os.waitpid(child, 0)
        return c.all_reduce(torch.ones(1)).item()


def test_a_forked_child_cannot_hang_up_for_its_parent():
    assert run_ranks(survive_a_fork, 2) == [2, 2]
