"""`step`: one update from rollouts made elsewhere."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rl_megatron._commands.preflight import check_code, check_out, checked, find_samples
from rl_megatron._config import TrainerConfig
from rl_megatron._data.sample import Sample
from rl_megatron._families.find import find_models

if TYPE_CHECKING:
    from rl_megatron._algorithm.losses import CustomLoss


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

    def prepare() -> Sequence[Sample]:
        check_code(config)
        models = find_models(config)
        samples = find_samples(rollouts, models[0], config, reward_key)
        source = Path(rollouts) if isinstance(rollouts, str | Path) else None
        check_out(Path(out), resume, overwrite, config, models, [source])
        return samples

    samples = checked(prepare)

    from rl_megatron._dist.launch import launch

    work = functools.partial(_step_on_rank, config, samples, Path(out), resume, overwrite, loss)
    return launch(config.layout, work)


def _step_on_rank(
    config: TrainerConfig,
    samples: Sequence[Sample],
    out: Path,
    resume: bool | str | Path,
    overwrite: bool,
    loss: "CustomLoss | None",
) -> dict[str, float]:
    from rl_megatron._run.run import say, start_run

    with start_run(config, out, resume, overwrite, loss) as run:
        metrics = run.trainer.update(samples)
        run.report(metrics)
        run.save()
    say(f"saved the model to {run.folder.model}")
    return metrics
