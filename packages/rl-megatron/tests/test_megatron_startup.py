"""A command's start: the garbage collector, and what is said of compiling."""

import gc
import os
import shutil
import subprocess
import sys

import pytest

from rl_megatron import RunConfig
from rl_megatron._dist import second_compiler, startup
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


def compilers_started(folder, **variables):
    """By a copy of the module in `folder`, whose program does nothing."""
    shutil.copy(second_compiler.__file__, folder)
    (folder / "compile_ahead.py").touch()
    script = "import second_compiler as x; x.start_if_first_run(); print(len(x._processes))"
    environment = os.environ | {name: str(path) for name, path in variables.items()}
    command = [sys.executable, "-B", "-c", script]
    return int(subprocess.check_output(command, cwd=folder, env=environment))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is no second core")
@pytest.mark.parametrize("place", ["named", "installed", "user's", "none"])
def test_only_a_first_run_that_has_a_cache_compiles_beside_its_imports(tmp_path, place):
    # No kernel is ever cached here, as on a GPU. A file stands for a folder that is read-only.
    (blocked := tmp_path / "blocked").touch()
    if place != "installed":
        (tmp_path / "__pycache__").touch()
    variables = {
        "NUMBA_CACHE_DIR": tmp_path / "named" if place == "named" else "",
        "XDG_CACHE_HOME": tmp_path if place == "user's" else blocked,
    }
    assert [compilers_started(tmp_path, **variables) for _ in range(2)] == [place != "none", 0]
