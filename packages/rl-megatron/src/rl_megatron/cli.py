"""The `rl-megatron` command."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from rl_megatron._commands.flags import EVAL_FLAGS, LAYOUT_FLAGS, MODEL_FLAGS, RUN_FLAGS, settings
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.files import PYTHON_REWARD
from rl_megatron._config.section import without_passwords
from rl_megatron._dist.quiet import quiet_libraries
from rl_megatron._dist.signals import ending_at_once, refuse_restart
from rl_megatron._dist.startup import collecting_rarely
from rl_megatron._dist.terminal import terminal_optional
from rl_megatron._errors import QUEUE_AGAIN, InputError, RunError, Stopped, failure_text

__all__ = ["main"]

# What a run needs, and a command that trains nothing does not.
_NO_RUN = {"out": "unused", "steps": 1, "data.prompts": "unused"}


@terminal_optional()
@collecting_rarely()
def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0; 1 for a failure, 2 for bad input, 75 after SIGTERM or SIGUSR1, 130 on Ctrl-C."""
    arguments = _parser().parse_args(argv)
    quiet_libraries()
    try:
        refuse_restart()
        return arguments.command(arguments)
    except (InputError, RunError) as error:
        print(f"rl-megatron: {error}", file=sys.stderr)
        if isinstance(error, Stopped):
            return QUEUE_AGAIN
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        hint = "; --resume goes on from the last checkpoint" if "resume" in arguments else ""
        print(f"rl-megatron: interrupted{hint}", file=sys.stderr)
        return 130
    except (Exception, SystemExit) as error:
        print(f"rl-megatron: {failure_text(error)}", file=sys.stderr)
        return 1


def _run_settings(arguments: argparse.Namespace, **options: Any) -> RunConfig:
    """For a command that scores answers, and so needs the reward itself."""
    config = settings(RunConfig, arguments, **options)
    if str(config.data.reward).startswith(PYTHON_REWARD):
        raise InputError(
            f"{arguments.config}: the run's reward was {config.data.reward}, passed to train(). "
            "Name its file with --set data.reward=FILE.py:NAME"
        )
    return config


