"""`verify`: make an update or a whole run at several layouts, and compare the results' bits."""

import contextlib
import functools
import io
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rl_megatron._commands.digests import (
    Digests,
    at_step,
    compare,
    digest_metrics,
    digest_run,
    digest_state,
)
from rl_megatron._commands.preflight import find_samples
from rl_megatron._commands.train import train
from rl_megatron._config import Layout, RunConfig, TrainerConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist.torchrun import launched_size
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_other_models, find_policy
from rl_megatron._families.layouts import check_layout
from rl_megatron._families.spec import ModelSpec


def verify_update(
    configs: Mapping[str, TrainerConfig], rollouts: Path, reward_key: str | None, steps: int
) -> bool:
    """Print a digest for each named layout, and return whether all are the same."""
    from rl_megatron._dist.launch import launch

    spec = _checked(configs.values())
    samples = find_samples(rollouts, spec, next(iter(configs.values())), reward_key)

    def update(config: TrainerConfig) -> Digests:
        work = functools.partial(train_and_digest, config, samples, steps)
        return launch(config.layout, work, for_check=True)

    return compare({name: functools.partial(update, x) for name, x in configs.items()}, "layout")


def verify_run(configs: Mapping[str, RunConfig], steps: int | None) -> bool:
    """Likewise for a run's first steps. A last run stops halfway, and goes on at another layout."""
    _checked(configs.values())
    (first, start), *_, (last, end) = configs.items()
    if start.exact and start.sampling.uses_servers:
        raise InputError(
            "verify compares whole runs, and the servers' answers may not repeat. Make the run, "
            "and then `replay` it at other layouts"
        )
    # By default, enough for a step on episodes from weights that have moved.
    steps = steps or min(start.steps, 2 + start.sampling.lag)
    runs = {name: [(config, steps)] for name, config in configs.items()}
    if half := steps // 2:
        runs[f"{last}, then {first}"] = [(end, half), (start, steps)]
    # A run evaluates where it stops, so all do at that step.
    same = {"loggers": (), "eval_every": max(1, half), "save_every": steps}
    same |= {"keep_last": 1, "keep_every": None, "keep_best": 0}
    return compare({name: functools.partial(_run, x, same) for name, x in runs.items()}, "layout")


def default_layouts(config: TrainerConfig) -> list[str]:
    """One rank, small micro-batches, and each axis at the smallest size that the model takes."""
    spec = find_policy(config)
    layouts = ["dp=1", "max_tokens=1"]
    for axes in (["dp"], ["tp"], ["cp"], ["pp"], ["dp", "ep"], ["tp", "etp"]):
        for size in range(2, 9):
            layout = Layout.model_validate(dict.fromkeys(axes, size))
            with contextlib.suppress(InputError):
                check_layout(spec, config.model_copy(update={"layout": layout}))
                layouts.append(",".join(f"{axis}={size}" for axis in axes))
                break
    return layouts


def train_and_digest(config: TrainerConfig, samples: Sequence[Sample], steps: int) -> Digests:
    """A digest of each tensor and logged number after each of `steps` updates on the samples."""
    from rl_megatron._run.trainer import Trainer

    trainer = Trainer(config)
    digests = Digests()
    for _ in range(steps):
        metrics = trainer.update(samples)
        digests |= at_step(digest_state(trainer) | digest_metrics(metrics), trainer.step)
    return digests


def _checked(configs: Iterable[TrainerConfig]) -> ModelSpec:
    """The policy, once every layout is known to fit it."""
    if launched_size():
        raise InputError("verify starts each layout's ranks itself; run it without torchrun")
    for config in configs:
        spec = find_policy(config)
        find_other_models(config, spec)
    return spec


def _run(parts: Sequence[tuple[RunConfig, int]], settings: Mapping[str, object]) -> Digests:
    """Train up to each part's step in turn, in a folder that is removed afterwards."""
    from rl_megatron._dist.launch import launch

    with tempfile.TemporaryDirectory(prefix="rl-megatron-verify-") as folder:
        for config, steps in parts:
            config = config.model_copy(update={**settings, "out": Path(folder), "steps": steps})
            launch(config.layout, functools.partial(_train_quietly, config), for_check=True)
        return digest_run(Path(folder))


def _train_quietly(config: RunConfig) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        train(config, resume=True)
