"""The `rl-megatron` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_megatron._config import PRESETS, RunConfig, TrainerConfig
from rl_megatron._config.files import ConfigT, parse_value, resolve
from rl_megatron._dist.quiet import quiet_libraries
from rl_megatron._errors import InputError, RunError

__all__ = ["main"]

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
# Each flag's key in the configuration, and how argparse reads it.
_MODEL_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--model": ("model", {"help": "a Hugging Face folder or hub name"}),
    "--algorithm": ("algorithm.name", {"choices": list(PRESETS), "help": "default: grpo"}),
    "--dtype": ("dtype", {"choices": ["float32", "bfloat16"], "help": "default: float32"}),
    "--lr": ("optimizer.lr", {"type": float, "help": "the policy's learning rate; default: 1e-6"}),
    "--seed": ("seed", {"type": int, "help": "default: 0"}),
    "--exact": ("exact", _SWITCH | {"help": "the same bits at every layout"}),
}
_LAYOUT_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--dp": ("layout.dp", {"type": int, "help": "data-parallel size"}),
    "--tp": ("layout.tp", {"type": int, "help": "tensor-parallel size"}),
    "--cp": ("layout.cp", {"type": int, "help": "context-parallel size"}),
    "--pp": ("layout.pp", {"type": int, "help": "pipeline stages"}),
    "--vpp": ("layout.vpp", {"type": int, "help": "virtual stages on each pipeline rank"}),
    "--ep": ("layout.ep", {"type": int, "help": "ranks that the experts are spread over"}),
    "--max-tokens": ("layout.max_tokens", {"type": int, "help": "per device in a micro-batch"}),
    "--distributed-optimizer": (
        "layout.distributed_optimizer",
        _SWITCH | {"help": "shard the optimizer's state over DP and CP"},
    ),
    "--recompute": ("layout.recompute", _SWITCH | {"help": "recompute each layer's activations"}),
}
_RUN_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--out": ("out", {"help": "the run's folder"}),
    "--steps": ("steps", {"type": int, "help": "updates in the whole run"}),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if the work failed, 2 for bad input, 130 on Ctrl-C."""
    arguments = _parser().parse_args(argv)
    quiet_libraries()
    try:
        return arguments.command(arguments)
    except (InputError, RunError) as error:
        print(f"rl-megatron: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(
            "rl-megatron: interrupted; --resume goes on from the last checkpoint", file=sys.stderr
        )
        return 130


def _train(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.preflight import checked
    from rl_megatron._commands.train import train

    config = checked(lambda: _settings(RunConfig, arguments))
    train(config, resume=arguments.resume, overwrite=arguments.overwrite)
    return 0


def _step(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.preflight import checked
    from rl_megatron._commands.step import step

    step(
        checked(lambda: _settings(TrainerConfig, arguments)),
        arguments.rollouts,
        arguments.folder,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        reward_key=arguments.reward_key,
    )
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.verify import default_layouts, verify

    if arguments.updates < 1:
        raise InputError(f"--steps {arguments.updates}: it must be at least 1")

    def at(layout: str) -> TrainerConfig:
        # From one rank, as the file's own sizes would keep an axis from ever varying.
        keys = ["dp=1", "tp=1", "cp=1", "pp=1", "vpp=1", "ep=1", *layout.split(",")]
        return _settings(TrainerConfig, arguments, [f"layout.{key}" for key in keys])

    configs = {layout: at(layout) for layout in arguments.layouts or default_layouts(at("dp=1"))}
    if len({config.layout for config in configs.values()}) < 2:
        raise InputError("--layouts: give at least two different layouts to compare")
    return 0 if verify(configs, arguments.rollouts, arguments.reward_key, arguments.updates) else 1


def _plot(arguments: argparse.Namespace) -> int:
    from rl_megatron._commands.plot import plot_runs

    plot_runs(arguments.runs, arguments.out, arguments.metrics)
    print(f"wrote {arguments.out}")
    return 0


def _settings(
    kind: type[ConfigT], arguments: argparse.Namespace, extra: Sequence[str] = ()
) -> ConfigT:
    overrides, flags = {}, {}
    for flag, (key, _) in (_MODEL_FLAGS | _LAYOUT_FLAGS | _RUN_FLAGS).items():
        if (value := vars(arguments).get(key)) is not None:
            overrides[key], flags[key] = value, flag
        elif arguments.config is None:
            flags[key] = flag
    for origin, assignments in (("--set", arguments.set), ("--layouts", extra)):
        for assignment in assignments:
            key, equals, text = (part.strip() for part in assignment.partition("="))
            if not equals:
                raise InputError(f"{origin} {assignment}: expected KEY=VALUE")
            overrides[key], flags[key] = parse_value(text), f"{origin} {key}"
    return resolve(kind, arguments.config, overrides, flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rl-megatron", description="PPO for language models on Megatron Core."
    )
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

    flags = _MODEL_FLAGS | _LAYOUT_FLAGS
    train = command("train", _train, "sample, score, update; repeat", flags | _RUN_FLAGS)
    train.add_argument("config", type=Path, metavar="CONFIG.toml")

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

    verify = command("verify", _verify, "compare the bits of an update over layouts", _MODEL_FLAGS)
    verify.set_defaults(exact=True)
    verify.add_argument("--layouts", nargs="+", metavar="LAYOUT", help="such as dp=1 tp=2,cp=2")
    verify.add_argument("--steps", dest="updates", type=int, default=1, help="updates to make")
    for sub in (step, verify):
        sub.add_argument("--rollouts", type=Path, required=True, help="JSON Lines or a slime dump")
        sub.add_argument("--reward-key", help="the entry to use where rewards are tables")
        sub.add_argument("--config", type=Path, help="a TOML file of settings")

    plot = command("plot", _plot, "draw the curves of one or more runs", {})
    plot.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    plot.add_argument("--out", type=Path, default=Path("curves.png"), help="default: curves.png")
    plot.add_argument("--metrics", nargs="+", metavar="NAME")
    return parser
