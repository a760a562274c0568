"""Which samples go into which of this rank's micro-batches."""

import itertools
from typing import NamedTuple

import rl_dpsched
from rl_megatron._batch.micro_batch import MicroBatch, shares_prompts
from rl_megatron._batch.shared_prompts import bundle
from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._config import TrainerConfig
from rl_megatron._dist.ranks import Ranks
from rl_megatron._families.spec import ModelSpec


class Plan(NamedTuple):
    micro_batches: list[MicroBatch]
    balance: float  # the busiest rank's work over the best possible


def plan_batch(samples: TokenBatch, spec: ModelSpec, config: TrainerConfig, ranks: Ranks) -> Plan:
    """This rank's share of the trained samples. A policy and its critic get the same one."""
    cost = rl_dpsched.CostModel(
        hidden_size=spec.width,
        num_layers=spec.layers,
        num_heads=spec.heads,
        ffn_hidden_size=spec.mlp_width,
        vocab_size=spec.vocab_size,
        num_query_groups=spec.kv_heads,
        head_dim=spec.head_dim,
    )
    if (cost, config) not in samples.plans:
        samples.plans[cost, config] = _plan(samples, cost, config, ranks)
    return samples.plans[cost, config]


def _plan(
    samples: TokenBatch, cost: rl_dpsched.CostModel, config: TrainerConfig, ranks: Ranks
) -> Plan:
    layout = config.layout
    group = layout.pp if layout.vpp > 1 else 1

    def place(units: list[list[int]], dp: int, rank: int) -> tuple[list[list[int]], float]:
        if not units:
            return [[]] * group, 1.0
        (step,) = rl_dpsched.plan(
            [sum(len(samples[index].tokens) for index in unit) for unit in units],
            rl_dpsched.Layout(
                dp=dp,
                cp=layout.cp,
                tp=layout.tp,
                micro_batch_group=group,
                max_tokens_per_gpu=layout.max_tokens,
                # Nothing is padded, but whole chunks can put more than its share on one CP rank.
                chunk=config.exact_chunk if config.exact and layout.cp > 1 else 1,
            ),
            cost=cost,
        ).steps
        return [[i for at in some for i in units[at]] for some in step.ranks[rank]], step.balance

    mine, balance = place([[index] for index in samples.trained], layout.dp, ranks.dp.rank())
    if shares_prompts(config):
        held = sorted(itertools.chain(*mine))
        # DP ranks may now run different numbers of micro-batches; they meet only after the last.
        if len(bundles := bundle(samples, held, layout.max_tokens)) < len(held):
            mine, _ = place(bundles, 1, 0)
    return Plan([MicroBatch(samples, some, config, ranks) for some in mine], balance)
