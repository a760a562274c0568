"""Runs SGLang with a key from the environment. On its command line, any user could read it."""

import os
import runpy
import sys

if __name__ == "__main__":
    key = os.environ["RL_CLIENTS_API_KEY"]
    sys.argv += [f"--api-key={key}", f"--admin-api-key={key}"]
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
