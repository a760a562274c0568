"""What decoding adds: steps that are refilled, and one long sequence on several threads."""

from random import Random

import numpy as np
import pytest
import torch
from attention_reference import assert_same_bits, inputs

from rl_attention import CacheStep, KVCache, attention, cached_attention


@pytest.fixture(autouse=True)
def restored_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("seed", range(12))
def test_a_refilled_step_has_the_bits_of_the_whole_samples(seed):
    random = Random(seed)
    dtype = (torch.float32, torch.bfloat16)[seed % 2]
    heads = random.choice([(9, 3, 64), (4, 1, 32), (5, 1, 96), (8, 1, 32), (2, 2, 64), (4, 2, 12)])
    window = random.choice([None, 5, 40])
    samples = [inputs([90], *heads, dtype=dtype, seed=seed + at)[:3] for at in range(3)]
    expected = [attention(*qkv, [0, 90], window=window, exact_chunk=256) for qkv in samples]
    cache = KVCache(1, 19, 16, *heads[1:], dtype=dtype)
    cache.memory.fill_(torch.nan)
    tables = np.array(random.sample(range(18), 18)).reshape(3, 6)
    step = CacheStep.refillable(24, 6, 16, spare_page=18)
    done = np.zeros(3, int)
    while done.min() < 90:
        counts = np.minimum([random.choice([0, 1, 1, 1, 2, 8]) for _ in samples], 90 - done)
        rows = [slice(start, start + count) for start, count in zip(done, counts, strict=True)]
        padding = [x[: 24 - counts.sum()] for x in samples[0]]
        pieces = [[x[some] for x in qkv] for qkv, some in zip(samples, rows, strict=True)]
        step.refill(tables, done, counts)
        q, k, v = map(torch.cat, zip(*pieces, padding, strict=True))
        out = cached_attention(q, k, v, cache, 0, step, window=window)
        wanted = torch.cat([x[some] for x, some in zip(expected, rows, strict=True)])
        assert_same_bits([out[: counts.sum()]], [wanted])
        assert out.isfinite().all()
        done += counts


def test_padding_of_more_rows_than_a_page_reads_no_slot_that_two_rows_write():
    q, k, v = inputs([40], 4, 2, 32)[:3]
    cache = KVCache(1, 3, 16, 2, 32)
    step = CacheStep.refillable(40, 2, 16, spare_page=2)
    expected = cached_attention(q, k, v, cache, 0, step).clone()
    k, v = k.detach().clone(), v.detach().clone()
    k[15:] = v[15:] = 9  # whichever of these rows wins a slot, no result may show it
    assert_same_bits([cached_attention(q, k, v, cache, 0, step)], [expected])


@pytest.mark.parametrize(
    ("heads", "window", "dtype"),
    [
        ((3, 1, 32), None, torch.float32),
        ((4, 2, 32), 1100, torch.bfloat16),
        ((2, 1, 8), 700, torch.float32),
    ],
)
def test_threads_that_share_a_long_sequence_give_the_bits_of_one(heads, window, dtype):
    length = 2100  # five parts
    q, k, v = inputs([length], *heads, dtype=dtype)[:3]
    options = {"window": window, "sinks": torch.linspace(-1, 6, heads[0])}
    torch.set_num_threads(1)
    expected = attention(q, k, v, [0, length], **options)
    pages = -(-length // 16)
    table = [Random(0).sample(range(pages), pages)]
    cache = KVCache(1, pages + 1, 16, *heads[1:], dtype=dtype)
    cached_attention(q, k, v, cache, 0, CacheStep(table, [0], [length], 16), **options)
    for threads in (2, 3, 8):
        torch.set_num_threads(threads)
        step = CacheStep.refillable(4, pages, 16, pages)
        for start, count in ((3, 1), (510, 4), (1023, 2), (1536, 1), (length - 4, 4)):
            step.refill(table, [start], [count])
            rows = slice(start, start + 4)
            out = cached_attention(q[rows], k[rows], v[rows], cache, 0, step, **options)
            assert_same_bits([out[:count]], [expected[start : start + count]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 1]], [0], [5]), "room for 4 tokens"),
        (([[0, 1, 2]], [32], [1]), "at most 2 pages"),
        (([[0, 1]] * 7, [0] * 7, [0] * 7), "room for 4 tokens"),
        (([[3]], [0], [1]), "before the spare page, 3"),
        (([[0], [0]], [3, 3], [1, 1]), "the same slot"),
    ],
)
def test_a_refill_that_does_not_fit_names_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        CacheStep.refillable(4, 2, 16, 3).refill(*arguments)
    with pytest.raises(ValueError, match="only a step from"):
        CacheStep([[0]], [0], [1], 16).refill(*arguments)
