"""`train`: sample, score, update; repeat."""

import datetime
import functools
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_megatron._commands.preflight import check_code, check_out, checked
from rl_megatron._config import RunConfig
from rl_megatron._config.algorithm import needs_rewards
from rl_megatron._config.files import stored_settings
from rl_megatron._config.run import DASHBOARDS
from rl_megatron._episodes.task import Inputs, gather_inputs, load_task, read_prompt_files
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_models
from rl_megatron._generate.interface import Sampler
from rl_megatron._logs.dashboards import Dashboard, check_dashboard, forget_dashboards
from rl_megatron._logs.loggers import Guarded, TensorBoard, users_logger
from rl_megatron._run.crashes import crashes_told
from rl_megatron._store.folder import RunFolder

if TYPE_CHECKING:
    from rl_megatron._algorithm.losses import CustomLoss

_LOWEST_SERVER_TEMPERATURE = 0.01


def train(
    config: RunConfig,
    *,
    resume: bool | str | Path = False,
    overwrite: bool = False,
    reward: Callable[..., Any] | None = None,
    loss: "CustomLoss | None" = None,
    make_sampler: Callable[[], Sampler] | None = None,
) -> list[dict[str, float]]:
    """Train until `config.steps` updates are made, and return the metrics of the new ones.

    Ranks and `resume` are as for `step`. `reward` replaces the configured one, and `make_sampler`
    is called on each rank for a sampler to replace the built-in one.
    """
    _check_settings(config, make_sampler)

    def prepare() -> Inputs:
        check_code(config)
        for name in set(config.loggers) & set(DASHBOARDS):
            check_dashboard(name)
        task = load_task(config, reward)
        prompts = read_prompt_files(config, task)
        models, files = find_models(config), [config.data.prompts, config.data.eval_prompts]
        check_out(config.out, resume, overwrite, config, models, files)
        return gather_inputs(_dated(config, resume, overwrite), models, task, prompts)

    with crashes_told():
        inputs = checked(prepare)

    from rl_megatron._dist.launch import launch

    work = functools.partial(
        _train_on_rank, config, inputs, resume, overwrite, reward, loss, make_sampler
    )
    return launch(config.layout, work)


def _check_settings(config: RunConfig, make_sampler: object) -> None:
    is_sft = config.algorithm.name == "sft"
    answers = config.sampling.prompts_per_step * (1 if is_sft else config.sampling.group_size)
    if config.algorithm.mini_batches > answers:
        raise InputError(
            f"algorithm.mini_batches is {config.algorithm.mini_batches}, but a step has only "
            f"{answers} answers"
        )
    if is_sft:
        if make_sampler is not None:
            raise InputError("sft samples nothing, so it has no use for make_sampler")
        return
    has_baseline = config.algorithm.advantage not in ("gae", "return")
    if config.sampling.group_size == 1 and has_baseline and needs_rewards(config.algorithm):
        raise InputError(
            f"sampling.group_size is 1, but {config.algorithm.name} compares the answers to a "
            "prompt with each other, so every advantage would be 0"
        )
    if config.exact and make_sampler is not None:
        raise InputError(
            "exact cannot vouch for another sampler's answers; sample them yourself and call "
            "Trainer.update, which is exact for the same samples"
        )
    if config.sampling.uses_servers:
        _check_servers(config, make_sampler)


def _check_servers(config: RunConfig, make_sampler: object) -> None:
    from rl_clients import Client

    engine: Any = config.sampling.engine
    if make_sampler is not None:
        raise InputError(f"make_sampler and sampling.engine = {engine!r} both name a sampler")
    if config.exact:
        raise InputError(
            f"exact needs the built-in engine: {engine}'s answers depend on its own arithmetic and "
            "on how it batches requests"
        )
    if config.temperature < _LOWEST_SERVER_TEMPERATURE:
        raise InputError(f"temperature: servers need at least {_LOWEST_SERVER_TEMPERATURE}")
    try:
        Client(engine, config.sampling.urls)
    except ValueError as error:
        raise InputError(f"sampling.urls: {error}") from None


def _train_on_rank(
    config: RunConfig,
    inputs: Inputs,
    resume: bool | str | Path,
    overwrite: bool,
    reward: Callable[..., Any] | None,
    loss: "CustomLoss | None",
    make_sampler: Callable[[], Sampler] | None,
) -> list[dict[str, float]]:
    from rl_megatron._dist.agree import on_first_rank, together
    from rl_megatron._dist.ranks import join
    from rl_megatron._episodes.demonstrations import Demonstrations
    from rl_megatron._episodes.generators import choose_source
    from rl_megatron._episodes.sampled import SampledEpisodes
    from rl_megatron._logs.console import say
    from rl_megatron._run.loop import run_loop
    from rl_megatron._run.run import start_run

    join(config.layout)
    config = on_first_rank(functools.partial(_dated, config, resume, overwrite))
    with crashes_told(), start_run(config, config.out, resume, overwrite, loss) as run:
        folder, policy = run.folder, run.trainer.policy
        for note in inputs.notes:
            say(note)
        if not (resume and folder.is_own(resume)):
            on_first_rank(lambda: forget_dashboards(folder.path))
        run.add_logger(lambda: Guarded("tensorboard", TensorBoard(folder.path)))
        for name in config.loggers:
            if name in DASHBOARDS:
                run.add_logger(functools.partial(Dashboard, name, config, folder.path))
            else:
                run.add_logger(functools.partial(users_logger, name, config))
        if config.algorithm.name == "sft":
            return run_loop(config, run, Demonstrations(config, inputs, policy))
        task = together(lambda: load_task(config, reward))
        source = together(lambda: choose_source(config, policy, inputs.tokenizer, make_sampler))
        with closing(source):
            return run_loop(config, run, SampledEpisodes(config, inputs, task, source))


def _dated(config: RunConfig, resume: bool | str | Path, overwrite: bool) -> RunConfig:
    """The settings with the date that chat templates see: the day that the run first started."""
    date = config.data.date
    if date is None and resume:
        checkpoint = RunFolder(config.out).starting_point(resume, overwrite)
        run = checkpoint.parent.parent if checkpoint else config.out.expanduser()
        with suppress(KeyError, ValueError):
            stored = stored_settings(run / "resolved.toml")["data.date"]
            date = datetime.date.fromisoformat(str(stored))
    data = config.data.model_copy(update={"date": date})
    return config.model_copy(update={"data": data})
