"""The lines with which a run begins."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import rl_ppo_fused
from rl_megatron._config import Algorithm, RunConfig, TrainerConfig
from rl_megatron._store.dependencies import other_arithmetic
from rl_megatron._store.manifest import Manifest


def describe_run(config: TrainerConfig, device: torch.device) -> str:
    """The algorithm and what differs from its preset, the model, and the layout."""
    preset = Algorithm(name=config.algorithm.name)
    layout = config.layout
    changed = [f"{k} = {v}" for k, v in config.algorithm if v != getattr(preset, k)]
    return (
        preset.name
        + (f" ({', '.join(changed)})" if changed else "")
        + f" on {config.model}: {device.type}, {config.dtype}, "
        f"dp {layout.dp} tp {layout.tp} cp {layout.cp} pp {layout.pp}"
        + (f" ep {layout.ep}" if layout.ep > 1 else "")
        + (f" etp {layout.etp}" if layout.etp > 1 else "")
        + (", exact" if config.exact else "")
        + f"\nlog-probability kernel: {rl_ppo_fused.kernel_name(device)}"
    )


def describe_promise(sampler: str) -> str:
    return (
        f"exact covers the updates, and not the answers, which {sampler} draws: a second run may "
        "differ from this one. Each step's samples are kept in rollouts/, and from those `replay` "
        "recomputes any step to the bit, at any layout"
    )


def describe_resume(
    origin: Path, manifest: Manifest, inputs: Sequence[str], settings: Sequence[str] | None
) -> Iterator[str]:
    """`inputs` and `settings` are those that have changed, or `None` if that is not known."""
    yield f"resumed from {origin}"
    if note := other_arithmetic(manifest.arithmetic):
        yield note
    if inputs:
        yield "inputs that have changed since then: " + "; ".join(inputs)
    if settings is None:
        yield f"a version {manifest.version} checkpoint has no settings to compare with these"
    elif settings:
        yield "settings that differ from before: " + "; ".join(settings)


def describe_ahead(config: TrainerConfig, steps: int, changed_settings: Sequence[str]) -> str:
    told = f"the checkpoint holds {steps} step(s) of episodes, drawn ahead"
    if any(change.startswith(("sampling.", "temperature")) for change in changed_settings):
        told += " with the earlier settings"
    trains = isinstance(config, RunConfig)
    return told + ("; the run trains on those first" if trains else "; they are kept for train")
