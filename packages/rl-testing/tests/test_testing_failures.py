"""Real failures: what is reported, and that nothing is left behind.

A launch with the time-out `NEVER` would hang the suite if the failure went unnoticed.
"""

import ctypes
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing import shared_memory
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from rl_testing import RankError, run_ranks

NEVER = float("inf")


def failure(fn, world_size=2, timeout=NEVER, **options):
    with pytest.raises(RankError) as caught:
        run_ranks(fn, world_size, timeout=timeout, **options)
    return caught.value


def test_an_exception_stops_the_others_and_shows_its_traceback():
    def fail():
        if dist.get_rank() == 2:
            raise ValueError("bad batch")
        time.sleep(3600)

    error = failure(fail, 3)
    assert error.rank == 2
    assert str(error).startswith("rank 2 raised ValueError: bad batch\nTraceback")
    assert f'File "{__file__}"' in str(error)
    assert 'raise ValueError("bad batch")' in str(error)


def test_the_first_cause_comes_before_the_connections_that_it_broke():
    def fail_with_slow_cleanup():
        if dist.get_rank() == 0:
            dist.barrier()
        try:
            raise KeyError("the cause")
        finally:
            dist.destroy_process_group()
            time.sleep(0.5)

    error = failure(fail_with_slow_cleanup)
    assert error.rank == 1
    assert str(error).index("the cause") < str(error).index("rank 0 raised RuntimeError")


@pytest.mark.parametrize(
    "own",
    [
        ConnectionRefusedError(111, "Connection refused"),
        BrokenPipeError(32, "Broken pipe"),
        RuntimeError("the reward server: Connection reset by peer"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_tests_own_connection_error_is_a_cause(own):
    def fail_in_turn():
        dist.barrier()
        if dist.get_rank() == 1:
            raise own
        time.sleep(1.5)
        raise ValueError("a later failure")

    assert str(failure(fail_in_turn)).startswith(f"rank 1 raised {type(own).__name__}")


def test_a_broken_connection_that_c10d_reports_comes_after_its_cause():
    def fail_in_turn():
        dist.barrier()
        if dist.get_rank() == 0:
            raise dist.DistBackendError("NCCL error: remote process exited")
        time.sleep(0.3)
        raise KeyError("the cause")

    assert failure(fail_in_turn).rank == 1


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("end", "texts"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["died of SIGKILL (signal 9)"]),
        (segfault, ["died of SIGSEGV", "ctypes.string_at(0)"]),
        (lambda: os._exit(0), ["exited with code 0 before it returned"]),
        (lambda: sys.exit(3), ["raised SystemExit: 3"]),
    ],
    ids=["kill", "segfault", "_exit", "exit"],
)
def test_a_rank_that_ends_is_named_first(end, texts):
    text = str(failure(lambda: end() if dist.get_rank() == 1 else dist.barrier(), 3))
    assert text.startswith(f"rank 1 {texts[0]}")
    assert texts[-1] in text


def hang_in_four_ways():
    if dist.get_rank() == 0:
        dist.barrier()
    elif dist.get_rank() == 1:
        ctypes.PyDLL(None).sleep(3600)  # Holds the GIL.
    elif dist.get_rank() == 2:
        # One line, since the rank may go on for a moment before it dumps its stack.
        _ = os.kill(os.getpid(), signal.SIGSTOP), time.sleep(3600)
    elif dist.get_rank() == 3:
        while True:
            print("busy")
            time.sleep(0.001)


def test_a_time_out_shows_every_ranks_stack():
    error = failure(hang_in_four_ways, 5, timeout=3)
    title, *ranks = str(error).split("\n\n")
    assert (title, error.rank) == ("timed out after 3 s", None)
    for rank, line in enumerate(["dist.barrier()", "PyDLL(None).sleep", "SIGSTOP", "hang_in_four"]):
        assert ranks[rank].startswith(f"rank {rank} was still running\nStack")
        assert line in ranks[rank]
    assert ranks[4] == "rank 4 had returned"


def test_an_unpicklable_result():
    error = failure(lambda: {"lock": threading.Lock() if dist.get_rank() else None})
    assert str(error).startswith("rank 1 returned a dict that cannot be pickled")


def test_a_result_that_the_caller_cannot_load():
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    assert "rank 0 returned a value that cannot be unpickled" in str(failure(Unloadable, 1))


def test_an_unpicklable_exception():
    def fail():
        raise RuntimeError("holds", threading.Lock())

    assert "rank 0 raised RuntimeError: ('holds'" in str(failure(fail, 1))


def test_a_generator_does_not_pass_for_having_run():
    def never_runs():
        yield

    assert "its body never ran" in str(failure(never_runs, 1))


def test_a_failure_outranks_an_earlier_skip():
    def skip_or_fail():
        if dist.get_rank() == 0:
            pytest.skip("not here")
        time.sleep(0.2)
        raise ValueError("hidden by the skip?")

    assert failure(skip_or_fail).rank == 1


def test_a_lost_supervisor_is_an_error():
    def end_the_supervisor():
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)

    assert "supervises the ranks ended early" in str(failure(end_the_supervisor, 1))


