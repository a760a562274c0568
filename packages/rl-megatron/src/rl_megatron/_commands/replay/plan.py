"""Where a replay starts, and with which settings and data it makes each step."""

import copy
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_megatron._commands.preflight import check_code
from rl_megatron._commands.train import prepare_inputs
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.files import PYTHON_REWARD, dump_stored
from rl_megatron._config.paths import anchored
from rl_megatron._config.section import names_code
from rl_megatron._episodes.inputs import Inputs
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_other_models, find_policy
from rl_megatron._logs.reading import logged_rows
from rl_megatron._run.chain import first_edit
from rl_megatron._store.folder import RunFolder, rollouts_name
from rl_megatron._store.manifest import MANIFEST, NOT_GIVEN, PENDING_LOG, SETTINGS, Manifest
from rl_megatron._store.starts import GivenRollouts, Start, read_starts

# From the class of the settings and their stored values, under dotted keys.
Configure = Callable[[type[TrainerConfig], dict[str, Any]], TrainerConfig]


@dataclass(frozen=True)
class Stretch:
    """The steps to make again of one start of the run.

    Attributes:
        inputs: What its episodes are drawn from; `None` if its samples are read from `files`.
    """

    start: Start
    steps: range
    config: TrainerConfig
    inputs: Inputs | None
    files: dict[int, Path]


@dataclass(frozen=True)
class ReplayPlan:
    run: Path
    origin: Path | None  # the checkpoint to begin from; else the model
    stretches: list[Stretch]
    saved: Path | None  # the checkpoint of the step itself, if there is one
    edit: str | None  # where the log was changed
    top: int


def plan_replay(run: Path, step: int, configure: Configure, redraw: bool, top: int) -> ReplayPlan:
    """Refuses what cannot be replayed, before any model is loaded."""
    if top < 0:
        raise InputError(f"--top {top}: it must be 0 or more")
    if not (run / "metrics.jsonl").is_file():
        raise InputError(f"{run}: there is no metrics.jsonl, so it is not a run's folder")
    # Before the log is read, as the run may be going on: a step is logged before it is saved.
    checkpoints = RunFolder(run).checkpoints()
    manifests = list(_manifests(checkpoints.values()))
    logged = sorted(int(row["step"]) for _, row in logged_rows(run / "metrics.jsonl"))
    if not logged or not logged[0] <= step <= logged[-1]:
        has = f"steps {logged[0]} to {logged[-1]}" if logged else "no step"
        raise InputError(f"--step {step}: the log of {run} has {has}")
    starts = _starts(run, logged[0], manifests)
    begun, origin = _origin(checkpoints, starts, step)
    ends = [*(start.first_step for start in starts[1:]), step + 1]
    parts = [
        (start, steps)
        for start, end in zip(starts, ends, strict=True)
        if (steps := range(max(start.first_step, begun + 1), min(end, step + 1)))
    ]
    stretches = _stretches(run, parts, configure, redraw)
    digests = {x.step - (PENDING_LOG in x.files): x.step_digest for x in manifests if x.step_digest}
    edit = first_edit(run, starts, digests)
    return ReplayPlan(run, origin, stretches, checkpoints.get(step), edit, top)


def _manifests(checkpoints: Iterable[Path]) -> Iterator[Manifest]:
    for folder in checkpoints:
        with suppress(OSError, ValueError):  # its damage is named if it has to be loaded
            yield Manifest.model_validate_json((folder / MANIFEST).read_bytes())


def _starts(run: Path, first_logged: int, manifests: Sequence[Manifest]) -> list[Start]:
    """For steps from before starts were recorded, the oldest settings that are left must do."""
    starts = read_starts(run)
    if starts and starts[0].first_step <= first_logged:
        return starts
    try:
        settings = starts[0].settings if starts else tomllib.loads(dump_stored(run / SETTINGS))
    except (OSError, ValueError, RecursionError):
        raise InputError(f"{run / SETTINGS}: missing, or not valid TOML") from None
    given = None if "steps" in settings else GivenRollouts(path=None)
    engine = settings.get("sampling", {}).get("engine")
    sampler = engine if settings.get("sampling", {}).get("urls") else None
    arithmetic = manifests[0].arithmetic if manifests and not starts else 1
    first = Start(
        first_step=first_logged,
        settings=settings,
        arithmetic=arithmetic,
        rollouts=given,
        sampler=sampler,
    )
    return [first, *starts]


