"""`step`: one update from rollouts made elsewhere."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rl_megatron._commands.preflight import (
    check_code,
    check_out,
    check_whole,
    checked,
    place_in_job,
    read_part,
)
from rl_megatron._config import TrainerConfig
from rl_megatron._config.paths import anchored, anchored_path
from rl_megatron._data.rank_local import kept_on_rank
from rl_megatron._data.sample import Sample
from rl_megatron._dist.signals import stopped_by
from rl_megatron._families.find import find_other_models, find_policy
from rl_megatron._families.spec import ModelSpec
from rl_megatron._run.crashes import guarding_user_code
from rl_megatron._store.starts import GivenRollouts

if TYPE_CHECKING:
    from rl_megatron._algorithm.losses import CustomLoss

_Named = list[tuple[str, Sample]]


def step(
    config: TrainerConfig,
    rollouts: str | Path | Sequence[Sample],
    out: str | Path,
    *,
    resume: bool | str | Path = False,
    overwrite: bool = False,
    reward_key: str | None = None,
    loss: "CustomLoss | None" = None,
) -> dict[str, float]:
    """Make one update, write the results to `out`, and return its metrics.

    It starts the layout's ranks, or joins them if the job has them already. `resume` is `True` to
    go on from the run in `out`, if there is one, or the folder of another run or checkpoint.
    """
    config = anchored(config)
    out, resume = anchored_path(Path(out)), anchored_path(resume)
    source = anchored_path(Path(rollouts)) if isinstance(rollouts, str | Path) else None
    place = place_in_job()

    def prepare() -> tuple[ModelSpec, _Named]:
        check_code(config)
        spec = find_policy(config)
        models = [spec, *find_other_models(config, spec).values()]
        named = read_part(source or rollouts, spec, config, reward_key, *place or ())
        if place is None:
            check_whole(source, named, spec, config)
        check_out(out, resume, overwrite, config, models, [source])
        return spec, named

    with guarding_user_code():
        spec, named = checked(prepare)

    from rl_megatron._dist.launch import launch

    given = GivenRollouts(path=str(source) if source else None, reward_key=reward_key)
    work = functools.partial(_step_on_rank, config, out, resume, overwrite, loss, given)
    if place is None:
        # Each rank is sent only a share, and keeps the large fields of that.
        count = len(named)
        ranks = config.layout.world_size
        shares = [named[count * at // ranks : count * (at + 1) // ranks] for at in range(ranks)]
        return launch(config.layout, functools.partial(work, is_part=True), shares=shares)
    whole = named if source is None else with_other_parts(named)
    checked(lambda: check_whole(source, whole, spec, config))
    return launch(config.layout, functools.partial(work, whole, is_part=False))


def with_other_parts(part: _Named) -> _Named:
    """All ranks' samples. Each keeps the large fields of its own."""
    import torch.distributed as dist

    from rl_megatron._dist.large_values import from_all_large

    own = [(name, kept_on_rank(dist.get_rank(), sample)) for name, sample in part]
    return [each for some in from_all_large(own) for each in some]


def _step_on_rank(
    config: TrainerConfig,
    out: Path,
    resume: bool | str | Path,
    overwrite: bool,
    loss: "CustomLoss | None",
    given: GivenRollouts,
    named: _Named,
    *,
    is_part: bool,
) -> dict[str, float]:
    from rl_megatron._logs.console import say
    from rl_megatron._run.run import start_run
    from rl_megatron._store.ahead import StepData

    with guarding_user_code(), start_run(config, out, resume, overwrite, loss, given) as run:
        if run.pending_log:  # `train` was stopped in an evaluation
            run.report({})
        if number := run.begin_step():
            raise stopped_by(number)
        named = with_other_parts(named) if is_part else named
        run.update(StepData(run.trainer.step, 0, [sample for _, sample in named], [], {}), {})
        metrics = run.report({})
        run.save(is_last=True)
        say(f"saved the model to {run.folder.model}")
    return metrics
