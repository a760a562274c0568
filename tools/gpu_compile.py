"""Compile the Triton kernels for GPUs that need not be here, and say what their machine code does.

It uses the assembler and the disassembler that come with Triton.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple
from unittest import mock

from gpu_cases import CASES

# What one program may have. sm86 and sm89 take sm80's tiles, and have the least.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10}
# Each generation's own tensor-core instruction, and the older one that all of them have.
_TENSOR_CORES = {"UTCHMMA": "tcgen05", "HGMMA": "wgmma", "HMMA": "mma"}


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Compiled(NamedTuple):
    name: str
    registers: int
    shared_bytes: int
    spills: int  # instructions that load or store a spilled register
    spills_in_loops: int
    tensor_cores: str  # the newest kind that it uses, or ""
    is_pipelined: bool  # whether it loads its next tiles while it computes
    narrow_loads: int  # instructions in loops that load a single 16-bit number


def launches_of(case: str, capability: int) -> list[Launch]:
    """What the case launches. None of it runs."""
    import triton

    launches = []

    def note(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
        launches.append(Launch(kernel, arguments, options))

    with (
        mock.patch.object(triton.JITFunction, "run", note),
        mock.patch("rl_attention._gpu.launch.generation", return_value=capability // 10),
        mock.patch("rl_detcollective._matmul.cuda.generation", return_value=capability // 10),
    ):
        CASES[case]()
    return launches


def compile_launch(launch: Launch, capability: int) -> Compiled:
    """Specialised as Triton does it at a launch, on alignments and on arguments that are 1."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    kernel, arguments, given = launch
    target = GPUTarget("cuda", capability, 32)
    backend = triton.compiler.make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, given, *bind(*arguments, **given))
    binary = triton.compile(triton.compiler.ASTSource(kernel, *source), target, vars(options))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return read_listing(kernel.__name__, listing, binary.metadata.shared)


def read_listing(name: str, listing: str, shared_bytes: int) -> Compiled:
    lines = re.findall(r"(?m)^\s+/\*([0-9a-f]+)\*/\s+(?:@\S+\s+)?(\w+)([^;]*);", listing)
    code = [(int(address, 16), operation, rest) for address, operation, rest in lines]
    operations = {operation for _, operation, _ in code}
    # A loop is a branch backwards. Those after the last exit only come back from a rare path.
    end = max(at for at, operation, _ in code if operation == "EXIT")
    branches = [(int(rest.split("0x")[-1], 16), at) for at, x, rest in code if x == "BRA"]
    loops = [(first, last) for first, last in branches if first < last < end]
    spills = [at for at, operation, _ in code if operation in ("LDL", "STL")]
    narrow = [at for at, operation, rest in code if operation == "LDG" and ".U16" in rest]

    def in_loops(places: list[int]) -> int:
        return sum(any(first <= at <= last for first, last in loops) for at in places)

    return Compiled(
        name,
        int(re.findall(r"REG:(\d+)", listing)[0]),
        shared_bytes,
        len(spills),
        in_loops(spills),
        next((kind for operation, kind in _TENSOR_CORES.items() if operation in operations), ""),
        "LDGSTS" in operations,
        in_loops(narrow),
    )


def faults(kernel: Compiled, capability: int) -> list[str]:
    found = []
    if kernel.spills_in_loops:
        found.append(f"{kernel.name} has {kernel.spills_in_loops} spills in its loops")
    if kernel.shared_bytes > SHARED_BYTES[capability]:
        found.append(f"{kernel.name} needs {kernel.shared_bytes} bytes of shared memory")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--sm", type=int, nargs="+", choices=SHARED_BYTES, default=[90])
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    columns = "case", "sm", "kernel", "registers", "KiB", "spills", "in loops", "tensor cores"
    print("|", " | ".join((*columns, "prefetch", "narrow loads")), "|")
    print("| --- " * 10 + "|")
    failed = False
    for case in options.cases or CASES:
        for capability in options.sm:
            for launch in launches_of(case, capability):
                x = compile_launch(launch, capability)
                failed |= bool(faults(x, capability))
                cells = case, capability, x.name, x.registers, x.shared_bytes >> 10, *x[3:]
                print("|", " | ".join(map(str, cells)), "|", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
