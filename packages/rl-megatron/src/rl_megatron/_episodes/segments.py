"""From an episode's lists to samples in arrays, on the rank that ran it."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch.distributed as dist

from rl_envs import Episode, Segment
from rl_megatron._data.arrays import in_arrays
from rl_megatron._data.images import on_this_rank, with_image_names
from rl_megatron._data.rank_local import kept_on_rank
from rl_megatron._data.sample import Sample
from rl_megatron._generate.interface import Answer


def sample_of(segment: Segment, extra: Mapping[str, Any] | None) -> Sample:
    """As yet without a reward or a group.

    Its kept ids, routing and pixels stay on this rank when it is sent to the others.
    """
    ids = offsets = None
    if (kept := segment.kept_ids) is not None:
        offsets = np.cumsum([0, *map(len, kept)])
        ids = np.fromiter(itertools.chain.from_iterable(kept), np.int32, offsets[-1])
    sample = Sample(
        tokens=segment.tokens,
        response_length=segment.response_length,
        reward=0.0,
        group_index=0,
        loss_mask=segment.loss_mask if len(segment.answers) > 1 else None,
        rollout_log_probs=segment.log_probs,
        rollout_top_p_token_ids=ids,  # type: ignore[arg-type]
        rollout_top_p_token_offsets=offsets,  # type: ignore[arg-type]
        rollout_vocab_size=segment.answers[0][1].vocab_size,
        rollout_routed_experts=segment.routed_experts,
        extra=extra,
        images=on_this_rank(segment.images),
    )
    return kept_on_rank(dist.get_rank(), in_arrays(sample))


def without_tokens(episode: Episode) -> Episode:
    """What the other ranks need of an episode, beside its samples: nothing for each token."""

    def bare(answer: Answer) -> Answer:
        return Answer((), stop_reason=answer.stop_reason, version=answer.version)

    segments = [
        Segment([], [(start, bare(answer)) for start, answer in segment.answers])
        for segment in episode.segments
    ]
    return replace(with_image_names(episode), segments=segments)