@ending_at_once()
def _train(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.preflight import checked
    from rl_megatron._commands.train import train

    config = checked(lambda: _run_settings(arguments))
    train(
        config, resume=arguments.resume, overwrite=arguments.overwrite, launcher=arguments.launcher
    )
    return 0


@ending_at_once()
def _step(arguments: argparse.Namespace) -> int:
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


def _verify(arguments: argparse.Namespace) -> int:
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


def _eval(arguments: argparse.Namespace) -> int:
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

    evaluate(*checked(prepare), arguments.folder, arguments.write_prompts, arguments.pass_rate)
    return 0


def _serve(arguments: argparse.Namespace) -> int:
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


def _estimate(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.estimate import estimate

    config = settings(RunConfig, arguments, defaults=_NO_RUN)
    fits = estimate(
        config, arguments.devices, arguments.memory, arguments.prompt_tokens, arguments.cpu
    )
    return 0 if fits else 1


def _check_model(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.check_model import check_model

    config = settings(TrainerConfig, arguments)
    return 0 if check_model(config, max_length=arguments.max_length) else 1


def _replay(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.replay import replay

    def configure(kind: type[TrainerConfig], stored: dict[str, Any]) -> TrainerConfig:
        return settings(kind, arguments, defaults=stored)

    options = {"redraw": arguments.redraw, "top": arguments.top}
    return 0 if replay(arguments.run, arguments.step, configure, **options) else 1


def _diff(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.diff import diff_runs

    return 0 if diff_runs(*arguments.runs) else 1


def _plot(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.plot import plot_runs

    plot_runs(arguments.runs, arguments.out, arguments.metrics)
    print(f"wrote {arguments.out}")
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_passwords(message) if "://" in message else message)


def _report(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.report import write_report

    write_report(arguments.runs, arguments.out)
    print(f"wrote {arguments.out}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="rl-megatron", description="PPO for language models on Megatron Core.")
    version = f"rl-megatron {importlib.metadata.version('rl-megatron')}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str, flags: dict[str, Any]) -> Any:
        # Abbreviations would break when a later flag shares their letters.
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(command=run)
        for flag, (key, options) in flags.items():
            if not {"action", "choices"} & options.keys():
                options = options | {"metavar": flag[2:].upper()}
            sub.add_argument(flag, dest=key, **options)
        if flags:
            sub.add_argument(
                "--set",
                action="append",
                default=[],
                metavar="KEY=VALUE",
                help="any setting, such as algorithm.kl_coef=0.01",
            )
        return sub

    flags = MODEL_FLAGS | LAYOUT_FLAGS
    train = command("train", _train, "sample, score, update; repeat", flags | RUN_FLAGS)
    train.add_argument("config", type=Path, metavar="CONFIG.toml")
    train.add_argument(
        "--launcher",
        choices=["local", "ray"],
        default="local",
        help="start the ranks on this host, or on a running Ray cluster; default: local",
    )

    step = command("step", _step, "one update from rollouts made elsewhere", flags)
    step.add_argument("--out", dest="folder", type=Path, required=True, help="the run's folder")
    for sub in (train, step):
        sub.add_argument(
            "--resume",
            nargs="?",
            const=True,
            default=False,
            metavar="RUN",
            help="go on from the checkpoint in --out, or in another run",
        )
        sub.add_argument("--overwrite", action="store_true", help="discard the run in --out")

    verify = command(
        "verify", _verify, "compare a run's or an update's bits over layouts", MODEL_FLAGS
    )
    verify.set_defaults(exact=True)
    verify.add_argument("--layouts", nargs="+", metavar="LAYOUT", help="such as dp=1 tp=2,cp=2")
    verify.add_argument("config", type=Path, nargs="?", metavar="CONFIG.toml")
    verify.add_argument(
        "--steps", dest="updates", type=int, help="default: 1 with --rollouts, else 2 and the lag"
    )
    for sub in (step, verify):
        sub.add_argument(
            "--rollouts", type=Path, required=sub is step, help="JSON Lines or a slime dump"
        )
        sub.add_argument("--reward-key", help="the entry to use where rewards are tables")
    step.add_argument("--config", type=Path, help="a TOML file of settings")

    summary = "a model's or a checkpoint's rewards on held-out prompts"
    evaluate = command("eval", _eval, summary, flags | EVAL_FLAGS)
    evaluate.add_argument(
        "config",
        type=Path,
        nargs="?",
        metavar="CONFIG.toml|RUN",
        help="settings; or a run or one of its checkpoints, which brings both",
    )
    evaluate.add_argument("--checkpoint", type=Path, help="its weights replace the model's")
    evaluate.add_argument("--out", dest="folder", type=Path, help="for the figures and answers")
    evaluate.add_argument("--source", metavar="NAME", help="only this one of data.sources")
    evaluate.add_argument(
        "--write-prompts", type=Path, metavar="FILE", help="the prompts, with their pass rates"
    )
    evaluate.add_argument(
        "--pass-rate", type=float, nargs=2, metavar=("LOW", "HIGH"), help="write only these"
    )

    summary = "a run's policy or a model, on OpenAI's and Anthropic's routes"
    own = {name: flags[name] for name in ("--dtype", "--seed", "--exact", "--tp", "--pp")}
    serve = command("serve", _serve, summary, own)
    serve.set_defaults(config=None)
    serve.add_argument("served", metavar="RUN|MODEL", help="or a checkpoint, or CONFIG.toml")
    serve.add_argument("--host", default="127.0.0.1", help="others need RL_SERVE_API_KEY")
    serve.add_argument("--port", type=int, default=8000, help="0 takes a free one; default: 8000")

    estimate = command(
        "estimate", _estimate, "the memory of a run, and the layouts that fit", flags
    )
    estimate.add_argument("config", type=Path, nargs="?", metavar="CONFIG.toml")
    estimate.add_argument("--devices", type=int, required=True, help="over all nodes")
    estimate.add_argument("--memory", type=float, required=True, metavar="GIB", help="of each")
    estimate.add_argument(
        "--prompt-tokens", type=int, help="default: data.max_prompt_tokens, or 256"
    )
    estimate.add_argument("--cpu", action="store_true", help="the devices are processes on CPUs")

    summary = "compare a model with transformers, and with itself at other layouts"
    check = command("check-model", _check_model, summary, {"--dtype": MODEL_FLAGS["--dtype"]})
    check.set_defaults(config=None)
    check.add_argument("model", metavar="MODEL", help="a Hugging Face folder or hub name")
    check.add_argument(
        "--max-length", type=int, help="default: past its windows and rotary scaling"
    )

    summary = "make a step of a run again, check it against the log, and show what weighs most"
    replay = command("replay", _replay, summary, {"--model": MODEL_FLAGS["--model"]} | LAYOUT_FLAGS)
    replay.set_defaults(config=None)
    replay.add_argument("run", type=Path, metavar="RUN")
    replay.add_argument("--step", type=int, required=True, metavar="N")
    replay.add_argument("--redraw", action="store_true", help="draw even episodes that were kept")
    replay.add_argument("--top", type=int, default=5, help="samples and tokens to list; default: 5")

    diff = command("diff", _diff, "where two runs first differ, and in which settings", {})
    diff.add_argument("runs", type=Path, nargs=2, metavar="RUN")

    plot = command("plot", _plot, "draw the curves of one or more runs", {})
    plot.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    plot.add_argument("--out", type=Path, default=Path("curves.png"), help="default: curves.png")
    plot.add_argument("--metrics", nargs="+", metavar="NAME")

    report = command("report", _report, "one page with the curves and episodes of runs", {})
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    report.add_argument(
        "--out", type=Path, default=Path("report.html"), help="default: report.html"
    )
    return parser
