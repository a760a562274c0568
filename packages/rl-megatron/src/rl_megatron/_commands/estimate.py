"""`estimate`: the memory that a rank needs, and the layouts that fit some devices."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

from rl_megatron._commands.footprint import CACHE, COPY, UNDO, Footprint, Workload
from rl_megatron._commands.tables import table
from rl_megatron._config import Layout, RunConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.sources import source_configs
from rl_megatron._errors import InputError
from rl_megatron._families.adapter import with_adapter, with_new_adapter
from rl_megatron._families.find import find_config
from rl_megatron._families.generic_limits import needs_family
from rl_megatron._families.layouts import check_layout, check_sharding
from rl_megatron._families.spec import ModelSpec

_GIB = 2**30
_LISTED = 10
_MOST_DEVICES = 1 << 17
_NODE = 8  # GPUs that usually share fast links
_PROMPT_TOKENS = 256
_SAFE = 0.9  # a layout that needs more of the memory than this comes last, as estimates err


def estimate(
    config: RunConfig, devices: int, gib: float, prompt_tokens: int | None, on_cpu: bool
) -> bool:
    """Print the estimate, and return whether any layout fits."""
    if not 0 < devices <= _MOST_DEVICES:
        raise InputError(f"--devices {devices}: it must be from 1 to {_MOST_DEVICES:,}")
    if not 0 < gib < math.inf:
        raise InputError(f"--memory {gib}: it must be a positive number of GiB")
    work = find_workload(config, prompt_tokens, on_cpu)
    footprint = Footprint(work)
    own = config.layout
    _check(work, own)
    peaks = {}
    fitting = []
    for variants in _layouts(work, devices):
        for layout in variants:
            peaks[layout] = footprint.peak(footprint.fullest(layout)) / _GIB
            if peaks[layout] <= _SAFE * gib:
                break
        else:
            layout = min(variants, key=peaks.__getitem__)
        fitting += [layout] * (peaks[layout] <= gib)
    fitting.sort(key=lambda x: (peaks[x] > _SAFE * gib, _time(work, x), peaks[x]))

    size = sum(math.prod(tensor.shape) for tensor in work.policy.tensors.values())
    print(
        f"{config.model}: {size / 1e6:,.1f} million parameters, {config.dtype}, "
        f"{config.algorithm.name}, {work.answers:,} samples a step of up to "
        f"{work.prompt_tokens:,} + {work.response_tokens:,} tokens"
    )
    if own.world_size == devices:
        _print_parts(work, footprint, own, "the configured layout", gib)
    elif fitting:
        _print_parts(work, footprint, fitting[0], "the best layout", gib)
    else:
        _print_parts(work, footprint, min(peaks, key=peaks.__getitem__), "the smallest layout", gib)
    room = f"{devices} device{'s' * (devices > 1)} of {gib:g} GiB"
    if fitting:
        print(f"\nLayouts that fit {room}, best first by a rule of thumb:")
        print(
            table(
                [["flags", "GiB"], *([flags(x, own), f"{peaks[x]:.2f}"] for x in fitting[:_LISTED])]
            )
        )
    else:
        print(
            f"\nNo layout fits {room}; the smallest needs {min(peaks.values()):.2f} GiB. More "
            "devices, --dtype bfloat16, lora.rank or a lower sampling.max_new_tokens would help."
        )
    print("\nThis is checked against peaks measured on a CPU, and is unchecked on GPUs.")
    return bool(fitting)


def find_workload(config: RunConfig, prompt_tokens: int | None, on_cpu: bool) -> Workload:
    policy = with_adapter(find_config(config.model, "--model", config), config.lora)
    if policy.is_generic:
        raise needs_family(policy, "estimate")
    frozen: dict[str, ModelSpec] = {}
    for role in needs_of(config.algorithm).frozen:
        name = getattr(config, f"{role}_model")
        if name or not config.lora.is_on:  # else it uses the policy's frozen weights
            frozen[role] = find_config(name or config.model, f"{role}_model", config)
    sources = source_configs(config).values() if needs_of(config.algorithm).samples else ()
    names = sorted({source.data.reward_model for source in sources} - {None}, key=str)
    for number, name in enumerate(names, 1):
        label = f"reward model {number}" if len(names) > 1 else "reward model"
        frozen[label] = find_config(str(name), "data.reward_model", config)
    critic = config.critic_model and find_config(config.critic_model, "critic_model", config)
    if critic and policy.adapter:
        critic = with_new_adapter(critic, policy.adapter, config.lora)
    context = policy.context_length
    if prompt_tokens is None:
        prompt_tokens = min(config.data.max_prompt_tokens or _PROMPT_TOKENS, context // 2)
    if not 0 < prompt_tokens < context:
        raise InputError(f"--prompt-tokens {prompt_tokens}: the model takes 1 to {context - 1:,}")
    return Workload(config, policy, frozen, prompt_tokens, on_cpu, critic or None)


def flags(layout: Layout, configured: Layout) -> str:
    """What turns the configured layout into this one, with every size that is above 1."""
    words = []
    for key, value in layout:
        flag, old = key.replace("_", "-"), getattr(configured, key)
        if isinstance(value, bool):
            words += [f"--{'' if value else 'no-'}{flag}"] * (
                key != "share_prompts" and (value or old)
            )
        elif value != old or (key != "max_tokens" and value > 1):
            words.append(f"--{flag} {value}")
    return " ".join(words) or "--dp 1"


def _print_parts(
    work: Workload, footprint: Footprint, layout: Layout, name: str, gib: float
) -> None:
    parts = footprint.fullest(layout)
    peak = footprint.peak(parts) / _GIB
    in_turn = " (in the activations' place)"
    on_host = " (on the host)"
    notes = {COPY: in_turn} if work.on_cpu else {COPY: on_host, UNDO: on_host, CACHE: in_turn}
    rows = [
        [part + notes.get(part, ""), f"{size / _GIB:.2f}"] for part, size in parts.items() if size
    ]
    print(f"\nThe fullest rank of {name}, {flags(layout, work.config.layout)}:")
    verdict = "peak" if peak <= gib else "peak, which does not fit"
    print(table([["part", "GiB"], *rows, [verdict, f"{peak:.2f}"]]))


def _check(work: Workload, layout: Layout) -> None:
    config = work.config.model_copy(update={"layout": layout})
    check_layout(work.policy, config)
    for spec in work.frozen.values():
        check_sharding(spec, config)


def _layouts(work: Workload, devices: int) -> Iterator[list[Layout]]:
    """For each way to split the devices, its ways to save memory, from the fastest on."""
    own = work.config.layout
    spec = work.policy
    sizes = [size for size in range(1, devices + 1) if devices % size == 0]
    tps, pps = (
        [size for size in sizes if size <= most]
        for most in (max(spec.tp_sizes, default=1), spec.layers)
    )
    # CP pays only once a rank's part of a sample is still long.
    cps = [size for size in sizes if size <= max(2, own.cp, work.sample_tokens // 512)]
    eps = [size for size in sizes if max(1, spec.experts) % size == 0]
    most = work.max_tokens(own)
    caps = [own.max_tokens, *{max(most >> shift, min(256, most)) for shift in (1, 3)} - {most}]
    for tp, cp, pp, ep, cut in itertools.product(tps, cps, pps, eps, (False, True)):
        dp, left = divmod(devices, tp * cp * pp)
        if left:
            continue
        # Cutting an expert costs more than spreading them, so it is for ranks that EP cannot use.
        etp = math.gcd(tp, dp * tp * cp // ep) if ep == spec.experts and cut else 1
        if cut and etp == 1:
            continue
        split = own.model_copy(
            update={"dp": dp, "tp": tp, "cp": cp, "pp": pp, "vpp": 1, "ep": ep, "etp": etp}
        )
        with suppress(InputError):
            _check(work, split)
            keys = "max_tokens", "recompute", "distributed_optimizer"
            shards = (False, True) if dp * cp > 1 or (spec.experts and tp > ep) else (False,)
            choices = itertools.product(caps, (False, True), shards)
            variants = [split.model_copy(update=dict(zip(keys, x, strict=True))) for x in choices]
            yield sorted(variants, key=lambda layout: _time(work, layout))


def _time(work: Workload, layout: Layout) -> float:
    """An update's time beside that of plain data parallelism, from typical overheads."""
    count, _ = work.micro_batches(layout)
    samples = work.answers / work.config.algorithm.mini_batches
    return math.prod(
        [
            math.ceil(samples / layout.dp) * layout.dp / samples,  # ranks with no sample to take
            1 + (layout.pp - 1) / count + 0.02 * (layout.pp - 1),  # the bubble, and idle sampling
            1 + 0.1 * math.log2(layout.tp) + (layout.tp > _NODE),
            1 + 0.08 * math.log2(layout.cp),
            1 + 0.03 * math.log2(layout.ep) + 0.1 * (layout.ep > _NODE),
            1 + 0.2 * math.log2(layout.etp),
            1 + 128 / work.max_tokens(layout),  # small products
            4 / 3 if layout.recompute else 1,
            1.01 if layout.distributed_optimizer else 1,
        ]
    )
