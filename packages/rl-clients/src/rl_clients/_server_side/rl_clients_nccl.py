"""What two processes must have in common to meet over NCCL. As a program, it prints that as JSON.

Both sides use it, so it imports nothing of rl-clients.
"""

import ctypes
import json
import os

import torch


def nccl_settings() -> dict[str, str]:
    # torch states the version that it was built with, which need not be the one that it loaded.
    get_version = getattr(ctypes.CDLL(torch._C.__file__), "ncclGetVersion", None)
    code = ctypes.c_int()
    if get_version is None or get_version(ctypes.byref(code)):
        return {}
    return {
        "nccl_version": f"{code.value // 10_000}.{code.value // 100 % 100}.{code.value % 100}",
        # Left to itself, NCCL turns it on wherever the driver allows.
        "nccl_cumem": os.environ.get("NCCL_CUMEM_ENABLE", "1"),
    }


if __name__ == "__main__":
    print(json.dumps(nccl_settings()))
