"""Exact mode on one rank. Its bits under context parallelism are in test_attention_parallel."""

import os
import platform
import subprocess
import sys

import pytest
import torch
from attention_reference import MASKS, assert_same_bits, bounds, differentiate, inputs

from rl_attention import attention
from rl_attention._cpu import launch
from rl_attention._runtime import threads as runtime_threads

# Odd tails are where a product changes its block and scratch space loses its alignment.
LENGTHS = [5, 257, 1, 100, 263, 5, 3]
DTYPES = [torch.float32, torch.bfloat16]
HEADS = [(9, 3, 64), (3, 3, 16), (4, 2, 6)]


def exact(tensors, lengths, **mask):
    return differentiate(attention, tensors, bounds(lengths), exact_chunk=256, **mask)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask", MASKS, ids=str)
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_bits_ignore_other_samples_other_groups_strides_and_grad_mode(heads, mask, dtype):
    tensors = inputs(LENGTHS, *heads, dtype=dtype)
    whole = exact(tensors, LENGTHS, **mask)

    samples = zip(*(x.split(LENGTHS) for x in tensors), strict=True)
    alone = [exact(sample, [len(sample[0])], **mask) for sample in samples]
    assert_same_bits([torch.cat(parts) for parts in zip(*alone, strict=True)], whole)

    groups = zip(*(x.chunk(heads[1], 1) for x in tensors), strict=True)
    apart = [exact(group, LENGTHS, **mask) for group in groups]
    assert_same_bits([torch.cat(parts, 1) for parts in zip(*apart, strict=True)], whole)

    misaligned = [torch.nn.functional.pad(x, (3, 0))[..., 3:] for x in tensors]
    assert_same_bits(exact(misaligned, LENGTHS, **mask), whole)

    with torch.no_grad():
        scored = attention(*tensors[:3], bounds(LENGTHS), exact_chunk=256, **mask)
    assert_same_bits([scored], whole[:1])


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("heads", [*HEADS, (3, 1, 64), (1, 1, 64)], ids=str)
def test_bits_ignore_the_threads_and_the_size_of_their_tasks(heads, set_threads, monkeypatch):
    for dtype, mask in zip(DTYPES * 2, [MASKS[0], MASKS[0], MASKS[1], MASKS[2]], strict=True):
        tensors = inputs(LENGTHS, *heads, dtype=dtype)
        set_threads(1)
        expected = exact(tensors, LENGTHS, **mask)
        for threads, rows in ((2, 1000), (3, 50), (8, 7)):
            set_threads(threads)
            with monkeypatch.context() as patch:
                patch.setattr(launch, "TASK_ROWS", rows)
                if threads == 3:
                    patch.setattr(runtime_threads, "_parallel", None)
                assert_same_bits(exact(tensors, LENGTHS, **mask), expected, (mask, threads))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for AVX2")
def test_avx2_gives_the_same_bits(tmp_path):
    tensors, file = inputs(LENGTHS, 9, 3, 64), tmp_path / "tensors.pt"
    torch.save(tensors, file)
    script = f"""
import sys, torch, rl_attention
*qkv, d_out = torch.load(sys.argv[1])
out = rl_attention.attention(*(x.requires_grad_() for x in qkv), {bounds(LENGTHS).tolist()})
torch.save([out.detach(), *torch.autograd.grad(out, qkv, d_out)], sys.argv[1])
"""
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    subprocess.run([sys.executable, "-c", script, file], env=os.environ | target, check=True)
    assert_same_bits(torch.load(file), exact(tensors, LENGTHS))
