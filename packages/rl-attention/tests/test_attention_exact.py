"""Exact mode on one rank. Its bits under context parallelism are in test_attention_parallel."""

import pytest
import torch
from attention_reference import MASKS, assert_same_bits, bounds, differentiate, inputs

from rl_attention import attention
from rl_testing import run_ranks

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


def compare_thread_counts():
    for heads in [*HEADS, (3, 1, 64), (1, 1, 64)]:
        for dtype, mask in zip(DTYPES * 2, [MASKS[0], MASKS[0], MASKS[1], MASKS[2]], strict=True):
            tensors = inputs(LENGTHS, *heads, dtype=dtype)
            torch.set_num_threads(1)
            expected = exact(tensors, LENGTHS, **mask)
            for threads in (2, 3, 8):
                torch.set_num_threads(threads)
                assert_same_bits(exact(tensors, LENGTHS, **mask), expected, (heads, mask, threads))


def test_bits_ignore_the_thread_count():
    run_ranks(compare_thread_counts, 1, timeout=100)
