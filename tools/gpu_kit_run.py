"""Measure Lockstep on this host's GPU, into gpu-report.md. `--help` lists the options.

It installs nothing, and needs no network. The kit's wheels are unpacked into a temporary folder.
"""

import importlib.metadata
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

KIT = Path(__file__).resolve().parent
NUMBA = KIT / "numba.tar.xz"
HOSTS_OWN = "torch", "triton", "numpy", "safetensors", "transformers"


def is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def main() -> int:
    if missing := [name for name in HOSTS_OWN if not is_installed(name)]:
        sys.exit(f"the kit needs a Python that has {', '.join(missing)}; this is {sys.executable}")
    if not is_installed("numba") and not (NUMBA.exists() and sys.version_info[:2] == (3, 12)):
        sys.exit(
            f"{sys.executable} has no numba. Install it, or run with Python 3.12 a kit that was "
            "written by: make gpu-kit ARGS=--numba"
        )
    with tempfile.TemporaryDirectory(prefix="lockstep-kit-") as folder:
        if not is_installed("numba"):
            with tarfile.open(NUMBA) as archive:
                archive.extractall(folder, filter="data")
        for wheel in sorted(KIT.glob("wheels/*.whl")):
            name = wheel.name.partition("-")[0]
            # Ours are the subject, and they need this Megatron. For the rest, the host's will do.
            if name.startswith(("rl_", "megatron")) or not is_installed(name):
                if "-cp312-cp312-" in wheel.name and sys.version_info[:2] != (3, 12):
                    sys.exit(f"the kit's {name} is for Python 3.12; use that, or install {name}")
                with zipfile.ZipFile(wheel) as files:
                    files.extractall(folder)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        command = [sys.executable, str(KIT / "tools" / "gpu_report.py"), *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}).returncode


if __name__ == "__main__":
    sys.exit(main())
