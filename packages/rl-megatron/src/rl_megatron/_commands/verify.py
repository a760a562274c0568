"""`verify`: make one update at several layouts, and compare the results bit for bit."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rl_megatron._commands.preflight import find_samples
from rl_megatron._config import Layout, TrainerConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist.torchrun import launched_size
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_models
from rl_megatron._run.metrics import depends_on_machine

if TYPE_CHECKING:
    from rl_megatron._run.trainer import Trainer


def verify(
    configs: dict[str, TrainerConfig], rollouts: Path, reward_key: str | None, steps: int
) -> bool:
    """Print a digest for each named layout, and return whether all are the same."""
    from rl_megatron._dist.launch import launch
    from rl_megatron._dist.world import check_gpus

    if launched_size():
        raise InputError("verify starts each layout's ranks itself; run it without torchrun")
    specs = [find_models(config)[0] for config in configs.values()]
    samples = find_samples(rollouts, specs[0], next(iter(configs.values())), reward_key)

    for config in configs.values():
        check_gpus(config.layout)
    baseline, same, width = None, True, max(map(len, configs))
    for name, config in configs.items():
        work = functools.partial(train_and_digest, config, samples, steps)
        digests = launch(config.layout, work, isolated=True)
        baseline = baseline or digests
        differing = next((key for key in baseline if digests[key] != baseline[key]), None)
        overall = hashlib.sha256(repr(digests).encode()).hexdigest()[:16]
        verdict = "" if differing is None else f"  differs first at {differing}"
        print(f"{name:{width}}  {overall}{verdict}", flush=True)
        same &= differing is None
    print("every layout gave the same bits" if same else "the layouts disagree")
    return same


def default_layouts(config: TrainerConfig) -> list[str]:
    """One rank, small micro-batches, and each axis at the smallest size that can run here."""
    import torch

    from rl_megatron._families.layouts import check_layout

    spec, layouts = find_models(config)[0], ["dp=1", "max_tokens=1"]
    for axis in ("dp", "tp", "cp", "pp"):
        for size in range(2, 1 + (torch.cuda.device_count() or 8)):
            layout = Layout.model_validate({axis: size})
            try:
                check_layout(spec, config.model_copy(update={"layout": layout}))
            except InputError:
                continue
            layouts.append(f"{axis}={size}")
            break
    return layouts


def train_and_digest(
    config: TrainerConfig, samples: Sequence[Sample], steps: int
) -> dict[str, str]:
    """A digest of each tensor and logged number after each of `steps` updates on the samples."""
    from rl_megatron._run.trainer import Trainer

    trainer, digests = Trainer(config), {}
    for _ in range(steps):
        metrics = trainer.update(samples)
        logged = {name: repr(metrics[name]) for name in metrics if not depends_on_machine(name)}
        for name, digest in (digest_state(trainer) | logged).items():
            digests[f"{name} (step {trainer.step})"] = digest
    return digests


def digest_state(trainer: "Trainer") -> dict[str, str]:
    from rl_megatron._learner.optimizer import STATE
    from rl_megatron._run.state import whole_state
    from rl_megatron._run.trainer import trained_networks

    return {
        f"{network_name}.{state}.{name}": hashlib.sha256(tensor.cpu().numpy().data).hexdigest()
        for network_name, network in trained_networks(trainer).items()
        for state in STATE
        for name, tensor in whole_state(network, state)
    }
