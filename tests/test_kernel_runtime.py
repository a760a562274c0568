"""The packages' copies of `kernel_runtime/`, and its compile cache."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from copy_runtime import MODULES, files_of, folder_of
from workspace import ROOT


@pytest.mark.parametrize("package", MODULES)
def test_a_copy_equals_the_source(package):
    found = {path.name: path.read_text("utf-8") for path in folder_of(package).glob("*.py")}
    assert found == files_of(package), "edit kernel_runtime/, then run `make runtime`"


@pytest.mark.parametrize("package", MODULES)
def test_a_package_uses_every_module_that_it_gets(package):
    sources = "".join(path.read_text("utf-8") for path in folder_of(package).parent.rglob("*.py"))
    imports = " ".join(re.findall(r"_runtime(\.\w+| import .*)", sources))
    imports += " exp_fit" * ("exp" in MODULES[package])  # which `exp` imports
    imports += " cache pipeline"  # which `jit` imports
    assert set(MODULES[package]) - set(re.findall(r"\w+", imports)) == {"__init__"}


def test_no_package_has_a_runtime_of_its_own():
    pattern = re.compile(r"GOMP_parallel|(jit|cfunc)\(.*cache=True")
    sources = (path for path in ROOT.glob("packages/*/src/**/*.py") if "_runtime" not in path.parts)
    assert [path for path in sources if pattern.search(path.read_text("utf-8"))] == []


# The kernel reaches the constant only through the helper's file.
TOY = {
    "__init__.py": "",
    "unrelated.py": "",
    "constants.py": "STEP = 1\n",
    "helpers.py": """
from ._runtime.jit import helper
from .constants import (
    STEP,
)

@helper
def advance(x):
    return x + STEP
""",
    "kernels.py": """
from . import helpers
from ._runtime import jit
from ._runtime.memory import get_int, set_int

@jit.kernel
def plain(x):
    return helpers.advance(x)

@jit.native_kernel
def native(job):
    set_int(job, 0, helpers.advance(get_int(job, 0)))
""",
}
# Forks share the slow imports, and are as new to the toy package as any other process.
SCRIPT = """
import ctypes, os, pathlib, numba, torch

def run():
    if os.fork() == 0:
        from toy import kernels, unrelated
        job = (ctypes.c_int64 * 1)(10)
        kernels.native(job)
        hits = kernels.native.owner.cache_hits
        print(kernels.plain(10), job[0], hits + len(kernels.plain.stats.cache_hits), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0

def edit(name, old, new):
    path = pathlib.Path("toy", name)
    path.write_text(path.read_text().replace(old, new))
    run()

numba.njit(lambda: 0)()
run()
edit("unrelated.py", "", "X = 1")
edit("helpers.py", "x + STEP", "x - STEP")
edit("constants.py", "1", "3")
edit("_runtime/memory.py", "Raw memory", "Memory")
"""


def test_editing_a_helper_a_constant_or_the_runtime_recompiles(tmp_path):
    shutil.copytree(ROOT / "kernel_runtime", tmp_path / "toy/_runtime")
    for name, text in TOY.items():
        (tmp_path / "toy" / name).write_text(text)
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        # Python's own cache would miss an edit of the same length within the same second.
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "NUMBA_CACHE_DIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    # Each kernel's result, and how many of the two came from the cache.
    assert done.stdout.splitlines() == ["11 11 0", "11 11 2", "9 9 0", "7 7 0", "7 7 0"]


RACE = """
import os, numba, torch

for argument in (10, 10.5, 10, 10.5):
    if os.fork() == 0:
        from toy import kernels
        result = kernels.plain(argument)
        os.write(1, f"{result} {len(kernels.plain.stats.cache_misses)}\\n".encode())
        os._exit(0)
for _ in range(4):
    assert os.wait()[1] == 0
"""


def test_processes_that_start_at_once_compile_each_signature_once(tmp_path):
    shutil.copytree(ROOT / "kernel_runtime", tmp_path / "toy/_runtime")
    for name, text in TOY.items():
        (tmp_path / "toy" / name).write_text(text)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    lines = subprocess.check_output(
        [sys.executable, "-c", RACE], cwd=tmp_path, env=environment, text=True
    )
    # Each process's result, and whether it compiled.
    assert sorted(lines.splitlines()) == ["11 0", "11 1", "11.5 0", "11.5 1"]
