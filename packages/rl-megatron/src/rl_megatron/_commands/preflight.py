"""Checks that run before any rank starts."""

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from rl_envs.support import escaped, load_named
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.section import names_code
from rl_megatron._data.checks import no_samples, numbered
from rl_megatron._data.rollouts import read_named_rollouts
from rl_megatron._data.sample import Sample
from rl_megatron._dist.torchrun import launched_size
from rl_megatron._errors import InputError
from rl_megatron._families.spec import ModelSpec
from rl_megatron._store.folder import RunFolder
from rl_megatron._store.manifest import read_manifest

T = TypeVar("T")


def checked(prepare: Callable[[], T]) -> T:
    """Run the checks. Under `torchrun` or in a caller's job, a rank's refusal is raised on all."""
    if place_in_job() is None:
        return prepare()
    from rl_megatron._dist.agree import together

    return together(prepare)


def place_in_job() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, unless the command is to start its own."""
    loaded = sys.modules.get("torch.distributed")
    if not (loaded is not None and loaded.is_initialized()) and not launched_size():
        return None
    import torch.distributed as dist

    from rl_megatron._dist.ranks import connect

    if not dist.is_initialized():
        connect()
    return dist.get_rank(), dist.get_world_size()


def check_code(config: TrainerConfig) -> None:
    """Refuse a loss, an advantage or a logger that cannot be loaded."""
    for role in ("loss", "advantage"):
        if names_code(name := getattr(config.algorithm, role)):
            load_named(name, role, Callable)
    for name in config.loggers if isinstance(config, RunConfig) else ():
        if names_code(name):
            load_named(name, "logger", Callable)


def find_samples(
    rollouts: str | Path | Sequence[Sample],
    spec: ModelSpec,
    config: TrainerConfig,
    reward_key: str | None,
) -> Sequence[Sample]:
    """All the samples, checked and in arrays."""
    named = read_part(rollouts, spec, config, reward_key)
    check_whole(rollouts, named, spec, config)
    return [sample for _, sample in named]


def read_part(
    rollouts: str | Path | Sequence[Sample],
    spec: ModelSpec,
    config: TrainerConfig,
    reward_key: str | None,
    part: int = 0,
    parts: int = 1,
) -> list[tuple[str, Sample]]:
    """One of a file's equal parts, in arrays, so that only one row is ever held as lists."""
    from rl_megatron._batch.token_batch import prepared

    named: Iterable[tuple[str, Sample]]
    if isinstance(rollouts, str | Path):
        needs = needs_of(config.algorithm)
        optional: tuple[str, ...] = () if needs.rewards else ("group_index",)
        if not (needs.rewards or needs.data == "labelled"):  # whose reward is its yes or no
            optional += ("reward",)
        named = read_named_rollouts(
            rollouts, reward_key=reward_key, optional=optional, part=part, parts=parts
        )
    else:
        named = numbered(rollouts)
    return list(prepared(named, spec))


def check_whole(
    rollouts: object, named: Sequence[tuple[str, Sample]], spec: ModelSpec, config: TrainerConfig
) -> None:
    """Refuse samples that are each valid, but cannot make one update."""
    from rl_megatron._algorithm.rollouts import check_for_algorithm
    from rl_megatron._batch.token_batch import TokenBatch, prepared

    if not named:
        raise no_samples(rollouts if isinstance(rollouts, str | Path) else None)
    names, samples = zip(*prepared(named, spec), strict=True)
    check_for_algorithm(TokenBatch(samples, names), config.algorithm)


def check_out(
    out: Path,
    resume: bool | str | Path,
    overwrite: bool,
    config: TrainerConfig,
    models: Sequence[ModelSpec],
    files: Sequence[Path | None],
) -> None:
    """Check that the run may write to `out`, and can load the checkpoint that it starts from."""
    policy, *frozen = models
    try:
        _check_names([out, *files, policy.folder])
        folder = RunFolder(out)
        checkpoint = folder.starting_point(resume, overwrite)
    except (OSError, RuntimeError) as error:  # pathlib's, for a loop of links or an unknown ~user
        other = "" if isinstance(resume, bool) else f" or --resume {resume}"
        cause = getattr(error, "strerror", None) or error
        raise InputError(escaped(f"--out {out}{other}: {cause}")) from None
    inputs = [*files, *(spec.folder for spec in frozen)]
    # A run that goes on here takes only the config from the model, and writes it back.
    starts_over = checkpoint is None or not folder.is_own(checkpoint)
    if starts_over:
        inputs += [policy.folder, config.lora.adapter, checkpoint]
    for path in inputs:
        if path is not None and folder.would_replace(path, starts_over=starts_over):
            raise InputError(
                f"--out {out}: the run would replace its own input, {path}; use another folder"
            )
    if checkpoint is not None:
        read_manifest(checkpoint, policy.shapes(), config.algorithm.has_critic)


def _check_names(paths: Iterable[Path | None]) -> None:
    for path in paths:
        name = "" if path is None else str(path.expanduser().resolve())
        if name != name.encode(errors="replace").decode():
            raise InputError(
                f"{escaped(name)}: the name is not UTF-8, which the settings' file and safetensors "
                "need; rename it"
            )
