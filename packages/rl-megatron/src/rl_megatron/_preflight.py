"""Checks that run before any rank starts."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rl_megatron._config import TrainerConfig
from rl_megatron._data.rollouts import read_rollouts
from rl_megatron._data.sample import Sample, check_samples
from rl_megatron._errors import InputError
from rl_megatron._manifest import read_manifest
from rl_megatron._model.spec import ModelSpec
from rl_megatron._run_folder import RunFolder


def find_samples(
    rollouts: str | Path | Sequence[Sample],
    spec: ModelSpec,
    config: TrainerConfig,
    reward_key: str | None,
) -> Sequence[Sample]:
    from rl_megatron._rollouts import Rollouts, check_for_algorithm

    limits = {"vocab_size": spec.hf.vocab_size, "max_length": spec.hf.max_position_embeddings}
    if isinstance(rollouts, str | Path):
        samples: Sequence[Sample] = read_rollouts(Path(rollouts), reward_key=reward_key, **limits)
        place = f"{rollouts}: "
    else:
        samples, place = rollouts, ""
        check_samples(samples, **limits)
    try:
        check_for_algorithm(Rollouts(samples), config.algorithm)
    except InputError as error:
        raise InputError(f"{place}{error}") from None
    return samples


def find_checkpoint(
    out: Path,
    resume: bool | str | Path,
    overwrite: bool,
    config: TrainerConfig,
    models: Sequence[ModelSpec | None],
    files: Iterable[Path | None],
) -> Path | None:
    """Where the run starts from, having checked that it may write to `out`."""
    specs = [spec for spec in models if spec is not None]
    inputs = [*(spec.folder for spec in specs), *(file for file in files if file is not None)]
    checkpoint = RunFolder(out).starting_point(resume, overwrite, inputs)
    if checkpoint is not None:
        read_manifest(checkpoint, specs[0].shapes(), config.algorithm.has_critic)
    return checkpoint
