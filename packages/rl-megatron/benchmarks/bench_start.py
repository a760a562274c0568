"""How long `rl-megatron train` takes to finish a tiny model's first step, cold and warm."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TINY_INPUTS = Path(__file__).parents[3] / "tools" / "tiny_inputs.py"


def first_step(folder):
    """Seconds until that step's line."""
    command = [sys.executable, "-m", "rl_megatron", "train", "run.toml", "--overwrite"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(Path(folder, "kernels"))}
    started = time.perf_counter()
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as run:
        lines = [(time.perf_counter() - started, line) for line in run.stdout]
    if run.returncode:
        sys.exit(b"".join(line for _, line in lines).decode())
    return next(seconds for seconds, line in lines if line.startswith(b"step 1:"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--warm", type=int, default=2, help="starts, of which the best counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, TINY_INPUTS], cwd=folder, check=True, capture_output=True)
        cold = first_step(folder)
        warm = min(first_step(folder) for _ in range(options.warm))
    print(f"With no kernel in the cache: {cold:.1f} s. With them all: {warm:.1f} s.")


if __name__ == "__main__":
    main()
