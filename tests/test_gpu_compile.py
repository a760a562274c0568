"""Every Triton kernel, compiled for three generations of GPU at real models' shapes.

Triton settles at import whether it interprets, so these tests get processes of their own.
"""

import ast
import importlib.util
import os
from pathlib import Path

import pytest
from gpu_cases import CASES
from gpu_compile import SHARED_BYTES, compile_launch, faults, launches_of, read_listing
from workspace import ROOT

from rl_testing import run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

PRODUCTS = {"product_kernel", "terms_kernel", "groups_kernel", "add_groups_kernel"}
ATTENTION = {"forward", "split_sums", "query_grads", "key_grads"}
NEWEST = {80: "mma", 90: "wgmma", 100: "tcgen05"}
QUICK = {("products", 90), ("experts-decoding", 80), ("experts-decoding", 100)}


def compile_case(case, capability):
    os.environ["TRITON_INTERPRET"] = "0"
    return [compile_launch(x, capability) for x in launches_of(case, capability)]


@pytest.mark.parametrize(
    ("case", "capability"),
    [
        pytest.param(case, sm, marks=() if (case, sm) in QUICK else pytest.mark.slow)
        for case in CASES
        for sm in SHARED_BYTES
    ],
)
def test_kernels_fit_and_use_the_tensor_cores(case, capability):
    [kernels] = run_ranks(compile_case, 1, args=(case, capability), backend=None, timeout=600)
    assert kernels
    assert not [fault for kernel in kernels for fault in faults(kernel, capability)]
    for kernel in kernels:
        if "float32" in case or kernel.name not in PRODUCTS | ATTENTION:
            assert not kernel.tensor_cores, kernel  # TF32 would lose the CPU's bits
        elif case in ("attention-256", "attention-latent", "attention-512"):
            assert kernel.tensor_cores, kernel  # the newer kinds need more rows than fit
        else:
            assert kernel.tensor_cores == NEWEST[capability], kernel
            assert kernel.is_pipelined, kernel
            assert not kernel.narrow_loads, kernel


def launched_kernels():
    os.environ["TRITON_INTERPRET"] = "0"
    functions = {x.kernel.fn for case in CASES for x in launches_of(case, 90)}
    return {(Path(x.__code__.co_filename).parts[-2:], x.__name__) for x in functions}


def test_every_kernel_has_a_case():
    """A kernel is a Triton function that asks for its program's id, itself or through another."""
    functions = {}
    for path in ROOT.glob("packages/*/src/**/*.py"):
        if "import triton" in (source := path.read_text()):
            for node in ast.parse(source).body:
                if isinstance(node, ast.FunctionDef) and node.decorator_list:
                    calls = (x.func for x in ast.walk(node) if isinstance(x, ast.Call))
                    names = {ast.unparse(call).split(".")[-1] for call in calls}
                    functions[path.parts[-2:], node.name] = names
    called = set().union(*functions.values())
    helpers = {key: names for key, names in functions.items() if key[1] in called}
    places = {"program_id"}
    while more := {name for (_, name), names in helpers.items() if names & places} - places:
        places |= more
    kernels = {key for key, names in functions.items() if key not in helpers and names & places}
    assert kernels == run_ranks(launched_kernels, 1, backend=None, timeout=200)[0]


def test_a_spill_is_a_fault_only_inside_a_loop():
    code = ["STL [R1], R2", "@P1 LDL.64 R2, [R1]", "HMMA.16816 R4", "LDG.E.U16 R3, [R6.64]"]
    code += ["@!P0 BRA 0x10", "LDL R2, [R1]", "LDG.E.U16 R3, [R6.64]"]
    lines = [f"  /*{16 * at:04x}*/  {text} ;" for at, text in enumerate([*code, "EXIT", "BRA 0x0"])]
    kernel = read_listing("add", "\n".join(["REG:255 STACK:8", *lines]), 100 << 10)
    assert kernel == ("add", 255, 100 << 10, 3, 1, "mma", False, 1)
    assert [len(faults(kernel, sm)) for sm in (80, 90)] == [2, 1]
