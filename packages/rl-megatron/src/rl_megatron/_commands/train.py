"""`train`: sample, score, update; repeat."""

import datetime
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_megatron._commands.preflight import check_code, check_out, checked
from rl_megatron._config import Layout, RunConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.files import stored_settings
from rl_megatron._config.paths import anchored, anchored_path
from rl_megatron._config.run import DASHBOARDS
from rl_megatron._config.sources import key_of, prompt_files, source_configs
from rl_megatron._data.sample import Sample
from rl_megatron._dist import second_compiler
from rl_megatron._dist.shipping import Shipment
from rl_megatron._dist.torchrun import launched_size
from rl_megatron._episodes.inputs import Inputs
from rl_megatron._episodes.prompt_checks import gather_inputs, read_sources
from rl_megatron._episodes.prompt_files import check_held_out_apart, with_revisions
from rl_megatron._episodes.task import load_tasks
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_other_models, find_policy, find_reward_model
from rl_megatron._families.spec import ModelSpec
from rl_megatron._generate.interface import Generator, Sampler
from rl_megatron._logs.dashboards import Dashboard, check_dashboard, forget_dashboards
from rl_megatron._logs.loggers import Guarded, TensorBoard, users_logger
from rl_megatron._run.crashes import guarding_user_code
from rl_megatron._run.restarts import Signature, logged_after
from rl_megatron._store.folder import RunFolder
from rl_megatron._store.manifest import settings_file

if TYPE_CHECKING:
    from rl_megatron._algorithm.losses import CustomLoss
    from rl_megatron._dist.launcher import LauncherName
    from rl_megatron._run.run import Run

_LOWEST_SERVER_TEMPERATURE = 0.01
_RAY_UPLOADS = "working_dir_files"  # where `ray job submit --working-dir` unpacks


def train(
    config: RunConfig,
    *,
    resume: bool | str | Path = False,
    overwrite: bool = False,
    reward: Callable[..., Any] | None = None,
    loss: "CustomLoss | None" = None,
    make_sampler: Callable[[], Sampler] | None = None,
    make_generator: Callable[[], Generator] | None = None,
    launcher: "LauncherName" = "local",
) -> list[dict[str, float]]:
    """Train until `config.steps` updates are made, and return the metrics of the new ones.

    Ranks and `resume` are as for `step`. `reward` replaces the configured one.
    `make_generator`, or its plain form `make_sampler`, is called on each rank for a source of
    answers to replace the built-in engine. With `launcher="ray"` the ranks are on a Ray cluster.
    """
    # A reward may call os.chdir.
    config = anchored(config)
    resume = anchored_path(resume)
    makers: dict[str, Any] = {"make_sampler": make_sampler, "make_generator": make_generator}
    _check_settings(config, [name for name, make in makers.items() if make is not None])
    if launcher == "local" and not launched_size():
        second_compiler.start_if_first_run()

    def prepare() -> tuple[RunConfig, Inputs]:
        if _RAY_UPLOADS in config.out.parts:
            raise InputError(
                f"--out {config.out}: Ray deletes a job's working directory, and the run with it. "
                "Give an absolute path on a file system that all nodes share"
            )
        check_code(config)
        for name in set(config.loggers) & set(DASHBOARDS):
            check_dashboard(name)
        earlier = _earlier_settings(config, resume, overwrite)
        pinned = _dated(with_revisions(config, earlier), earlier)

        def check_folder(models: Sequence[ModelSpec]) -> None:
            tables = [source.data for source in source_configs(config).values()]
            files = [
                x for t in tables for x in prompt_files(t.prompts) + prompt_files(t.eval_prompts)
            ]
            check_out(config.out, resume, overwrite, config, models, files)

        return pinned, prepare_inputs(pinned, reward, check_folder)

    with guarding_user_code():
        config, inputs = checked(prepare)

    from rl_megatron._dist.launch import find_launcher, launch_with_restarts

    # A lone rank is usually this process, which could not start itself again.
    ranks = find_launcher(launcher, isolated=config.max_restarts > 0, run=config)
    shipment = Shipment.of(config) if ranks.is_remote else Shipment()
    functions = {"reward": reward, **makers}
    work = _Training(config, inputs, resume, overwrite, loss, functions, shipment)
    return launch_with_restarts(ranks, config.layout, work.on_rank, config.max_restarts)


