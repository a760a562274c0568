"""The order of one output's additions, as a table that the CPU kernels walk.

A step continues a chain of fused multiply-adds over a stretch of K. A chain that is interrupted,
or that waits for its neighbour in the tree, is kept in a slot of a small stack. Storing a float32
loses nothing, so where the steps are cut changes the speed and no bit.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

# Steps are cut at multiples of this from their start, so that whole vectors stay whole.
GRAIN = 32


class ChainStep(NamedTuple):
    first: int
    length: int
    slot: int
    resumes: bool  # starts from the slot's value, not from zero
    merges: int  # then adds this many of the slots below, nearest first
    finishes: bool  # and the result is an output, or a term of a sum
    offset: int = 0  # where it lies in its group: the steps whose operands are packed together


def of_leaves(inner: int, leaves: int, parts: int) -> Iterator[ChainStep]:
    """Like a binary counter, each leaf merges with the finished subtrees of its own size."""
    length = inner // (leaves * parts)
    for leaf, part in itertools.product(range(leaves), range(parts)):
        slot = leaf.bit_count()
        is_last = leaf == leaves - 1
        merges = slot if is_last else (leaf ^ (leaf + 1)).bit_length() - 1
        ends = part == parts - 1
        first = (part * leaves + leaf) * length
        yield ChainStep(first, length, slot, part > 0, merges if ends else 0, ends and is_last)


def of_chunks(bounds: Sequence[int]) -> Iterator[ChainStep]:
    for first, end in itertools.pairwise(bounds):
        if end > first:
            yield ChainStep(first, end - first, 0, False, 0, True)


def table(steps: Sequence[ChainStep], most: int) -> np.ndarray:
    """The steps, cut and gathered into groups of at most `most` along K, one row each."""
    rows = []
    offset = 0
    for step in steps:
        pieces = -(-step.length // most)
        size = -(-step.length // (pieces * GRAIN)) * GRAIN
        for done in range(0, step.length, size):
            length = min(size, step.length - done)
            offset = offset if offset + length <= most else 0
            piece = step._replace(first=step.first + done, length=length, offset=offset)
            if done:
                piece = piece._replace(resumes=True)
            if done + length < step.length:
                piece = piece._replace(merges=0, finishes=False)
            rows.append(piece)
            offset += length + length % 2  # so that no pair of k lies in two steps
    return np.array(rows, np.int64)
