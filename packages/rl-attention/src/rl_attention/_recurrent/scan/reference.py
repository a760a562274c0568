"""The scans as their papers write them, for one sequence. The kernels are tested against these."""

import torch
from torch import Tensor

from ..order import NORM_EPS


def gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    _, heads, value_dim = v.shape
    _, groups, key_dim = k.shape
    q, k = (x * (x.square().sum(2, keepdim=True) + NORM_EPS).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads // groups, 1) for x in (q, k))
    state = v.new_zeros(heads, key_dim, value_dim)
    outputs = []
    for t in range(len(v)):
        state = state * log_decay[t, :, None, None].exp()
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / key_dim**0.5)
    return torch.stack(outputs)


def mamba2(c: Tensor, b: Tensor, x: Tensor, log_decay: Tensor, dt: Tensor, skip: Tensor) -> Tensor:
    _, heads, head_dim = x.shape
    _, groups, state_dim = b.shape
    c, b = (each.repeat_interleave(heads // groups, 1) for each in (c, b))
    state = x.new_zeros(heads, state_dim, head_dim)
    outputs = []
    for t in range(len(x)):
        state = state * log_decay[t, :, None, None].exp()
        state = state + torch.einsum("h,hn,hp->hnp", dt[t], b[t], x[t])
        outputs.append(torch.einsum("hn,hnp->hp", c[t], state) + skip[t, :, None] * x[t])
    return torch.stack(outputs)
