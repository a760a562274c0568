"""`build_dp_schedule`, with the interface that slime gives it."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from typing import Any

from rl_dpsched._checks import round_up, sample_lengths, whole_number
from rl_dpsched._cost import CostModel, sample_costs
from rl_dpsched._differencing import equal_parts
from rl_dpsched._greedy import first_fit_decreasing, split_bins
from rl_dpsched._layout import Layout
from rl_dpsched._placement import Ranks, TooFewSamplesError, place, sizes_and_cap
from rl_dpsched._rollouts import fill_steps, number_rollouts, warn_of_leftover

__all__ = ["build_dp_schedule"]


class _ScheduleError(ValueError, AssertionError):
    """slime asserts where no schedule exists, so its callers catch AssertionError."""


def build_dp_schedule(
    args: Any,
    train_parallel_config: Mapping[str, Any],
    total_lengths: Sequence[int],
    *,
    global_batch_size: int,
    rollout_indices: Sequence[Hashable],
) -> tuple[list[list[int]], list[list[list[int]]], list[int], list[int]]:
    """Return `(partitions, micro_batch_indices, num_microbatches, global_batch_sizes)`.

    These are each rank's sample indices over all steps, each rank's micro-batches as positions in
    its partition, the micro-batches a rank in each step, and the rollouts in each step.

    No micro-batch is empty. Where that leaves no schedule, the error is both a `ValueError` and an
    `AssertionError`. Rollouts that do not fill a step are left out, with a `LeftoverWarning`.
    """
    layout = _layout(args, train_parallel_config)
    lengths = sample_lengths("total_lengths", total_lengths)
    rollouts = number_rollouts("rollout_indices", rollout_indices, len(lengths))
    per_step = whole_number("global_batch_size", global_batch_size)
    steps, rest = fill_steps(rollouts, per_step)
    if not steps:
        raise _ScheduleError(
            f"num_rollouts ({len(set(rollouts))}) is under global_batch_size ({per_step})"
        )

    dynamic = layout.micro_batch_size is None
    balanced = args.balance_data or (dynamic and getattr(args, "balance_by_flops", False))
    model = _cost_model(args) if balanced else None
    if not dynamic:
        placements = [_static(samples, lengths, layout, model) for samples in steps]
    else:
        costs = sample_costs(model, lengths)
        try:
            placements = [
                place(samples, lengths, costs, layout, allow_empty=False)
                if balanced
                else _packed_in_turn(samples, lengths, layout)
                for samples in steps
            ]
        except TooFewSamplesError as error:
            raise _ScheduleError(
                f"{error}; raise global_batch_size or max_tokens_per_gpu"
            ) from None
    if rest:
        warn_of_leftover(rollouts, rest, per_step, "in no partition", stacklevel=3)

    partitions: list[list[int]] = [[] for _ in range(layout.dp)]
    positions: list[list[list[int]]] = [[] for _ in range(layout.dp)]
    for rank, partition in enumerate(partitions):
        for batch in chain.from_iterable(ranks[rank] for ranks in placements):
            positions[rank].append(list(range(len(partition), len(partition) + len(batch))))
            partition.extend(batch)
    return partitions, positions, [len(ranks[0]) for ranks in placements], [per_step] * len(steps)


def _layout(args: Any, config: Mapping[str, Any]) -> Layout:
    def size(key: str) -> int:
        if key not in config:
            raise ValueError(f"train_parallel_config has no {key}")
        return whole_number(f"train_parallel_config's {key}", config[key])

    # Megatron reports no virtual stages as None.
    virtual = config.get("vpp_size") is not None and size("vpp_size") > 1
    limit = "max_tokens_per_gpu" if args.use_dynamic_batch_size else "micro_batch_size"
    if getattr(args, limit, None) is None:
        raise _ScheduleError(
            f"args.{limit} must be set when use_dynamic_batch_size is {args.use_dynamic_batch_size}"
        )
    return Layout(
        dp=size("dp_size"),
        cp=size("cp_size"),
        micro_batch_group=size("microbatch_group_size_per_vp_stage") if virtual else 1,
        **{limit: getattr(args, limit)},
    )


def _cost_model(args: Any) -> CostModel:
    def size(name: str) -> int:
        return whole_number(f"args.{name}", getattr(args, name, None))

    layers = size("num_layers")
    experts = {}
    if getattr(args, "num_experts", None):
        pattern = getattr(args, "moe_layer_freq", None)
        if isinstance(pattern, list | tuple):
            if len(pattern) != layers:
                raise ValueError(f"args.moe_layer_freq has {len(pattern)} of {layers} layers")
            moe_layers = sum(map(bool, pattern))
        else:
            moe_layers = len(range(0, layers, 1 if pattern is None else size("moe_layer_freq")))
        shared = getattr(args, "moe_shared_expert_intermediate_size", None)
        experts = {
            "moe_layers": moe_layers,
            "expert_ffn_hidden_size": size("moe_ffn_hidden_size"),
            "experts_per_token": size("moe_router_topk"),
            "shared_expert_ffn_hidden_size": shared or 0,
        }
    return CostModel(
        hidden_size=size("hidden_size"),
        num_layers=layers,
        num_heads=size("num_attention_heads"),
        ffn_hidden_size=size("ffn_hidden_size"),
        vocab_size=size("vocab_size"),
        num_query_groups=size("num_query_groups") if args.num_query_groups else None,
        head_dim=size("kv_channels") if args.kv_channels else None,
        **experts,
    )


def _static(
    samples: list[int], lengths: list[int], layout: Layout, model: CostModel | None
) -> Ranks:
    size = layout.micro_batch_size or 1
    multiple = layout.dp * layout.micro_batch_group
    runs = [samples[start : start + size] for start in range(0, len(samples), size)]
    if len(runs) % multiple:
        raise _ScheduleError(
            f"a step of {len(samples)} samples makes {len(runs)} static micro-batches at "
            f"micro_batch_size {size}, which is not a multiple of {multiple} (dp_size, times "
            "microbatch_group_size_per_vp_stage with virtual stages); change global_batch_size "
            "or micro_batch_size, or set use_dynamic_batch_size"
        )
    if model is None:
        return [runs[rank :: layout.dp] for rank in range(layout.dp)]
    flops = [sum(model(lengths[i]) for i in run) for run in runs]
    return [[runs[i] for i in part] for part in equal_parts(flops, layout.dp)]


def _packed_in_turn(samples: list[int], lengths: list[int], layout: Layout) -> Ranks:
    """First-fit micro-batches, handed to the ranks in turn with no regard to cost."""
    array, cap = sizes_and_cap([lengths[i] for i in samples], layout)
    sizes = array.tolist()
    bins = first_fit_decreasing(range(len(samples)), sizes, cap)
    count = round_up(len(bins), layout.dp * layout.micro_batch_group)
    if count > len(samples):
        # First fit needs more micro-batches than there are samples; a tighter packing may not.
        return place(samples, lengths, lengths, layout, allow_empty=False)
    batches = [sorted(samples[i] for i in batch) for batch in split_bins(bins, sizes, count)]
    return [batches[rank :: layout.dp] for rank in range(layout.dp)]
