"""Which `Generator` a run draws its answers from."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from rl_megatron._config import RunConfig
from rl_megatron._families.hf_config import end_tokens
from rl_megatron._generate.adapter import SamplerAdapter
from rl_megatron._generate.interface import Generator, Sampler
from rl_megatron._generate.transformers_sampler import TransformersSampler
from rl_megatron._learner.learner import Learner, network_of


def choose_generator(
    config: RunConfig, policy: Learner, tokenizer: Any, make_sampler: Callable[[], Sampler] | None
) -> Generator:
    network = network_of(policy)
    ends = end_tokens(network.spec, tokenizer.eos_token_id)
    if make_sampler is not None:
        return SamplerAdapter(make_sampler(), policy, ends)
    disable_progress_bar()
    sampler = TransformersSampler(
        network.spec,
        ends,
        network.ranks.device,
        getattr(torch, config.dtype),
        batch_size=config.sampling.batch_size,
        exact=config.exact,
    )
    return SamplerAdapter(sampler, policy, ends)
