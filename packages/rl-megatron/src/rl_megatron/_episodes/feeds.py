"""The feed that a run's algorithm needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from rl_megatron._config import RunConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import together
from rl_megatron._episodes.demonstrations import Demonstrations
from rl_megatron._episodes.feed import Feed
from rl_megatron._episodes.generators import choose_generator
from rl_megatron._episodes.inputs import Inputs
from rl_megatron._episodes.sampled import SampledEpisodes
from rl_megatron._episodes.task import load_tasks
from rl_megatron._generate.interface import Generator, Sampler
from rl_megatron._learner.learner import ShardedModel, network_of


@contextmanager
def open_feed(
    config: RunConfig,
    inputs: Inputs,
    policy: ShardedModel,
    score: Callable[[Sequence[Sample]], Mapping[str, float]],
    *,
    reward: Callable[..., Any] | None = None,
    make_sampler: Callable[[], Sampler] | None = None,
    make_generator: Callable[[], Generator] | None = None,
) -> Iterator[Feed]:
    """All ranks call it. `score` gives the metrics of held-out samples that a file holds."""
    if not needs_of(config.algorithm).samples:
        yield Demonstrations(config, inputs, network_of(policy).spec, score)
        return
    tasks = together(lambda: inputs.tasks or load_tasks(config, reward))
    generator = together(
        lambda: choose_generator(config, policy, inputs, make_sampler, make_generator)
    )
    with ExitStack() as last, closing(generator):
        # The feed closes after the generator, whose work may use the feed's process group.
        yield last.enter_context(closing(SampledEpisodes(config, inputs, tasks, generator)))
