"""What reaches a rank, and what comes back."""

import atexit
import dataclasses
import gc
import multiprocessing
import os
import random
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import testing_helper
import torch
import torch.distributed as dist
from testing_helper import sum_of_ranks

from rl_testing import run_ranks


def scaled_rank(scale, *, offset):
    return torch.tensor([dist.get_rank() * scale + offset])


def test_the_default_group_is_ready():
    assert run_ranks(sum_of_ranks, world_size=4, timeout=60) == [6.0] * 4


def test_arguments_arrive_and_results_are_in_rank_order():
    results = run_ranks(scaled_rank, 3, args=(10,), kwargs={"offset": 1})
    assert torch.cat(results).tolist() == [1, 11, 21]


def test_closures_and_local_classes_travel_both_ways():
    @dataclasses.dataclass
    class Point:
        x: int

    start = Point(5)
    assert run_ranks(lambda: Point(start.x + dist.get_rank()), 2) == [Point(5), Point(6)]


def test_tensors_keep_their_dtype_strides_and_bits():
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.uint64, torch.complex64]
    sent = [torch.arange(6).to(dtype).view(2, 3).t() for dtype in dtypes]
    sent += [torch.tensor(-0.0), torch.empty(0, 3), torch.ones(2, requires_grad=True) * 2]
    (received,) = run_ranks(lambda tensors: tensors, 1, args=(sent,))
    for got, want in zip(received, sent, strict=True):
        assert (got.dtype, got.stride(), got.requires_grad) == (
            want.dtype,
            want.stride(),
            want.requires_grad,
        )
        assert repr(got.tolist()) == repr(want.tolist())


def test_large_arguments_and_results():
    big = torch.arange(4 << 20, dtype=torch.int32)  # 16 MiB, far past any pipe's buffer.
    for rank, result in enumerate(run_ranks(lambda x: x + dist.get_rank(), 2, args=(big,))):
        assert torch.equal(result, big + rank)


def test_the_callers_present_path_directory_and_environment_arrive(tmp_path, monkeypatch):
    monkeypatch.setenv("RL_TESTING_OLD", "1")
    run_ranks(os.getpid, 1)
    monkeypatch.delenv("RL_TESTING_OLD")
    monkeypatch.setenv("RL_TESTING_NEW", "é")
    (tmp_path / "written_late.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)

    def look():
        import written_late

        names = ("RL_TESTING_OLD", "RL_TESTING_NEW", "RANK", "WORLD_SIZE")
        return written_late.VALUE, os.getcwd(), *map(os.getenv, names)

    assert run_ranks(look, 2)[1] == (7, str(tmp_path.resolve()), None, "é", "1", "2")


def leave_state_behind():
    seen = (len(testing_helper.calls), torch.get_default_dtype(), torch.get_num_threads())
    testing_helper.calls.append(1)
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(2)
    return seen


def test_state_never_reaches_the_next_launch():
    for _ in range(2):
        assert run_ranks(leave_state_behind, 2) == [(0, torch.float32, 1)] * 2


def test_the_garbage_collector_runs_in_a_rank():
    assert run_ranks(gc.isenabled, 1, backend=None) == [True]


def test_ranks_do_not_share_a_random_state():
    draws = run_ranks(lambda: (torch.rand(4).tolist(), np.random.rand(), random.random()), 2)
    assert all(first != second for first, second in zip(*draws, strict=True))


def test_concurrent_launches_do_not_meet():
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda size: run_ranks(sum_of_ranks, size), [2, 3, 2]))
    assert results == [[1.0] * 2, [3.0] * 3, [1.0] * 2]


def use_children():
    codes = []
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=sys.exit, args=(3,))
        child.start()
        child.join()
        codes.append(child.exitcode)
    if (pid := os.fork()) == 0:
        sys.exit(4)
    return [*codes, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]


def test_a_rank_may_have_children():
    assert run_ranks(use_children, 1) == [[3, 3, 4]]


def test_a_ranks_exit_handlers_run(tmp_path):
    def register():
        atexit.register((tmp_path / "left").touch)

    run_ranks(register, 1)
    assert (tmp_path / "left").exists()


def test_output_is_labelled(capsys):
    def talk():
        print(f"one\ntwo from {dist.get_rank()}", end="")
        os.write(2, b"raw \xff\n")

    run_ranks(talk, 2)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [
        f"[rank {rank}] {line}" for rank in range(2) for line in ("one", f"two from {rank}")
    ]
    assert "[rank 1] raw \N{REPLACEMENT CHARACTER}\n" in err


def test_no_backend_starts_no_group():
    assert run_ranks(dist.is_initialized, 2, backend=None) == [False, False]


def test_a_default_socket_timeout_does_not_disturb_a_launch():
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(0.001)
    try:
        assert run_ranks(sum_of_ranks, 2) == [1.0, 1.0]
    finally:
        socket.setdefaulttimeout(before)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"fn": None}, TypeError, "fn must be callable"),
        ({"world_size": 0}, ValueError, "world_size must be at least 1"),
        ({"world_size": 2.0}, TypeError, "world_size must be an integer"),
        ({"world_size": 10**9}, ValueError, "at most 64 ranks"),
        ({"timeout": float("nan")}, ValueError, "timeout must be positive"),
        ({"timeout": "60"}, TypeError, "timeout must be a number"),
        ({"backend": "mpi"}, ValueError, "backend must be"),
        ({"backend": "nccl", "world_size": 64}, RuntimeError, "needs 64 CUDA GPU"),
        ({"backend": None, "check_collectives": True}, ValueError, "needs a process group"),
        ({"args": torch.ones(2)}, TypeError, "args must be a tuple or a list"),
        ({"preload": "json"}, TypeError, "preload must be a sequence"),
        ({"args": (1, threading.Lock())}, TypeError, "argument 1 cannot be pickled"),
        ({"kwargs": {"x": threading.Lock()}}, TypeError, "argument 'x' cannot be pickled"),
    ],
)
def test_bad_input_is_named(options, error, text):
    with pytest.raises(error, match=text):
        run_ranks(**{"fn": sum_of_ranks, "world_size": 1} | options)


@pytest.mark.cuda(2)
def test_nccl_gives_each_rank_its_own_gpu():
    def total():
        x = torch.ones(1, device="cuda")
        dist.all_reduce(x)
        return x.device.index, x.item()

    assert run_ranks(total, 2, backend="nccl") == [(0, 2.0), (1, 2.0)]
