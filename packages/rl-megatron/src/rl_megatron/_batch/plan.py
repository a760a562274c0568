"""Which samples go into which of this rank's micro-batches."""

import itertools
from typing import NamedTuple

import rl_dpsched
from rl_megatron._batch.budget import micro_batch_tokens
from rl_megatron._batch.micro_batch import MicroBatch
from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._batch.trees import exact_sequences, find_trees
from rl_megatron._config import TrainerConfig
from rl_megatron._dist.ranks import Ranks
from rl_megatron._families.spec import ModelSpec

# On a GPU, trees must save this share of the tokens, since they rule out torch's own attention.
_LEAST_SAVING = 0.1


class RankPlan(NamedTuple):
    micro_batches: list[MicroBatch]
    metrics: dict[str, float]  # the same on every rank


def plan_batch(
    samples: TokenBatch, spec: ModelSpec, config: TrainerConfig, ranks: Ranks
) -> RankPlan:
    """This rank's share of the trained samples. A policy and its critic get the same one."""
    if spec.is_generic:  # its layers cannot follow a tree
        config = _unshared(config)
    key = (spec.cost, spec.vocab_size), config
    if key not in samples.plans:
        samples.plans[key] = _plan(samples, spec, config, ranks)
    return samples.plans[key]


def _unshared(config: TrainerConfig) -> TrainerConfig:
    layout = config.layout.model_copy(update={"share_prompts": False})
    return config.model_copy(update={"layout": layout})


def _plan(samples: TokenBatch, spec: ModelSpec, config: TrainerConfig, ranks: Ranks) -> RankPlan:
    layout = config.layout
    trees = find_trees(samples, config, spec)
    longest = int(samples.lengths.total_lengths[samples.trained].max()) if samples.trained else 0
    on_cpu = ranks.device.type == "cpu"
    limits = rl_dpsched.Layout(
        dp=layout.dp,
        cp=layout.cp,
        tp=layout.tp,
        micro_batch_group=layout.pp if layout.vpp > 1 else 1,
        max_tokens_per_gpu=micro_batch_tokens(spec, layout, config.dtype, longest, on_cpu=on_cpu),
        # Nothing is padded, but whole chunks can put more than its share on one CP rank.
        chunk=config.exact_chunk if config.exact and layout.cp > 1 else 1,
    )

    def build(mine: list[list[list[int]]]) -> list[MicroBatch]:
        indices = [[samples.trained[at] for at in itertools.chain(*some)] for some in mine]
        whole = samples.with_held(list(itertools.chain(*indices)))
        return [
            MicroBatch(whole, chosen, list(map(trees.forest, some)), spec.vocab_size, config, ranks)
            for chosen, some in zip(indices, mine, strict=True)
        ]

    if not samples.trained:
        return RankPlan(
            build([[]]) * limits.micro_batch_group, {"balance": 1.0, "tokens_saved": 0.0}
        )
    number = {index: at for at, index in enumerate(samples.trained)}
    groups = [[number[index] for index in group] for group in samples.groups or ()]
    if config.exact or groups:
        fixed = exact_sequences(trees, config, groups) if config.exact else groups
        sizes = list(map(int, trees.costs(fixed)))
        (step,) = rl_dpsched.plan(sizes, limits, cost=trees.costs(fixed, spec.cost)).steps
        mine = [[fixed[at] for at in some] for some in step.ranks[ranks.dp.rank()]]
        if not config.exact:  # groups that meet in a micro-batch may share their openings too
            mine = [trees.cut(None, list(itertools.chain(*some))) for some in mine]
    else:
        (step,) = rl_dpsched.plan(trees, limits, cost=spec.cost).steps
        mine = [trees.cut(None, some) for some in step.ranks[ranks.dp.rank()]]
    saved = 1 - step.tokens / int(samples.lengths.total_lengths[samples.trained].sum())
    has_choice = not on_cpu and not config.exact and config.dtype == "bfloat16"
    if has_choice and layout.share_prompts and saved < _LEAST_SAVING:
        return _plan(samples, spec, _unshared(config), ranks)
    return RankPlan(build(mine), {"balance": step.balance, "tokens_saved": saved})
