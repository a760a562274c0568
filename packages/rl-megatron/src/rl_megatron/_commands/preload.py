"""Imported once by the fork server, so that each rank starts with the slow work done."""

import importlib

import torch

import rl_ppo_fused
from rl_attention import Packing, attention
from rl_detcollective import ExactSum, matmul
from rl_megatron._dist.compiling import watch_compiler
from rl_megatron._dist.quiet import quiet_libraries
from rl_megatron._dist.startup import collecting_rarely, imports_are_done
from rl_megatron._model import kernels


def _load_kernels() -> None:
    """Otherwise each rank would load them, and on a new machine compile them, for itself."""
    x, ids = torch.ones(2, 2), torch.zeros(2, dtype=torch.int64)
    heads = torch.ones(2, 1, 2, requires_grad=True)
    attention(heads, heads, heads, Packing(torch.tensor([0, 2]))).sum().backward()
    rl_ppo_fused.linear_log_probs(heads[:, 0], x, ids, entropy=True).log_probs.sum().backward()
    rl_ppo_fused.draw(x, ids, ids)
    rl_ppo_fused.gae(torch.zeros(1), torch.zeros(1), [1])
    ExactSum((2, 2)).add(matmul(x, x)).value()
    kernels.normalize_backward(kernels.normalize(x, x[0], 1.0), x, x[0], 1.0)
    kernels.gate_backward(kernels.gate(x, "silu"), x, "silu")
    kernels.combine_backward(kernels.combine(x, x[:1], ids[None]), x, x[:1], ids[None])
    kernels.rotate(x[:, None], x)


quiet_libraries()
with collecting_rarely():
    importlib.import_module("rl_megatron._run.loop")
    imports_are_done()  # which also spares the ranks from copying these objects' pages
watch_compiler()
_threads = torch.get_num_threads()
torch.set_num_threads(1)  # a fork would lose any others
_load_kernels()
torch.set_num_threads(_threads)
