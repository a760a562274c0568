"""Where a run draws its answers from."""

from collections.abc import Callable
from typing import Any

from rl_megatron._config import RunConfig
from rl_megatron._families.hf_config import end_tokens
from rl_megatron._generate.engine import Engine
from rl_megatron._generate.interface import Sampler
from rl_megatron._generate.sources import InTurn, Source
from rl_megatron._generate.users_sampler import SamplerAdapter
from rl_megatron._learner.learner import Learner, network_of


def choose_source(
    config: RunConfig, policy: Learner, tokenizer: Any, make_sampler: Callable[[], Sampler] | None
) -> Source:
    if config.sampling.uses_servers:
        from rl_megatron._generate.servers import Servers  # aiohttp is slow to import

        return Servers(config, policy, tokenizer)
    network = network_of(policy)
    if make_sampler is None:
        return InTurn(Engine(network, config.sampling, tokenizer))
    ends = end_tokens(network.spec, tokenizer.eos_token_id)
    return InTurn(SamplerAdapter(make_sampler(), policy, ends))
