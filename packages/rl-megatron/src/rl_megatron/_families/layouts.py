"""Which layouts a model can take."""

import itertools
import math

from rl_megatron._config import Layout, TrainerConfig
from rl_megatron._errors import InputError
from rl_megatron._families.spec import ModelSpec


def check_layout(policy: ModelSpec, config: TrainerConfig) -> None:
    if config.layout.ep > 1 and not policy.experts:
        raise InputError(f"--ep {config.layout.ep}: the model has no experts. This works: --ep 1")
    if config.expert_balance_coef and not policy.experts:
        raise InputError("expert_balance_coef: the model has no experts")
    check_sharding(policy, config)


def check_sharding(spec: ModelSpec, config: TrainerConfig) -> None:
    """For any model of a run. A dense one beside a mixture ignores `ep`."""
    layout = config.layout
    _check_tp(spec, layout.tp, config.exact)
    if layout.pp > spec.layers:
        raise InputError(
            f"--pp {layout.pp}: each stage needs one of the model's {spec.layers} layers. "
            f"These work: --pp 1 to {spec.layers}"
        )
    most = spec.layers // layout.pp if layout.pp > 1 else 1
    if layout.vpp > most:
        raise InputError(
            f"--vpp {layout.vpp}: it needs --pp 2 or more, and a layer for each virtual stage. "
            f"At --pp {layout.pp} these work: {_choices('--vpp', list(range(1, most + 1)))}"
        )
    ranks = layout.world_size // layout.pp
    if layout.ep not in (sizes := _divisors(math.gcd(spec.experts, ranks))):
        raise InputError(
            f"--ep {layout.ep}: it adds no rank, so it must divide a stage's {ranks} "
            f"(dp × tp × cp), and the model's {spec.experts} experts. "
            f"These work: {_choices('--ep', sizes)}"
        )


def stage_layers(spec: ModelSpec, layout: Layout) -> list[range]:
    """The layers of each stage, virtual ones included, from the first to the last.

    Where they do not divide, the last stage is shorter, as it also has the output layer.
    """
    stages = layout.pp * layout.vpp
    edges = [math.ceil(spec.layers * stage / stages) for stage in range(stages + 1)]
    return [range(first, end) for first, end in itertools.pairwise(edges)]


def _check_tp(spec: ModelSpec, tp: int, is_exact: bool) -> None:
    kv_heads, widths = spec.kv_heads, spec.split_sizes
    sizes = [
        n for n in _divisors(math.gcd(*widths.values())) if not kv_heads % n or not n % kv_heads
    ]
    reason = (
        f"it must divide the model's {', '.join(f'{name} ({n})' for name, n in widths.items())}, "
        f"and divide its {kv_heads} key-value heads or be a multiple of them"
    )
    if is_exact:
        if tp in sizes:
            reason = (
                f"--exact adds the model's {spec.leaves} parts in a fixed pairwise tree, so each "
                "rank must hold a power of two of them"
            )
        whole = (n for n in sizes if spec.leaves % n == 0)
        sizes = [n for n in whole if n == 1 or (spec.leaves // n).bit_count() == 1]
    if tp not in sizes:
        raise InputError(f"--tp {tp}: {reason}. These work: {_choices('--tp', sizes)}")


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _choices(flag: str, sizes: list[int]) -> str:
    return ", ".join(f"{flag} {size}" for size in sizes)
