"""Checks that run before any rank starts."""

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from rl_envs.support import load_named
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.section import names_code
from rl_megatron._data.rollouts import read_named_rollouts
from rl_megatron._data.sample import Sample, check_samples
from rl_megatron._dist.torchrun import launched_size
from rl_megatron._errors import InputError
from rl_megatron._families.spec import ModelSpec
from rl_megatron._run.folder import RunFolder
from rl_megatron._run.manifest import read_manifest

T = TypeVar("T")


def checked(prepare: Callable[[], T]) -> T:
    """Run the checks. Under `torchrun` or in a caller's job, a rank's refusal is raised on all."""
    dist = sys.modules.get("torch.distributed")
    is_joined = dist is not None and dist.is_initialized()
    if not is_joined and not launched_size():
        return prepare()
    from rl_megatron._dist.agree import together
    from rl_megatron._dist.ranks import connect

    if not is_joined:
        connect()
    return together(prepare)


def check_code(config: TrainerConfig) -> None:
    """Refuse a loss or a logger that cannot be loaded."""
    if names_code(config.algorithm.loss):
        load_named(config.algorithm.loss, "loss", Callable)
    for name in config.loggers if isinstance(config, RunConfig) else ():
        load_named(name, "logger", Callable)


def find_samples(
    rollouts: str | Path | Sequence[Sample],
    spec: ModelSpec,
    config: TrainerConfig,
    reward_key: str | None,
) -> Sequence[Sample]:
    from rl_megatron._algorithm.rollouts import check_for_algorithm
    from rl_megatron._batch.token_batch import TokenBatch

    limits = {"vocab_size": spec.vocab_size, "max_length": spec.context_length}
    if isinstance(rollouts, str | Path):
        named = read_named_rollouts(Path(rollouts), reward_key=reward_key, **limits)
        names, samples = zip(*named, strict=True)
    else:
        names, samples = None, tuple(rollouts)
        check_samples(samples, **limits)
    check_for_algorithm(TokenBatch(samples, names), config.algorithm)
    return samples


def check_out(
    out: Path,
    resume: bool | str | Path,
    overwrite: bool,
    config: TrainerConfig,
    models: tuple[ModelSpec, ModelSpec | None],
    files: Iterable[Path | None],
) -> None:
    """Check that the run may write to `out`, and can load the checkpoint that it starts from."""
    (policy, reference), folder = models, RunFolder(out)
    checkpoint = folder.starting_point(resume, overwrite)
    inputs = [*files, reference.folder if reference else None]
    # A run that goes on here takes only the config from the model, and writes it back.
    if checkpoint is None or not folder.is_own(checkpoint):
        inputs += [policy.folder, checkpoint]
    for path in inputs:
        if path is not None and folder.would_replace(path):
            raise InputError(
                f"--out {out}: the run would replace its own input, {path}; use another folder"
            )
    if checkpoint is not None:
        read_manifest(checkpoint, policy.shapes(), config.algorithm.has_critic)