def _origin(
    checkpoints: dict[int, Path], starts: Sequence[Start], step: int
) -> tuple[int, Path | None]:
    """The latest state before `step` that is still there, and the number of its step."""
    states: dict[int, Path | None] = {0: None} if starts[0].first_step == 1 else {}
    # Only a run's first start can have gone on from another run.
    first = next((start for start in starts if start.depends_on is not None), starts[0])
    if first.origin is not None and (Path(first.origin) / MANIFEST).is_file():
        states[first.first_step - 1] = Path(first.origin)
    elif first.origin is not None and first is starts[0]:
        states.clear()
    states |= checkpoints
    if not (earlier := [at for at in states if at < step]):
        raise InputError(
            f"--step {step}: the run has no earlier checkpoint, and began from "
            + (f"{first.origin}, which is gone" if first.origin else "another run")
        )
    return max(earlier), states[max(earlier)]


def _stretches(
    run: Path, parts: Sequence[tuple[Start, range]], configure: Configure, redraw: bool
) -> list[Stretch]:
    stretches: list[Stretch] = []
    # From the last: kept samples do not tell where a run stood in its prompts, so once some step
    # has to be drawn again, all before it have to be.
    draws = False
    for start, steps in reversed(parts):
        kind = RunConfig if "steps" in start.settings else TrainerConfig
        config = anchored(configure(kind, _dotted(start.settings)))
        if stretches:
            config = config.model_copy(update={"layout": stretches[0].config.layout})
        _check_code(start, config)
        files = _kept_files(run, start, steps)
        if start.rollouts is None:
            draws = draws or redraw or len(files) < len(steps)
        if start.rollouts is None and draws and isinstance(config, RunConfig):
            _check_drawable(run, start, steps, config)
            stretches.append(Stretch(start, steps, config, prepare_inputs(config), {}))
            continue
        if len(files) < len(steps):
            given = start.rollouts and start.rollouts.path
            raise InputError(
                f"step {steps[0]} was made by `step`, from "
                + (f"{given}, which is gone" if given else "samples that were not kept")
            )
        find_other_models(config, find_policy(config))
        stretches.append(Stretch(start, steps, config, None, files))
    return stretches[::-1]


def _dotted(settings: dict[str, Any]) -> dict[str, Any]:
    """Only down to each table's own keys, as those of a deeper one may have dots in them."""
    dotted: dict[str, Any] = {}
    for name, value in copy.deepcopy(settings).items():
        is_table = isinstance(value, dict)
        dotted |= {f"{name}.{key}": x for key, x in value.items()} if is_table else {name: value}
    dotted.pop("version", None)
    return dotted


def _kept_files(run: Path, start: Start, steps: range) -> dict[int, Path]:
    if start.rollouts is not None and start.rollouts.path is not None:
        files = {steps[0]: Path(start.rollouts.path)}
    else:
        files = {step: run / rollouts_name(step) for step in steps}
    is_ours = start.settings.get("save_rollouts") or (start.rollouts and start.rollouts.path)
    return {step: path for step, path in files.items() if is_ours and path.is_file()}


def _check_code(start: Start, config: TrainerConfig) -> None:
    check_code(config.model_copy(update={"loggers": ()}))
    loss = start.depends_on.code.get("the argument loss") if start.depends_on else None
    if loss not in (None, NOT_GIVEN) and not names_code(config.algorithm.loss):
        raise InputError(
            f"the run's loss was {loss}, passed from Python. Name its file with "
            "--set algorithm.loss=FILE.py:NAME"
        )


def _check_drawable(run: Path, start: Start, steps: range, config: RunConfig) -> None:
    if start.sampler is not None:
        missing = sorted(set(steps) - _kept_files(run, start, steps).keys())
        raise InputError(
            f"the answers of step {(missing or steps)[0]} came from {start.sampler}, and cannot be "
            + (
                f"drawn again. The run has not kept {rollouts_name(missing[0])} (save_rollouts)"
                if missing
                else "drawn again, as --redraw or a later step without kept rollouts would need"
            )
        )
    if str(config.data.reward).startswith(PYTHON_REWARD):
        raise InputError(
            f"the run's reward was {config.data.reward}, passed to train(). Name its file with "
            "--set data.reward=FILE.py:NAME"
        )
