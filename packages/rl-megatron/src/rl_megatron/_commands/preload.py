"""Imported once by the fork server, so that each rank starts with the slow work done."""

import importlib

import torch

from rl_detcollective import matmul
from rl_megatron._dist import second_compiler
from rl_megatron._dist.compile_ahead import load_late_kernels
from rl_megatron._dist.compiling import watch_compiler
from rl_megatron._dist.quiet import quiet_libraries
from rl_megatron._dist.startup import collecting_rarely, imports_are_done
from rl_megatron._model import kernels


def _load_kernels() -> None:
    """Otherwise each rank would load them, and on a new machine compile them, for itself."""
    x, ids = torch.ones(2, 2), torch.zeros(2, dtype=torch.int64)
    matmul(x, x)
    kernels.normalize_backward(kernels.normalize(x, x[0], 1.0), x, x[0], 1.0)
    kernels.gate_backward(kernels.gate(x, "silu"), x, "silu")
    kernels.combine_backward(kernels.combine(x, x[:1], ids[None]), x, x[:1], ids[None])
    kernels.rotate(x[:, None], x)
    load_late_kernels()


quiet_libraries()
with collecting_rarely():
    importlib.import_module("rl_megatron._run.loop")
    # Every rank reads a config, and the first of any kind takes two seconds of imports.
    importlib.import_module("transformers").AutoConfig.for_model("llama")
    imports_are_done()  # which also spares the ranks from copying these objects' pages
watch_compiler()
_threads = torch.get_num_threads()
torch.set_num_threads(1)  # a fork would lose any others
_load_kernels()
second_compiler.end()  # the fork server would warn of a child that it does not know
torch.set_num_threads(_threads)