def ignores_sigterm(pid):
    mask = re.search(r"SigIgn:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(mask, 16) >> (signal.SIGTERM - 1) & 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to a supervisor")
@pytest.mark.parametrize("fails", [False, True])
def test_no_process_file_or_descriptor_outlives_a_call(fails, tmp_path, monkeypatch):
    def litter():
        child = subprocess.Popen(["sleep", "3600"], start_new_session=True)
        memory = shared_memory.SharedMemory(create=True, size=1)
        (tmp_path / "made").write_text(f"{os.getpid()} {child.pid} {memory.name}")
        # Multiprocessing's tracker has started once it ignores the signal that ends orphans.
        (tracker,) = (x for x in psutil.Process().children() if x.pid != child.pid)
        while not ignores_sigterm(tracker.pid):
            time.sleep(0.01)
        assert not fails

    run_ranks(os.getpid, 1)
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    descriptors = psutil.Process().num_fds()
    (failure if fails else run_ranks)(litter, 1)
    rank_pid, child_pid, memory_name = (tmp_path / "made").read_text().split()
    assert not psutil.pid_exists(int(rank_pid))
    assert not psutil.pid_exists(int(child_pid))
    assert not os.path.exists(f"/dev/shm/{memory_name}")
    assert not list((tmp_path / "temp").iterdir())
    assert psutil.Process().num_fds() <= descriptors


SCRIPT = """
import os, sys, time
import psutil, rl_testing

def hang():
    print(os.getpid())
    time.sleep(3600)

for attempt in range(2):
    try:
        rl_testing.run_ranks(hang, 2, timeout=100)
    except KeyboardInterrupt:
        left = psutil.Process().children(recursive=True)
        alive = sum(child.status() != "zombie" for child in left)
        print(alive, len(os.listdir(os.environ["TMPDIR"])), "torch" in sys.modules, flush=True)
"""


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ctrl_c_and_then_the_death_of_the_caller(tmp_path):
    script, temp = tmp_path / "script.py", tmp_path / "temp"
    script.write_text(f"import signal; signal.signal(2, signal.default_int_handler){SCRIPT}")
    temp.mkdir()
    with subprocess.Popen(
        [sys.executable, script],
        env=os.environ | {"TMPDIR": str(temp)},
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as caller:
        try:
            ranks = [int(caller.stdout.readline().split()[-1]) for _ in range(2)]
            os.killpg(caller.pid, signal.SIGINT)  # As a terminal does.
            assert caller.stdout.readline() == "1 0 False\n"  # The fork server, and no file.
            assert not any(map(psutil.pid_exists, ranks))

            assert all(caller.stdout.readline().startswith("[rank") for _ in range(2))
            family = psutil.Process(caller.pid).children(recursive=True)
            assert len(family) == 4  # The server, a supervisor and two ranks.
        finally:
            caller.kill()
    deadline = time.monotonic() + 30
    while not all(map(is_gone, family)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert all(map(is_gone, family))
    assert not list(temp.iterdir())
