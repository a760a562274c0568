"""The slowest kernels to compile that a run needs late. As a program, it puts them in the cache."""

import gc

import torch

import rl_ppo_fused
from rl_attention import Packing, attention
from rl_detcollective import ExactSum


def load_late_kernels() -> None:
    """Attention, and then from the step's end backwards, so as to meet the run only once."""
    x, ids = torch.ones(2, 2), torch.zeros(2, dtype=torch.int64)
    heads = torch.ones(2, 1, 2, requires_grad=True)
    attention(heads, heads, heads, Packing(torch.tensor([0, 2]))).sum().backward()
    ExactSum((2, 2)).add(x).value()
    rl_ppo_fused.linear_log_probs(heads[:, 0], x, ids, entropy=True).log_probs.sum().backward()
    rl_ppo_fused.draw(x, ids, ids)
    rl_ppo_fused.gae(torch.zeros(1), torch.zeros(1), [1])


if __name__ == "__main__" and not torch.cuda.device_count():
    gc.disable()
    torch.set_num_threads(1)
    load_late_kernels()
