"""Write the GPU kit: one small folder that makes `gpu-report.md` on a host with no network.

Our wheels come from dist/.
"""

import argparse
import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

from workspace import ROOT, name_of

MOST_BYTES = 40_000_000
MOST_BYTES_WITH_NUMBA = 64 << 20
PYTHON = "3.12"
# What a stock PyTorch host may lack.
WHEELS = {
    *("megatron-core", "tomli-w", "psutil", "cloudpickle"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection"),
    *("pytest", "pluggy", "iniconfig", "pygments", "hypothesis", "sortedcontainers"),
}
# Even on a GPU, advantages take numba's kernels. LLVM alone would fill the kit, so these come only
# on request. NumPy is among them since numba refuses any that is newer than itself.
NUMBA = {"numba", "llvmlite", "numpy"}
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


def download(uv: str, names: set[str], folder: Path) -> None:
    """The versions that the workspace pins, for the host's Python."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]
    pins = [pin for pin in settings["constraint-dependencies"] if name_of(pin) in names]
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


def pack_numba(uv: str, archive: Path) -> None:
    """As one xz archive, which has under two thirds of the wheels' size."""
    filters: list[dict[str, int]] = [
        {"id": lzma.FILTER_X86},
        {"id": lzma.FILTER_LZMA2, "preset": 4},
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        download(uv, NUMBA, folder / "wheels")
        for wheel in folder.glob("wheels/*.whl"):
            with zipfile.ZipFile(wheel) as files:
                files.extractall(
                    folder / "all", [x for x in files.namelist() if "/tests/" not in x]
                )
        with lzma.open(archive, "w", filters=filters) as xz, tarfile.open(None, "w", xz) as tar:
            tar.add(folder / "all", ".")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uv")
    parser.add_argument("kit", type=Path)
    parser.add_argument("--numba", action="store_true", help="for a host that lacks it")
    options = parser.parse_args()
    uv = options.uv
    kit = options.kit
    (kit / "wheels").mkdir(parents=True)
    for wheel in ROOT.glob("dist/*.whl"):
        shutil.copy(wheel, kit / "wheels")
    download(uv, WHEELS, kit / "wheels")
    if options.numba:
        print("packing numba, which takes a minute or two", flush=True)
        pack_numba(uv, kit / "numba.tar.xz")
    for path in (path for pattern in FILES for path in ROOT.glob(pattern)):
        copy = kit / path.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    shutil.copy(ROOT / "tools" / "gpu_kit_run.py", kit / "run.py")
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    if size > (most := MOST_BYTES_WITH_NUMBA if options.numba else MOST_BYTES):
        sys.exit(f"{kit} has {size / 1e6:.0f} MB, and may have {most / 1e6:.0f}")
    print(
        f"wrote {kit} ({size / 1e6:.1f} MB). Copy it to the host, and run: python {kit.name}/run.py"
    )


if __name__ == "__main__":
    main()
