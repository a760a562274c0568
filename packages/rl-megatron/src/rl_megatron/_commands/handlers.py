"""From each command's parsed arguments to its call, and from its result to an exit code.

Each imports its command only when it runs, so that a mistake in a flag is reported at once.
"""

import argparse
from pathlib import Path
from typing import Any

from rl_megatron._commands.flags import settings
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.files import PYTHON_REWARD
from rl_megatron._dist.signals import ending_at_once
from rl_megatron._errors import InputError

# What a run needs, and a command that trains nothing does not.
_NO_RUN = {"out": "unused", "steps": 1, "data.prompts": "unused"}


@ending_at_once()
def run_train(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.preflight import checked
    from rl_megatron._commands.train import train

    config = checked(lambda: _run_settings(arguments))
    train(
        config, resume=arguments.resume, overwrite=arguments.overwrite, launcher=arguments.launcher
    )
    return 0


@ending_at_once()
def run_step(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.preflight import checked
    from rl_megatron._commands.step import step

    step(
        checked(lambda: settings(TrainerConfig, arguments)),
        arguments.rollouts,
        arguments.folder,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        reward_key=arguments.reward_key,
    )
    return 0


def run_verify(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.verify import default_layouts, verify_run, verify_update

    steps = arguments.updates
    rollouts = arguments.rollouts
    if steps is not None and steps < 1:
        raise InputError(f"--steps {steps}: it must be at least 1")
    if rollouts is None and arguments.config is None:
        raise InputError("give a run's CONFIG.toml, or --rollouts for one update")

    def at(layout: str) -> Any:
        # From one rank, as the file's own sizes would keep an axis from ever varying.
        keys = ["dp=1", "tp=1", "cp=1", "pp=1", "vpp=1", "ep=1", "etp=1", *layout.split(",")]
        extra = [f"layout.{key}" for key in keys]
        if rollouts is None:
            return _run_settings(arguments, extra=extra)
        return settings(TrainerConfig, arguments, extra)

    configs = {layout: at(layout) for layout in arguments.layouts or default_layouts(at("dp=1"))}
    if len({config.layout for config in configs.values()}) < 2:
        raise InputError("--layouts: give at least two different layouts to compare")
    if rollouts is None:
        return 0 if verify_run(configs, steps) else 1
    return 0 if verify_update(configs, rollouts, arguments.reward_key, steps or 1) else 1


def run_eval(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.evaluate import evaluate
    from rl_megatron._commands.preflight import checked
    from rl_megatron._store.folder import find_checkpoint
    from rl_megatron._store.manifest import settings_file

    def prepare() -> tuple[RunConfig, Path | None]:
        checkpoint = arguments.checkpoint and find_checkpoint(arguments.checkpoint, "--checkpoint")
        if arguments.config is not None and arguments.config.is_dir():
            own = find_checkpoint(arguments.config, "eval")
            checkpoint = checkpoint or own
            arguments.config = settings_file(own)
        return _run_settings(arguments, defaults=_NO_RUN), checkpoint

    config, checkpoint = checked(prepare)
    # It is no mistake: a run whose model has moved needs --model for the config and the tokenizer.
    if arguments.model and checkpoint and not arguments.checkpoint and not config.lora.is_on:
        print(
            "the weights are the checkpoint's. To evaluate those of --model, give the run's "
            "resolved.toml in place of its folder"
        )
    evaluate(config, checkpoint, arguments.folder, arguments.write_prompts, arguments.pass_rate)
    return 0


def run_serve(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.preflight import checked
    from rl_megatron._commands.serve import serve
    from rl_megatron._store.folder import find_checkpoint
    from rl_megatron._store.manifest import settings_file

    def prepare() -> tuple[RunConfig, Path | None]:
        path = Path(arguments.served).expanduser()
        checkpoint = None
        if path.suffix == ".toml":
            arguments.config = path
        elif path.is_dir() and not (path / "config.json").exists():
            checkpoint = find_checkpoint(path, "serve")
            arguments.config = settings_file(checkpoint)
        else:
            arguments.model = arguments.served
        return settings(RunConfig, arguments, defaults=_NO_RUN), checkpoint

    serve(*checked(prepare), arguments.host, arguments.port)
    return 0


def run_estimate(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.estimate import estimate

    config = settings(RunConfig, arguments, defaults=_NO_RUN)
    fits = estimate(
        config, arguments.devices, arguments.memory, arguments.prompt_tokens, arguments.cpu
    )
    return 0 if fits else 1


def run_check_model(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.check_model import check_model

    config = settings(TrainerConfig, arguments)
    return 0 if check_model(config, max_length=arguments.max_length) else 1


def run_replay(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.replay import replay

    def configure(kind: type[TrainerConfig], stored: dict[str, Any]) -> TrainerConfig:
        return settings(kind, arguments, defaults=stored)

    options = {"redraw": arguments.redraw, "top": arguments.top}
    return 0 if replay(arguments.run, arguments.step, configure, **options) else 1


def run_diff(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.diff import diff_runs

    return 0 if diff_runs(*arguments.runs) else 1


def run_plot(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.plot import plot_runs

    plot_runs(arguments.runs, arguments.out, arguments.metrics)
    print(f"wrote {arguments.out}")
    return 0


def run_report(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.report import write_report

    write_report(arguments.runs, arguments.out)
    print(f"wrote {arguments.out}")
    return 0


def _run_settings(arguments: argparse.Namespace, **options: Any) -> RunConfig:
    """For a command that scores answers, and so needs the reward itself."""
    config = settings(RunConfig, arguments, **options)
    if str(config.data.reward).startswith(PYTHON_REWARD):
        raise InputError(
            f"{arguments.config}: the run's reward was {config.data.reward}, passed to train(). "
            "Name its file with --set data.reward=FILE.py:NAME"
        )
    return config
