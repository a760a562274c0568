"""The paged KV cache, against whole samples."""

from random import Random

import pytest
import torch
from attention_reference import assert_close, assert_same_bits, bounds, dense, generate, inputs

from rl_attention import CacheStep, KVCache, attention, cached_attention


@pytest.mark.parametrize("seed", range(30))
def test_any_pieces_have_the_bits_of_the_whole_sample(seed):
    random = Random(seed)
    lengths = [random.choice([0, 1, 16, 17, 64, 130, 301]) for _ in range(random.randint(1, 4))]
    heads = random.choice([(1, 1, 5), (9, 3, 64), (8, 1, 24), (4, 2, 128)])
    dtype = random.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    options = {"window": random.choice([None, 1, 20, 70]), "scale": random.choice([None, -0.1])}
    qkv = inputs(lengths, *heads, dtype=dtype, seed=seed)[:3]
    got = generate(*qkv, lengths, random, random.choice([16, 16, 1, 5, 256]), **options)
    assert_same_bits([got], [attention(*qkv, bounds(lengths), exact_chunk=256, **options)])
    assert_close([got], [dense(*(x.double() for x in qkv), lengths, **options)])


@pytest.mark.parametrize("window", [None, 3, 600])
def test_keys_in_several_parts_have_the_same_bits_in_any_pieces(window):
    lengths = [513, 1100]  # a part has 512 keys
    qkv = inputs(lengths, 2, 1, 8)[:3]
    got = generate(*qkv, lengths, Random(0), window=window)
    assert_same_bits([got], [attention(*qkv, bounds(lengths), window=window)])
    assert_close([got], [dense(*(x.double() for x in qkv), lengths, window=window)])


def test_sequences_share_pages_written_in_the_same_call_and_fork_by_copying():
    layers = [inputs([41], seed=layer)[:3] for layer in range(2)]
    cache = KVCache(2, 8, 16, 2, 16)
    assert cache.nbytes == 2 * 2 * 8 * 16 * 2 * 16 * 4

    def check(rows, *sequences):
        with torch.inference_mode():
            step = CacheStep(*sequences, 16, "cpu")
            for layer, qkv in enumerate(layers):
                got = cached_attention(*(x[rows] for x in qkv), cache, layer, step)
                assert_same_bits([got], [attention(*qkv, [0, 41])[rows]])

    # The reader comes before the writer.
    check([*range(32, 40), *range(35)], [[5, 2, 7], [5, 2, 0]], [32, 0], [8, 35])
    cache.copy_pages([7, 0], [0, 7])
    cache.copy_pages([], [])
    check([40, 35], [[5, 2, 0], [5, 2, 7]], [40, 35], [1, 1])
    check([], [], [], [])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[0]], [0, 0], [1]), ValueError, "there are 1, 2 and 1"),
        (([[0], [1]], [0, 16], [1, 1]), ValueError, "sequence 1 reaches position 16.*only 1 pages"),
        (([[-1]], [0], [1]), ValueError, "negative"),
        (([[0]], [-1], [1]), ValueError, "negative"),
        (([[2**40]], [0], [1]), ValueError, "limit"),
        (([[0.5]], [0], [1]), TypeError, "page_tables must hold integers"),
        (([[0], [0]], [3, 3], [1, 1]), ValueError, "the same slot"),
    ],
)
def test_a_bad_step_names_its_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        CacheStep(*arguments, 16, "cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": CacheStep([[0]], [0], [2], 16)}, "add up to 2 and q has 3 tokens"),
        ({"step": CacheStep([[4]], [0], [3], 16)}, "up to number 4, but the cache has 4 pages"),
        ({"step": CacheStep([[0]], [0], [3], 8)}, "pages of 8"),
        ({"step": CacheStep([[0]], [0], [3], 16, "meta")}, "the step on meta"),
        ({"layer": -1}, "layer -1 is not one of the cache's 1"),
        ({"cache": KVCache(1, 4, 16, 1, 16)}, r"holds \[1, 16\] .* k has \[2, 16\]"),
        ({"cache": KVCache(1, 4, 16, 2, 16, dtype=torch.bfloat16)}, "of torch.bfloat16"),
        ({"window": 0}, "window must be at least 1"),
    ],
)
def test_a_bad_call_names_its_cause(change, message):
    good = {"cache": KVCache(1, 4, 16, 2, 16), "layer": 0, "step": CacheStep([[0]], [0], [3], 16)}
    with pytest.raises(ValueError, match=message):
        cached_attention(*inputs([3])[:3], **{**good, **change})


def test_a_bad_cache_or_copy_names_its_cause():
    with pytest.raises(ValueError, match="pages must be at least 1"):
        KVCache(1, 0, 16, 2, 16)
    with pytest.raises(TypeError, match="dtype must be"):
        KVCache(1, 4, 16, 2, 16, dtype=torch.int8)
    cache = KVCache(1, 4, 16, 2, 16)
    with pytest.raises(ValueError, match="outside the cache's 0 to 3"):
        cache.copy_pages([0], [4])
    with pytest.raises(ValueError, match="no target twice"):
        cache.copy_pages([0, 1], [2, 2])
