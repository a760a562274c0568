"""Which `Generator` a run draws its answers from."""

from collections.abc import Callable
from typing import Any

from rl_megatron._config import RunConfig
from rl_megatron._families.hf_config import end_tokens
from rl_megatron._generate.adapter import SamplerAdapter
from rl_megatron._generate.engine import Engine
from rl_megatron._generate.interface import Generator, Sampler
from rl_megatron._learner.learner import Learner, network_of


def choose_generator(
    config: RunConfig, policy: Learner, tokenizer: Any, make_sampler: Callable[[], Sampler] | None
) -> Generator:
    network = network_of(policy)
    if make_sampler is None:
        return Engine(network, config.sampling, tokenizer)
    return SamplerAdapter(make_sampler(), policy, end_tokens(network.spec, tokenizer.eos_token_id))
