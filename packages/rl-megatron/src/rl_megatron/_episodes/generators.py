"""Where a run draws its answers from."""

from collections.abc import Callable

from rl_megatron._config import RunConfig
from rl_megatron._episodes.inputs import Inputs
from rl_megatron._errors import InputError
from rl_megatron._families.hf_config import end_tokens
from rl_megatron._generate.driver import GeneratorDriver
from rl_megatron._generate.generic import make_engine
from rl_megatron._generate.interface import Generator, Sampler
from rl_megatron._generate.users_sampler import SamplerAdapter
from rl_megatron._learner.learner import ShardedModel, network_of


def choose_generator(
    config: RunConfig,
    policy: ShardedModel,
    inputs: Inputs,
    make_sampler: Callable[[], Sampler] | None,
    make_generator: Callable[[], Generator] | None,
) -> GeneratorDriver:
    if config.sampling.uses_servers:
        from rl_megatron._generate.server_driver import server_driver  # aiohttp is slow to import

        return server_driver(config, policy, inputs.tokenizer, inputs.longest_episode)
    if make_sampler is not None:
        return _driver(SamplerAdapter(make_sampler()), policy, inputs)
    if make_generator is None:
        return built_in_engine(config, policy, inputs)
    if not isinstance(generator := make_generator(), Generator):
        raise InputError(f"make_generator must give a Generator, not {type(generator).__name__}")
    return _driver(generator, policy, inputs)


def built_in_engine(config: RunConfig, policy: ShardedModel, inputs: Inputs) -> GeneratorDriver:
    return _driver(
        make_engine(network_of(policy), config.sampling, inputs.tokenizer), policy, inputs
    )


def _driver(generator: Generator, policy: ShardedModel, inputs: Inputs) -> GeneratorDriver:
    ends = end_tokens(network_of(policy).spec, inputs.tokenizer.eos_token_id)
    return GeneratorDriver(generator, policy, ends)
