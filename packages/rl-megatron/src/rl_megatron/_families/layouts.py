"""Which layouts a model can take."""

import itertools
import math

from rl_megatron._config import Layout, TrainerConfig
from rl_megatron._errors import InputError
from rl_megatron._families.blocks.block import declared
from rl_megatron._families.blocks.linear import Linear
from rl_megatron._families.spec import ModelSpec


def check_layout(policy: ModelSpec, config: TrainerConfig) -> None:
    for axis in ("ep", "etp"):
        if (size := getattr(config.layout, axis)) > 1 and not policy.experts:
            raise InputError(f"--{axis} {size}: the model has no experts. This works: --{axis} 1")
    if config.expert_balance_coef and not policy.experts:
        raise InputError("expert_balance_coef: the model has no experts")
    check_sharding(policy, config)


def check_sharding(spec: ModelSpec, config: TrainerConfig) -> None:
    """For any model of a run. A dense one beside a mixture ignores `ep` and `etp`."""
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
    linears = (x for mixture in spec.mixtures for x in declared(mixture.experts, Linear))
    widths = sorted({size for linear in linears for size in (linear.inputs, *linear.outputs)})
    if layout.etp not in (sizes := _divisors(math.gcd(layout.tp, *widths))):
        raise InputError(
            f"--etp {layout.etp}: it must divide --tp {layout.tp}, and the experts' widths "
            f"({', '.join(map(str, widths))}). These work: {_choices('--etp', sizes)}"
        )
    ranks = layout.world_size // layout.pp // layout.etp
    if layout.ep not in (sizes := _divisors(math.gcd(spec.experts, ranks))):
        raise InputError(
            f"--ep {layout.ep}: it adds no rank, so it must divide a stage's {ranks} "
            f"(dp × tp × cp{' / etp' * (layout.etp > 1)}), and the model's {spec.experts} experts. "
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
    kv_heads = sorted({pages.kv_heads for pages in spec.pages})
    sizes = _divisors(math.gcd(*spec.tp_sizes) or 1)
    sizes = [n for n in sizes if all(not heads % n or not n % heads for heads in kv_heads)]
    named = ", ".join(f"{name} ({size})" for size, name in spec.tp_sizes.items())
    reason = f"it must divide the model's {named}" + "".join(
        f", and divide its {heads} key-value heads or be a multiple of them" for heads in kv_heads
    )
    if is_exact:
        if tp in sizes:
            reason = (
                f"--exact cuts each weight into {spec.leaves} slices, and a TP rank must hold all "
                "of them or a power of two"
            )
        whole = (n for n in sizes if spec.leaves % n == 0)
        sizes = [n for n in whole if n == 1 or (spec.leaves // n).bit_count() == 1]
    if tp not in sizes:
        raise InputError(f"--tp {tp}: {reason}. These work: {_choices('--tp', sizes)}")


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _choices(flag: str, sizes: list[int]) -> str:
    return ", ".join(f"{flag} {size}" for size in sizes)
