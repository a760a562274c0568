"""Some samples' distinct tokens, laid out for a model to read."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True, eq=False)
class Forest:
    """Samples with each shared token stored once, depth first. Made by `PrefixTrees.forest`.

    A *row* is a place in `tokens`. Every array is int64.

    Attributes:
        tokens: The distinct tokens.
        depths: Each row's position in its samples, for the rotary embedding.
        subtree_ends: One past the last row of each row's subtree. The query in row `j` sees the
            key in row `i` if `i <= j < subtree_ends[i]`.
        cu_seqlens: The first row of each tree, then the number of rows.
        paths: Each sample's rows, in the order that the samples were asked for, so that
            `tokens[paths[n]]` is the nth of them. The output in row `paths[n][p]` scores that
            sample's token `p + 1`.
    """

    tokens: np.ndarray
    depths: np.ndarray
    subtree_ends: np.ndarray
    cu_seqlens: np.ndarray
    paths: tuple[np.ndarray, ...]


def lay_out(samples: list[np.ndarray], shared: list[int], places: list[int]) -> Forest:
    """The forest of samples in dictionary order. Sample `n`'s path is `paths[places[n]]`."""
    size = sum(map(len, samples)) - sum(shared)
    tokens, depths, ends = (np.empty(size, np.int64) for _ in range(3))
    path = np.zeros(0, np.int64)
    start = 0
    roots = []
    paths = [path] * len(samples)
    for sample, common, place in zip(samples, shared, places, strict=True):
        # No later sample passes through the rows at which this one leaves the last.
        ends[path[common:]] = start
        if not common:
            roots.append(start)
        stop = start + len(sample) - common
        tokens[start:stop] = sample[common:]
        depths[start:stop] = np.arange(common, len(sample))
        paths[place] = path = np.concatenate([path[:common], np.arange(start, stop)])
        start = stop
    ends[path] = size
    return Forest(
        tokens=tokens,
        depths=depths,
        subtree_ends=ends,
        cu_seqlens=np.array([*roots, size], np.int64),
        paths=tuple(paths),
    )
