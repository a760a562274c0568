"""Which layouts a model can take."""

from rl_megatron._config import TrainerConfig
from rl_megatron._errors import InputError
from rl_megatron._families.spec import ModelSpec


def check_layout(spec: ModelSpec, config: TrainerConfig) -> None:
    layout, layers = config.layout, spec.layers
    sizes = _divisors(spec.leaves)
    reason = (
        f"it must divide the model's {spec.kv_heads} key-value heads and its "
        f"feed-forward width of {spec.mlp_width}"
    )
    if config.exact:
        if layout.tp in sizes:
            reason = (
                f"--exact adds the model's {spec.leaves} parts in a fixed pairwise tree, so each "
                "rank must hold a power of two of them"
            )
        sizes = [tp for tp in sizes if tp == 1 or (spec.leaves // tp).bit_count() == 1]
    if layout.tp not in sizes:
        raise InputError(f"--tp {layout.tp}: {reason}. These work: {_choices('--tp', sizes)}")
    if layers % layout.pp:
        raise InputError(
            f"--pp {layout.pp}: it must divide the model's {layers} layers. "
            f"These work: {_choices('--pp', _divisors(layers))}"
        )
    stages = _divisors(layers // layout.pp) if layout.pp > 1 else [1]
    if layout.vpp not in stages:
        raise InputError(
            f"--vpp {layout.vpp}: it needs --pp 2 or more, and must divide a stage's layers. "
            f"At --pp {layout.pp} these work: {_choices('--vpp', stages)}"
        )


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _choices(flag: str, sizes: list[int]) -> str:
    return ", ".join(f"{flag} {size}" for size in sizes)