def prepare_inputs(
    config: RunConfig,
    reward: Callable[..., Any] | None = None,
    check: Callable[[Sequence[ModelSpec]], None] = lambda models: None,
) -> Inputs:
    """Read and check what a run draws from. `check` comes before the tokenizer, which is slow."""
    tasks = load_tasks(config, reward)
    prompts, held_out = read_sources(config, tasks)
    check_held_out_apart(source_configs(config))
    policy = find_policy(config)
    if needs_of(config.algorithm).samples and config.sampling.uses_servers:
        from rl_megatron._dist.server_plan import check_can_serve

        check_can_serve(config, policy)
    models = [policy, *find_other_models(config, policy).values()]
    check([*models, *filter(None, map(find_reward_model, source_configs(config).values()))])
    return gather_inputs(config, models, tasks, prompts, held_out)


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
    for name, source in source_configs(config).items():
        if source.data.skip_solved and not needs.rewards:
            key = key_of(name, "skip_solved")
            raise InputError(f"{key} works on rewards, which {algorithm.name} does not use")
        if sampling.overlong_tokens > source.sampling.max_new_tokens:
            key = key_of(name, "max_new_tokens")
            raise InputError(f"sampling.overlong_tokens is the last part of {key}, and is above it")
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
    sources = makers + [f"sampling.engine = {sampling.engine!r}"] * sampling.uses_servers
    if len(sources) > 1:
        raise InputError(f"{sources[0]} and {sources[1]} both name a sampler")
    if sampling.uses_servers:
        _check_servers(config)


def _check_servers(config: RunConfig) -> None:
    from rl_clients import Client

    engine: Any = config.sampling.engine
    if config.temperature < _LOWEST_SERVER_TEMPERATURE:
        raise InputError(f"temperature: servers need at least {_LOWEST_SERVER_TEMPERATURE}")
    if config.sampling.servers:  # the run gives these their addresses
        return
    try:
        Client(engine, config.sampling.urls)
    except ValueError as error:
        raise InputError(f"sampling.urls: {error}") from None


@dataclass(frozen=True)
class _Training:
    """What every rank is sent. `functions` are the arguments of `train` for episodes."""

    config: RunConfig
    inputs: Inputs
    resume: bool | str | Path
    overwrite: bool
    loss: "CustomLoss | None"
    functions: dict[str, Any]
    shipment: Shipment
    signature: Signature = field(default_factory=Signature)

    def on_rank(self, layout: Layout, restart: int) -> list[dict[str, float]]:
        from rl_megatron._dist.agree import from_all, on_first_rank
        from rl_megatron._dist.ranks import join
        from rl_megatron._logs.console import say
        from rl_megatron._run.run import start_run

        config = self.config.model_copy(update={"layout": layout})
        join(layout)
        if not all(from_all(self.shipment.is_here())):
            # In the run's folder, so that its stored settings work for `eval` and `replay` later.
            copies = config.out / "shipped"
            on_first_rank(lambda: self.shipment.write(copies))
            config = self.shipment.applied(config, copies)
        before = None
        if restart:
            say(f"restart {restart} of {config.max_restarts}, at --dp {layout.dp}")
            before = on_first_rank(lambda: self.signature.find(config.out))
        elif config.max_restarts and launched_size():
            say("max_restarts is ignored: whatever started these ranks has to start them again")
        resume, overwrite = (self.resume, self.overwrite) if before is None else (True, False)
        with (
            guarding_user_code(),
            start_run(config, config.out, resume, overwrite, self.loss, **self.functions) as run,
        ):
            folder = run.folder
            if not (resume and folder.is_own(resume)):
                on_first_rank(lambda: forget_dashboards(folder.path))
            if config.max_restarts and before is None:
                on_first_rank(lambda: self.signature.write(folder, run.logged_steps))
            history = self._steps(config, run)
            return (
                history if before is None else on_first_rank(lambda: logged_after(folder, before))
            )

    def _steps(self, config: RunConfig, run: "Run") -> list[dict[str, float]]:
        from rl_megatron._episodes.feeds import open_feed
        from rl_megatron._logs.console import say
        from rl_megatron._run.loop import run_loop
        from rl_megatron._run.trainer import numbers_of

        folder = run.folder
        for note in self.inputs.notes:
            say(note)
        run.reporter.add_logger(lambda: Guarded("tensorboard", TensorBoard(folder.path)))
        for name in config.loggers:
            if name in DASHBOARDS:
                run.reporter.add_logger(functools.partial(Dashboard, name, config, folder.path))
            else:
                run.reporter.add_logger(functools.partial(users_logger, name, config))

        def score(samples: Sequence[Sample]) -> dict[str, float]:
            return numbers_of(run.trainer.algorithm.evaluate(samples), config.algorithm.name)

        with open_feed(config, self.inputs, run.trainer.policy, score, **self.functions) as feed:
            return run_loop(config, run, feed)


def _earlier_settings(
    config: RunConfig, resume: bool | str | Path, overwrite: bool
) -> dict[str, Any]:
    """Those of the checkpoint that the run goes on from, if there is one."""
    with suppress(OSError, RuntimeError):  # `check_out` names these
        if resume and (checkpoint := RunFolder(config.out).starting_point(resume, overwrite)):
            return stored_settings(settings_file(checkpoint))
    return {}


def _dated(config: RunConfig, earlier: Mapping[str, Any]) -> RunConfig:
    """The settings with the date that chat templates see. A resumed run keeps the one it had."""
    if config.data.date is not None:
        return config
    try:
        date = datetime.date.fromisoformat(str(earlier["data.date"]))
    except (KeyError, ValueError):
        return config
    return config.model_copy(update={"data": config.data.model_copy(update={"date": date})})
