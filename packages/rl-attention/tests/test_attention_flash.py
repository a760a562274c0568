"""The FlashAttention back end: against the library on a GPU.

Elsewhere it meets only our own reading of the library's docstring. That checks how we cut and
order the calls, and says nothing of the library, so the README calls this back end untried.
"""

from itertools import pairwise

import pytest
import torch
from attention_reference import MASKS, assert_close, differentiate, inputs, oracle, shard

from rl_attention import _flash, attention

LENGTHS = [5, 0, 1, 150, 33]


def documented_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
):  # fmt: skip
    """`flash_attn_varlen_func` as its docstring defines it: masks align at the bottom right."""
    for x, edges, longest in ((q, cu_seqlens_q, max_seqlen_q), (k, cu_seqlens_k, max_seqlen_k)):
        assert (edges.dtype, edges[-1], edges.diff().max()) == (torch.int32, len(x), longest)
    left, right = window_size
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    outs = []
    for (a, b), (c, d) in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        ahead = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]
        hidden = (causal & (ahead > 0)) | ((left >= 0) & (ahead < -left))
        hidden |= (right >= 0) & (ahead > right)
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * softmax_scale
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outs.append(torch.einsum("hqk,khd->qhd", weights, v[c:d]))
    return torch.cat(outs)


def check_flash(dtype, device, mask):
    tensors = inputs(LENGTHS, dtype=dtype, device=device)
    expected = oracle(tensors, LENGTHS, **mask)
    # Pieces stored out of order give the spans that context parallelism does.
    for kind in ("contiguous", "backwards"):
        rows, edges, positions = shard(LENGTHS, kind, 1, 0, unit=16)
        moved = [x[rows] for x in tensors]
        got = differentiate(attention, moved, edges, positions=positions, backend="flash", **mask)
        assert_close(got, [x[rows] for x in expected], kind)


@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_our_calls_against_a_stand_in(mask, monkeypatch):
    monkeypatch.setattr(_flash, "_varlen_func", lambda: documented_varlen)
    monkeypatch.setattr(_flash.FlashBackend, "refusal", lambda *args: None)
    check_flash(torch.float32, "cpu", mask)


@pytest.mark.cuda
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_the_real_library(mask):
    pytest.importorskip("flash_attn")
    check_flash(torch.bfloat16, "cuda", mask)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(_flash, "_varlen_func", lambda: None)
    with pytest.raises(ValueError, match="flash-attn package cannot be imported"):
        attention(*inputs([2])[:3], [0, 2], backend="flash")
