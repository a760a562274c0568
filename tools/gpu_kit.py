"""Write the GPU kit: one small folder that makes `gpu-report.md` on a host with no network.

Usage: python tools/gpu_kit.py UV FOLDER. Our wheels come from dist/.
"""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from workspace import ROOT, name_of

MOST_BYTES = 40_000_000
PYTHON = "3.12"
# What a stock PyTorch host may lack. numba is not among them: with LLVM it is larger than the kit.
WHEELS = {
    *("megatron-core", "tomli-w", "psutil", "cloudpickle"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection"),
    *("pytest", "pluggy", "iniconfig", "pygments", "hypothesis", "sortedcontainers"),
}
# The kit has the checkout's layout, so that these run there unchanged.
FILES = [
    "LICENSE",
    "pyproject.toml",
    "packages/*/pyproject.toml",
    "packages/*/tests/*.py",
    "packages/*/benchmarks/*.py",
    "tools/gpu_report.py",
    "tools/tiny_inputs.py",
    "tools/workspace.py",
]


def download(uv: str, folder: Path) -> None:
    """The versions that the workspace pins, for the host's Python."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]
    pins = [pin for pin in settings["constraint-dependencies"] if name_of(pin) in WHEELS]
    # pip would judge a marker by its own Python. Of two pins, the later one is for the newer.
    newest = {name_of(pin): pin.partition(" ;")[0] for pin in pins}
    command = [uv, "tool", "run", "--quiet", "--no-config", "pip", "download", "--quiet"]
    command += [
        "--no-deps",
        "--only-binary=:all:",
        "--python-version",
        PYTHON,
        "--dest",
        str(folder),
    ]
    for glibc in (12, 17, 24, 28):  # pip matches each exactly
        command += ["--platform", f"manylinux_2_{glibc}_x86_64"]
    subprocess.run([*command, *newest.values()], check=True)


def main(uv: str, name: str) -> None:
    kit = Path(name)
    (kit / "wheels").mkdir(parents=True)
    for wheel in ROOT.glob("dist/*.whl"):
        shutil.copy(wheel, kit / "wheels")
    download(uv, kit / "wheels")
    for path in (path for pattern in FILES for path in ROOT.glob(pattern)):
        copy = kit / path.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    shutil.copy(ROOT / "tools" / "gpu_kit_run.py", kit / "run.py")
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    if size > MOST_BYTES:
        sys.exit(f"{kit} has {size / 1e6:.0f} MB, and may have {MOST_BYTES / 1e6:.0f}")
    print(
        f"wrote {kit} ({size / 1e6:.1f} MB). Copy it to the host, and run: python {kit.name}/run.py"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
