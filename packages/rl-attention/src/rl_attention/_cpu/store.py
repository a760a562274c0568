"""Putting a step's keys and values into the cache, which takes torch several times as long."""

import ctypes

import torch
from torch import Tensor

from .._blocks import QueryBlocks
from .._runtime import jit, threads
from .._runtime.memory import claim, copy_bytes, get_int
from .job import describe

# A job. Then come, for the keys and again for the values: a head's bytes, and the source's and the
# target's address and strides.
_CLAIMED, _SHARE, _SLOTS, _PAGE_SIZE, _PAGE_GAP, _TOKENS, _HEADS, _COPIES = range(8)
_COPY_WORDS = 7
_LEAST_SHARE = 4  # tokens


def store(
    k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, blocks: QueryBlocks
) -> None:
    """Copies each token's `k` and `v` to the row of its slot."""
    # Threads gain most where the system has yet to supply the cache's memory.
    share = max(_LEAST_SHARE, -(-len(k) // torch.get_num_threads()))
    words = [0, share, slots.data_ptr(), blocks.page_size, blocks.page_gap, *k.shape[:2]]
    for source, target in ((k, keys), (v, values)):
        words += [source.shape[2] * source.itemsize, *describe(source)[:3], *describe(target)[:3]]
    threads.run(_store, (ctypes.c_int64 * len(words))(*words), -(-len(k) // share))


@jit.helper
def _store_token(job: int, token: int) -> None:
    slot = get_int(get_int(job, _SLOTS), token)
    row = slot + slot // get_int(job, _PAGE_SIZE) * get_int(job, _PAGE_GAP)
    for index in range(2):
        copy = job + 8 * (_COPIES + index * _COPY_WORDS)
        source = get_int(copy, 1) + token * get_int(copy, 2)
        target = get_int(copy, 4) + row * get_int(copy, 5)
        for head in range(get_int(job, _HEADS)):
            place = target + head * get_int(copy, 6)
            copy_bytes(place, source + head * get_int(copy, 3), get_int(copy, 0))


@jit.native_kernel
def _store(job: int) -> None:
    tokens = get_int(job, _TOKENS)
    share = get_int(job, _SHARE)
    while True:
        first = claim(job, _CLAIMED) * share
        if first >= tokens:
            return
        for token in range(first, min(first + share, tokens)):
            _store_token(job, token)
