"""A dense float64 oracle, token layouts and trees, written apart from the package."""

from functools import partial
from itertools import accumulate

import torch

import rl_testing
from rl_attention import CacheStep, KVCache, cached_attention

# The same preload throughout, so that the fork server starts once.
run_ranks = partial(rl_testing.run_ranks, preload=["rl_attention._cpu.launch"])

# The largest error, as a share of the largest value (or of 1, if that is larger).
TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
MASKS = [
    {"causal": True},
    {"causal": False},
    {"causal": True, "window": 19},
    {"causal": False, "window": 19},
]


def bounds(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def inputs(lengths, heads=4, groups=2, head_dim=16, dtype=torch.float32, seed=0, device="cpu"):
    """q, k, v and the output's gradient."""
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(sum(lengths), count, head_dim, generator=generator).to(device, dtype)
        for count in (heads, groups, groups, heads)
    ]


def dense(q, k, v, lengths, causal=True, window=None, scale=None):
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths, dtype=torch.long))
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    visible = sample[:, None] == sample
    if causal:
        visible &= distance >= 0
    if window is not None:
        visible &= distance.abs() < window
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    weights = scores.masked_fill(~visible.to(q.device), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v)


def differentiate(function, tensors, *args, **options):
    """The output, dq, dk and dv."""
    *qkv, d_out = tensors
    qkv = [x.detach().requires_grad_() for x in qkv]
    out = function(*qkv, *args, **options)
    return [out.detach(), *torch.autograd.grad(out, qkv, d_out)]


def oracle(tensors, lengths, **options):
    return differentiate(dense, [x.double() for x in tensors], lengths, **options)


def assert_close(got, expected, label=""):
    for name, (a, b) in enumerate(zip(got, expected, strict=True)):
        assert a.shape == b.shape, (name, label)
        if b.numel():
            error = (a.double() - b).abs().max() / b.abs().max().clamp(min=1)
            assert error <= TOLERANCE[a.dtype], (name, float(error), label)


def assert_same_bits(got, expected, label=""):
    for index, (a, b) in enumerate(zip(got, expected, strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), (index, label)
        as_bytes = [x.flatten().clone().view(torch.uint8) for x in (a, b)]
        assert torch.equal(*as_bytes), (index, label)


def shard(lengths, kind, size, rank, unit=1):
    """One rank's rows of the whole batch, its boundaries and its positions.

    Samples are cut at multiples of `unit`, with no padding.
    """
    rows, counts, positions = [], [], []
    for first, length in zip(accumulate([0, *lengths]), lengths, strict=False):
        units = -(-length // unit)
        pieces, owned = {
            "zigzag": (2 * size, [rank, 2 * size - 1 - rank]),
            "contiguous": (size, [rank]),
            "backwards": (units, list(range(rank, units, size))[::-1]),
            "last rank only": (1, [0] if rank == size - 1 else []),
        }[kind]
        step = -(-units // max(pieces, 1)) * unit
        own = [p for piece in owned for p in range(piece * step, min(length, (piece + 1) * step))]
        rows += [first + p for p in own]
        positions += own
        counts.append(len(own))
    as_tensor = lambda values: torch.tensor(values, dtype=torch.long)  # noqa: E731
    return as_tensor(rows), bounds(counts), as_tensor(positions)


def subtree_ends_of(parents):
    """For tokens in depth-first order, each with its parent's index or -1."""
    ends = list(range(1, len(parents) + 1))
    for token in reversed(range(len(parents))):
        if parents[token] >= 0:
            ends[parents[token]] = max(ends[parents[token]], ends[token])
    return ends


def merge(samples):
    """The forest of these lists of ids: its `subtree_ends`, and each sample's tokens in it."""
    prefixes = sorted({tuple(ids[: stop + 1]) for ids in samples for stop in range(len(ids))})
    index = {prefix: token for token, prefix in enumerate(prefixes)}
    ends = subtree_ends_of([index.get(prefix[:-1], -1) for prefix in prefixes])
    return ends, [[index[tuple(ids[: stop + 1])] for stop in range(len(ids))] for ids in samples]


def random_samples(random, count, longest):
    """Each continues some prefix of an earlier one, perhaps an empty one."""
    samples = [[]]
    for mark in random.sample(range(count), count):
        earlier = random.choice(samples)
        prefix = earlier[: random.randint(0, len(earlier))]
        samples.append(prefix + [mark] * random.randint(1, longest))
    return samples[1:]


class Trees:
    """A batch of forests, and the plain samples that they stand for."""

    def __init__(self, *forests):
        self.ends, self.lengths, self.paths = [], [], []
        for ends, paths in map(merge, forests):
            self.paths += [[len(self.ends) + token for token in path] for path in paths]
            self.ends += ends
            self.lengths.append(len(ends))
        self.rows = torch.tensor([token for path in self.paths for token in path])
        self.sample_lengths = [len(path) for path in self.paths]

    def oracle(self, tensors, **options):
        """Each sample by itself in float64. A shared token's output is taken from one of them."""

        def sample_by_sample(q, k, v):
            out = torch.zeros_like(q)
            for path in self.paths:
                out[path] = dense(q[path], k[path], v[path], [len(path)], **options)
            return out

        return differentiate(sample_by_sample, [x.double() for x in tensors])


def generate(q, k, v, lengths, random, page_size=16, backend=None, **options):
    """The samples' outputs through a cache of NaN, in random pieces and single tokens."""
    needs = [-(-length // page_size) for length in lengths]
    free = random.sample(range(sum(needs) + 3), sum(needs))
    tables = [free[stop - need : stop] for need, stop in zip(needs, accumulate(needs), strict=True)]
    shape = 2, sum(needs) + 3, page_size, *k.shape[1:]
    cache = KVCache(*shape, dtype=q.dtype, device=q.device, backend=backend)
    cache._memory.fill_(torch.nan)
    out, done, firsts = torch.full_like(q, torch.nan), [0] * len(lengths), bounds(lengths).tolist()
    while done != lengths:
        live = random.sample(range(len(lengths)), len(lengths))
        counts = [min(lengths[i] - done[i], random.choice([0, 1, 1, 7, 40, 90])) for i in live]
        rows = [
            firsts[i] + done[i] + j for i, n in zip(live, counts, strict=True) for j in range(n)
        ]
        starts = [done[i] for i in live]
        step = CacheStep([tables[i] for i in live], starts, counts, page_size, q.device)
        views = torch.cat([q, k, v], 1)[rows].split([x.shape[1] for x in (q, k, v)], 1)
        out[rows] = cached_attention(*views, cache, 1, step, **options)
        for i, count in zip(live, counts, strict=True):
            done[i] += count
    return out
