"""Runs SGLang with a key from the environment. On its command line, any user could read it."""

import os
import runpy
import subprocess
import sys

if __name__ == "__main__":
    key = os.environ["RL_CLIENTS_API_KEY"]
    sys.argv += [f"--api-key={key}", f"--admin-api-key={key}"]
    if "NCCL_CUMEM_ENABLE" in os.environ:  # Else SGLang chooses it later.
        # No route states its NCCL, but /server_info repeats this flag. Another process finds it
        # out, so that SGLang is still the first to import torch here.
        labels = subprocess.check_output([sys.executable, "-P", "-m", "rl_clients_nccl"], text=True)
        sys.argv.insert(1, f"--extra-metric-labels={labels.strip()}")
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
