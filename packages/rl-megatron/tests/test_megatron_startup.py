"""A command's start: the garbage collector, and what is said of compiling."""

import gc
import os
import subprocess
import sys

import pytest

from rl_megatron import RunConfig
from rl_megatron._dist import startup
from rl_megatron._logs import console


def test_the_garbage_collector_is_left_as_it_was():
    usual = gc.get_threshold()
    with startup.collecting_rarely():
        with startup.collecting_rarely():
            pass
        assert gc.get_threshold() != usual
    assert gc.get_threshold() == usual


def test_the_time_left_leaves_out_compiling(monkeypatch, capsys):
    clock = iter([1.0, 21.0, 21.0, 21.0])
    monkeypatch.setattr(console, "compile_seconds", lambda: next(clock))
    logger = console.Console(RunConfig(model="m", out="o", steps=11, data={"prompts": "p"}))
    for step, seconds in ((1, 23), (2, 2), (3, 4)):
        times = {"step_seconds": seconds, "update_seconds": 1}
        logger.log({"step": step, "skipped": 0, "trained_tokens": 1} | times, [])
    assert capsys.readouterr().out.splitlines() == [
        "step 1: 23.0 s, 30.0 s left",
        "step 2: 2.0 s, 18.0 s left",
        "step 3: 4.0 s, 24.0 s left",
    ]


SCRIPT = """
import numba
from rl_megatron._dist import compiling

compiling.watch_compiler()
assert compiling.compile_seconds() == 0
for n in range(2):
    numba.njit(lambda: n)()
assert compiling.compile_seconds() > 0
"""


def test_compiling_is_timed_and_told_once():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("compiling kernels") == 1


@pytest.mark.parametrize("has_kernels", [False, True])
def test_only_a_first_run_compiles_beside_its_imports(tmp_path, has_kernels):
    if has_kernels:
        (tmp_path / "package").mkdir()
        (tmp_path / "package" / "kernel.nbc").touch()
    script = (
        "import psutil; from rl_megatron._dist import second_compiler;"
        "second_compiler.start_if_first_run(); print(len(psutil.Process().children()))"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    started = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert int(started) == (not has_kernels and len(os.sched_getaffinity(0)) > 1)
