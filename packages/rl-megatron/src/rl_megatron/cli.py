"""The `rl-megatron` command: its flags and its exit codes."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from rl_megatron._commands import handlers
from rl_megatron._commands.flags import EVAL_FLAGS, LAYOUT_FLAGS, MODEL_FLAGS, RUN_FLAGS
from rl_megatron._config.section import without_passwords
from rl_megatron._dist.quiet import quiet_libraries
from rl_megatron._dist.signals import refuse_restart
from rl_megatron._dist.startup import collecting_rarely
from rl_megatron._dist.terminal import terminal_optional
from rl_megatron._errors import QUEUE_AGAIN, InputError, RunError, Stopped, failure_text

__all__ = ["main"]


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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_passwords(message) if "://" in message else message)


def _parser() -> argparse.ArgumentParser:
    description = "RL post-training for language models on Megatron Core: GRPO, PPO, DPO and more."
    parser = _Parser(prog="rl-megatron", description=description)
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
    train = command("train", handlers.run_train, "sample, score, update; repeat", flags | RUN_FLAGS)
    train.add_argument("config", type=Path, metavar="CONFIG.toml")
    train.add_argument(
        "--launcher",
        choices=["local", "ray"],
        default="local",
        help="start the ranks on this host, or on a running Ray cluster; default: local",
    )

    step = command("step", handlers.run_step, "one update from rollouts made elsewhere", flags)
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
        "verify",
        handlers.run_verify,
        "compare a run's or an update's bits over layouts",
        MODEL_FLAGS,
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
    evaluate = command("eval", handlers.run_eval, summary, flags | EVAL_FLAGS)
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
    serve = command("serve", handlers.run_serve, summary, own)
    serve.set_defaults(config=None)
    serve.add_argument("served", metavar="RUN|MODEL", help="or a checkpoint, or CONFIG.toml")
    serve.add_argument("--host", default="127.0.0.1", help="others need RL_SERVE_API_KEY")
    serve.add_argument("--port", type=int, default=8000, help="0 takes a free one; default: 8000")

    estimate = command(
        "estimate", handlers.run_estimate, "the memory of a run, and the layouts that fit", flags
    )
    estimate.add_argument("config", type=Path, nargs="?", metavar="CONFIG.toml")
    estimate.add_argument("--devices", type=int, required=True, help="over all nodes")
    estimate.add_argument("--memory", type=float, required=True, metavar="GIB", help="of each")
    estimate.add_argument(
        "--prompt-tokens", type=int, help="default: data.max_prompt_tokens, or 256"
    )
    estimate.add_argument("--cpu", action="store_true", help="the devices are processes on CPUs")

    summary = "compare a model with transformers, and with itself at other layouts"
    check = command(
        "check-model", handlers.run_check_model, summary, {"--dtype": MODEL_FLAGS["--dtype"]}
    )
    check.set_defaults(config=None)
    check.add_argument("model", metavar="MODEL", help="a Hugging Face folder or hub name")
    check.add_argument(
        "--max-length", type=int, help="default: past its windows and rotary scaling"
    )

    summary = "make a step of a run again, check it against the log, and show what weighs most"
    replay = command(
        "replay", handlers.run_replay, summary, {"--model": MODEL_FLAGS["--model"]} | LAYOUT_FLAGS
    )
    replay.set_defaults(config=None)
    replay.add_argument("run", type=Path, metavar="RUN")
    replay.add_argument("--step", type=int, required=True, metavar="N")
    replay.add_argument("--redraw", action="store_true", help="draw even episodes that were kept")
    replay.add_argument("--top", type=int, default=5, help="samples and tokens to list; default: 5")

    diff = command(
        "diff", handlers.run_diff, "where two runs first differ, and in which settings", {}
    )
    diff.add_argument("runs", type=Path, nargs=2, metavar="RUN")

    plot = command("plot", handlers.run_plot, "draw the curves of one or more runs", {})
    plot.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    plot.add_argument("--out", type=Path, default=Path("curves.png"), help="default: curves.png")
    plot.add_argument("--metrics", nargs="+", metavar="NAME")

    report = command(
        "report", handlers.run_report, "one page with the curves and episodes of runs", {}
    )
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    report.add_argument(
        "--out", type=Path, default=Path("report.html"), help="default: report.html"
    )
    return parser
