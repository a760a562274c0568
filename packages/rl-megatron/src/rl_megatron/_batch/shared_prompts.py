"""Samples of one prompt have the same hidden states over it, so a micro-batch computes them once.

Only attention sees each sample whole: it repeats the prompt's queries, keys and values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rl_megatron._data.sample import Sample, plain


class Sharing(NamedTuple):
    """Between whole samples laid end to end and their distinct tokens."""

    distinct: Tensor  # the place of each distinct token among the whole samples'
    repeat: Tensor  # the place of each of the whole samples' tokens among the distinct ones


def find_sharing(samples: Sequence[Sample], device: torch.device) -> Sharing | None:
    rows = torch.arange(sum(len(sample.tokens) for sample in samples))
    first_seen, start = rows.clone(), 0
    starts: dict[tuple[int, ...], int] = {}
    for sample in samples:
        prompt = _prompt(sample)
        first = starts.setdefault(prompt, start)
        first_seen[start : start + len(prompt)] = rows[first : first + len(prompt)]
        start += len(sample.tokens)
    if len(starts) == len(samples):
        return None
    return Sharing(*(index.to(device) for index in first_seen.unique(return_inverse=True)))


def bundle(samples: Sequence[Sample], indices: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Split `indices` into runs that share a prompt and fit in one micro-batch."""
    bundles: list[list[int]] = []
    open_bundles: dict[tuple[int, ...], tuple[list[int], int]] = {}
    for index in indices:
        prompt, length = _prompt(samples[index]), len(samples[index].tokens)
        members, tokens = open_bundles.get(prompt, ([], max_tokens))
        if tokens + length > max_tokens:
            members, tokens = [], 0
            bundles.append(members)
        members.append(index)
        open_bundles[prompt] = members, tokens + length
    return bundles


def _prompt(sample: Sample) -> tuple[int, ...]:
    return tuple(plain(sample.tokens[: len(sample.tokens) - sample.response_length]))
