"""The FlashAttention back ends: against the libraries on a GPU.

Elsewhere they meet only our own reading of the docstrings. That checks how we cut and order the
calls, and says nothing of the libraries, so the manual calls these back ends untried.
"""

from itertools import pairwise

import pytest
import torch
from attention_reference import MASKS, assert_close, differentiate, inputs, oracle, shard
from torch.utils.checkpoint import checkpoint

from rl_attention import _flash, _registry, _trial, attention, select_backend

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


def check_flash(dtype, device, mask, backend="flash"):
    tensors = inputs(LENGTHS, dtype=dtype, device=device)
    expected = oracle(tensors, LENGTHS, **mask)
    # Pieces stored out of order give the spans that context parallelism does.
    for kind in ("contiguous", "backwards"):
        rows, edges, positions = shard(LENGTHS, kind, 1, 0, unit=16)
        moved = [x[rows] for x in tensors]
        got = differentiate(attention, moved, edges, positions=positions, backend=backend, **mask)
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


@pytest.fixture
def torch_s_operator():
    """Gives a CPU the operator, so that torch checks our arguments against its real schema."""

    def forward(*arguments, scale=None, window_size_left=None, window_size_right=None):
        *arguments, dropout, causal, _ = arguments
        window = [-1 if x is None else x for x in (window_size_left, window_size_right)]
        out = documented_varlen(*arguments, dropout, scale, causal, window)
        return out, *(torch.empty(0) for _ in range(4))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "AutogradCPU")
        yield


@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_our_calls_of_torch_s_operator(mask, torch_s_operator, monkeypatch):
    monkeypatch.setattr(_flash.FlashBackend, "refusal", lambda *args: None)
    check_flash(torch.float32, "cpu", mask, "varlen")


@pytest.mark.cuda
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_torch_s_real_kernels(mask):
    check_flash(torch.bfloat16, "cuda", mask, "varlen")
    assert select_backend(torch.zeros(1, 1, 128, dtype=torch.bfloat16).cuda()).name == "varlen"


def changed(**changes):
    return lambda *args, **options: documented_varlen(*args, **options | changes)


def without_gradient_of_v(q, k, v, *args, **options):
    return documented_varlen(q, k, v.detach() + 0 * v, *args, **options)


def broken(*args, **options):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("library", "complaint"),
    [
        (documented_varlen, None),
        (changed(window_size=(-1, -1)), "differ"),
        (changed(causal=True), "differ"),
        (changed(softmax_scale=64**-0.5), "differ"),
        (without_gradient_of_v, "differ"),
        (lambda *args, **options: documented_varlen(*args, **options) * torch.nan, "differ"),
        (broken, "no kernel image"),
    ],
)
def test_a_library_is_the_default_only_if_it_agrees_with_ours(
    library, complaint, monkeypatch, caplog
):
    flash, ours = _flash.FlashBackend(), _registry.BACKENDS["numba"]
    monkeypatch.setattr(_flash, "_varlen_func", lambda: library)
    monkeypatch.setattr(flash, "refusal", lambda *args: None)
    monkeypatch.setattr(_registry, "_TRITON", ours)
    monkeypatch.setitem(_registry._BY_DEVICE, "cpu", [flash, ours])
    q = torch.ones(3, 2, 64, dtype=torch.bfloat16, requires_grad=True)
    random_state = torch.get_rng_state()

    # The trial runs inside the first call, and must not disturb it.
    checkpoint(attention, q, q, q, [0, 3], use_reentrant=False).sum().backward()
    assert select_backend(q) is (ours if complaint else flash)
    assert [complaint in message for message in caplog.messages] == [True] * bool(complaint)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert select_backend(q, exact=True) is ours
    _trial.agrees.cache_clear()
    with torch.inference_mode():
        assert select_backend(q) is (ours if complaint else flash)


def test_a_variable_names_the_back_end_of_plain_calls(monkeypatch):
    q = torch.zeros(1, 1, 8)
    monkeypatch.setenv("RL_ATTENTION_BACKEND", "sdpa")
    assert select_backend(q).name == "sdpa"
    assert select_backend(q, "numba").name == select_backend(q, exact=True).name == "numba"
    for name in ("varlen", "fastest"):
        monkeypatch.setenv("RL_ATTENTION_BACKEND", name)
        with pytest.raises(ValueError, match=f"RL_ATTENTION_BACKEND: .*{name}"):
            select_backend(q)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(_flash, "_varlen_func", lambda: None)
    with pytest.raises(ValueError, match="flash-attn package cannot be imported"):
        attention(*inputs([2])[:3], [0, 2], backend="flash")
