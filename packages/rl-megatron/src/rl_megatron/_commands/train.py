"""`train`: sample, score, update; repeat."""

import datetime
import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_megatron._commands.preflight import check_code, check_out, checked
from rl_megatron._config import RunConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.files import anchored, anchored_path, stored_settings
from rl_megatron._config.run import DASHBOARDS
from rl_megatron._data.sample import Sample
from rl_megatron._episodes.task import Inputs, gather_inputs, load_task, read_prompt_files
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_frozen, find_policy
from rl_megatron._generate.interface import Generator, Sampler
from rl_megatron._logs.dashboards import Dashboard, check_dashboard, forget_dashboards
from rl_megatron._logs.loggers import Guarded, TensorBoard, users_logger
from rl_megatron._run.crashes import guarding_user_code
from rl_megatron._store.folder import RunFolder
from rl_megatron._store.manifest import settings_file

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
    make_generator: Callable[[], Generator] | None = None,
) -> list[dict[str, float]]:
    """Train until `config.steps` updates are made, and return the metrics of the new ones.

    Ranks and `resume` are as for `step`. `reward` replaces the configured one.
    `make_generator`, or its plain form `make_sampler`, is called on each rank for a source of
    answers to replace the built-in engine.
    """
    # A reward may call os.chdir.
    config = anchored(config)
    resume = anchored_path(resume)
    makers = {"make_sampler": make_sampler, "make_generator": make_generator}
    _check_settings(config, [name for name, make in makers.items() if make is not None])

    def prepare() -> Inputs:
        check_code(config)
        for name in set(config.loggers) & set(DASHBOARDS):
            check_dashboard(name)
        task = load_task(config, reward)
        prompts = read_prompt_files(config, task)
        policy = find_policy(config)
        models = [policy, *find_frozen(config, policy).values()]
        files = [config.data.prompts, config.data.eval_prompts]
        check_out(config.out, resume, overwrite, config, models, files)
        return gather_inputs(_dated(config, resume, overwrite), models, task, prompts)

    with guarding_user_code():
        inputs = checked(prepare)

    from rl_megatron._dist.launch import launch

    work = functools.partial(
        _train_on_rank,
        config,
        inputs,
        resume,
        overwrite,
        reward,
        loss,
        make_sampler,
        make_generator,
    )
    return launch(config.layout, work)


def _check_settings(config: RunConfig, makers: list[str]) -> None:
    """`makers` are the names of the arguments that gave a source of answers."""
    algorithm = config.algorithm
    sampling = config.sampling
    needs = needs_of(algorithm)
    answers = sampling.prompts_per_step * (sampling.group_size if needs.samples else 1)
    if algorithm.mini_batches > answers:
        raise InputError(
            f"algorithm.mini_batches is {algorithm.mini_batches}, but a step has only "
            f"{answers} answers"
        )
    if not needs.samples:
        if makers:
            raise InputError(f"{algorithm.name} samples nothing, so it has no use for {makers[0]}")
        return
    has_baseline = algorithm.advantage in ("normalized", "centered", "leave_one_out")
    if sampling.group_size == 1 and has_baseline and needs.rewards:
        raise InputError(
            f"sampling.group_size is 1, but {algorithm.name} compares the answers to a prompt "
            f"with each other (advantage = {algorithm.advantage!r}), so every advantage would be 0"
        )
    if config.exact and makers:
        raise InputError(
            "exact cannot vouch for another sampler's answers; sample them yourself and call "
            "Trainer.update, which is exact for the same samples"
        )
    sources = makers + [f"sampling.engine = {sampling.engine!r}"] * sampling.uses_servers
    if len(sources) > 1:
        raise InputError(f"{sources[0]} and {sources[1]} both name a sampler")
    if sampling.uses_servers:
        _check_servers(config)


def _check_servers(config: RunConfig) -> None:
    from rl_clients import Client

    engine: Any = config.sampling.engine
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
    make_generator: Callable[[], Generator] | None,
) -> list[dict[str, float]]:
    from rl_megatron._dist.agree import on_first_rank, together
    from rl_megatron._dist.ranks import join
    from rl_megatron._episodes.demonstrations import Demonstrations
    from rl_megatron._episodes.generators import choose_generator
    from rl_megatron._episodes.sampled import SampledEpisodes
    from rl_megatron._learner.learner import network_of
    from rl_megatron._logs.console import say
    from rl_megatron._run.loop import run_loop
    from rl_megatron._run.run import start_run
    from rl_megatron._run.trainer import numbers_of

    join(config.layout)
    config = on_first_rank(functools.partial(_dated, config, resume, overwrite))
    functions = {"reward": reward, "make_sampler": make_sampler, "make_generator": make_generator}
    with (
        guarding_user_code(),
        start_run(config, config.out, resume, overwrite, loss, **functions) as run,
    ):
        folder = run.folder
        policy = run.trainer.policy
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
        if not needs_of(config.algorithm).samples:

            def score(samples: Sequence[Sample]) -> dict[str, float]:
                return numbers_of(run.trainer.algorithm.evaluate(samples), config.algorithm.name)

            spec = network_of(policy).spec
            return run_loop(config, run, Demonstrations(config, inputs, spec, score))
        task = together(lambda: inputs.task or load_task(config, reward))
        generator = together(
            lambda: choose_generator(config, policy, inputs, make_sampler, make_generator)
        )
        with closing(generator):
            return run_loop(config, run, SampledEpisodes(config, inputs, task, generator))


def _dated(config: RunConfig, resume: bool | str | Path, overwrite: bool) -> RunConfig:
    """The settings with the date that chat templates see. A resumed run keeps the one it had."""
    if config.data.date is not None or not resume:
        return config
    if (checkpoint := RunFolder(config.out).starting_point(resume, overwrite)) is None:
        return config
    try:
        stored = stored_settings(settings_file(checkpoint))["data.date"]
        date = datetime.date.fromisoformat(str(stored))
    except (KeyError, ValueError):
        return config
    return config.model_copy(update={"data": config.data.model_copy(update={"date": date})})
