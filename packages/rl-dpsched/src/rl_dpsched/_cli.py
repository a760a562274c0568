"""`rl-dpsched plan FILE`: what each layout would waste on these samples."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from rl_dpsched._checks import round_up
from rl_dpsched._cost import CostModel
from rl_dpsched._files import read_samples
from rl_dpsched._layout import Layout
from rl_dpsched._plan import Plan
from rl_dpsched._planner import plan
from rl_dpsched._text import read_config
from rl_dpsched._waste import Waste, waste_of

_TABLE_VERSION = 1
_MOST_PANELS = 24
_COLUMNS = {
    "dp": "d",
    "cp": "d",
    "tp": "d",
    "max_tokens": "d",
    "micro_batches": ".6g",
    "peak_tokens": "d",
    "over_cap": "d",
    "fill": ".1%",
    "balance": ".4f",
    "padding": ".2%",
    "idle": ".2%",
    "bubble": ".2%",
    "waste": ".2%",
}
_LEGEND = """\
columns:
  micro_batches  on each rank, in an average step
  peak_tokens    the most tokens on one GPU at once, which sets activation memory
  over_cap       samples longer than the cap; each sits alone
  fill           share of the micro-batches' capacity in use
  balance        the busiest rank over max(mean rank, heaviest sample)
  padding        share of tokens that are padding
  idle           share of time that ranks wait for the busiest one
  bubble         estimated share of time that the pipeline fills and drains
  waste          padding, idle and bubble together; communication is not modelled
"""


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        _run(args)
    except (OSError, ValueError, TypeError) as error:
        print(f"rl-dpsched: error: {error}", file=sys.stderr)
        return 2
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rl-dpsched", description="Plan RL training steps.")
    parser.add_argument("--version", action="version", version=version("rl-dpsched"))
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "plan",
        help="compare layouts on a file of lengths or rollouts",
        description="Plan a file's samples at each layout, and show what each would waste.",
        epilog=_LEGEND,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = command.add_argument
    add("file", type=Path, metavar="FILE", help="lengths or rollouts: text, CSV, JSON, JSON Lines")
    add("--length-field", metavar="NAME", help="the field or column that holds the length")
    add("--model", type=Path, metavar="PATH", help="a config.json or its folder, to count FLOPs")

    ranks = command.add_mutually_exclusive_group().add_argument
    ranks("--gpus", type=_positive, metavar="N", help="GPUs in all, which sets DP (default: 8)")
    ranks("--dp", type=_positive, nargs="+", metavar="N", help="data-parallel sizes to try")
    for flags, default, text in [
        (["--cp"], None, "context-parallel sizes to try (default: 1 2 4, or 1 with --dp)"),
        (["--tp"], [1], "sequence-sharding tensor-parallel sizes to try (default: 1)"),
        (
            ["--max-tokens", "--max-tokens-per-gpu"],
            None,
            "caps to try (default: one that fits the longest sample, twice and four times that)",
        ),
    ]:
        add(*flags, type=_positive, nargs="+", metavar="N", default=default, help=text)
    for flag, number, text in [
        ("--pp", 1, "pipeline stages (default: 1)"),
        ("--vpp", 1, "virtual stages on each (default: 1)"),
        ("--micro-batch-group", None, "micro-batches come in multiples (default: pp with --vpp)"),
        ("--chunk", 1, "exact mode's chunk of tokens (default: 1)"),
        ("--global-batch-size", None, "rollouts in a step (default: all)"),
    ]:
        add(flag, type=_positive, metavar="N", default=number, help=text)
    add("--pad-to", choices=["longest"], help="for a trainer that pads and does not pack")
    add("--json", action="store_true", help="print the table as JSON")
    add("--plot", type=Path, metavar="IMAGE", help="draw ranks against time: .png, .svg or .pdf")
    add("--out", type=Path, metavar="JSON", help="save the plan, when there is one layout")
    return parser


def _run(args: argparse.Namespace) -> None:
    lengths, ids = read_samples(args.file, args.length_field)
    cost = CostModel.from_hf_config(read_config(args.model)) if args.model else None
    layouts = _layouts(args, max(lengths))
    _check_outputs(args, len(layouts))
    rollouts = len(set(ids))
    per_step = args.global_batch_size
    if per_step and per_step > rollouts:
        raise ValueError(f"--global-batch-size is {per_step}, but there are {rollouts} rollouts")
    plans = [
        plan(
            lengths,
            layout,
            rollout_ids=ids,
            global_batch_size=per_step,
            cost=cost,
            leftover="carry",
        )
        for layout in layouts
    ]
    summary = {
        "samples": len(lengths),
        "rollouts": rollouts,
        "tokens": sum(lengths),
        "longest": max(lengths),
        "steps": len(plans[0].steps),
        "leftover_samples": len(plans[0].leftover),
        "cost": "flops" if cost else "tokens",
    }
    rows = [waste_of(each, args.pp, args.vpp) for each in plans]
    if args.json:
        print(
            json.dumps(
                {"version": _TABLE_VERSION, **summary, "layouts": list(map(asdict, rows))}, indent=2
            )
        )
    else:
        print(", ".join(f"{name.replace('_', ' ')}: {value}" for name, value in summary.items()))
        if not cost:
            print("Pass --model to count attention, which makes long samples cost more a token.")
        print("\n" + _table(rows))
    _write_outputs(args, plans)


def _layouts(args: argparse.Namespace, longest: int) -> list[Layout]:
    gpus = args.gpus or 8
    group = args.micro_batch_group or (args.pp if args.vpp > 1 else 1)
    if args.vpp > 1 and args.pp == 1:
        raise ValueError("--vpp needs --pp of 2 or more")
    layouts = []
    for tp, cp in product(args.tp, args.cp or ([1] if args.dp else [1, 2, 4])):
        replica = tp * cp * args.pp
        if not args.dp and gpus % replica:
            if args.cp or cp == 1:
                raise ValueError(
                    f"--gpus {gpus} is not a multiple of tp {tp} * cp {cp} * pp {args.pp}"
                )
            continue
        for dp in args.dp or [gpus // replica]:
            layout = Layout(dp=dp, cp=cp, tp=tp, micro_batch_group=group, chunk=args.chunk)
            layout = replace(layout, pad_to=args.pad_to)
            caps = args.max_tokens or _default_caps(layout, longest)
            layouts += [replace(layout, max_tokens_per_gpu=cap) for cap in caps]
    return list(dict.fromkeys(layouts))


def _default_caps(layout: Layout, longest: int) -> list[int]:
    needed = layout.micro_batch_tokens([longest]) // layout.cp
    cap = round_up(needed, min(1024, 1 << (needed - 1).bit_length()))
    return [cap, 2 * cap, 4 * cap]


def _check_outputs(args: argparse.Namespace, layouts: int) -> None:
    """Refuse before any planning what could not be written after it."""
    narrow = f"there are {layouts}; choose with --dp, --cp and --max-tokens"
    if args.out and layouts > 1:
        raise ValueError(f"--out saves one layout and {narrow}")
    if args.plot and layouts > _MOST_PANELS:
        raise ValueError(f"--plot draws at most {_MOST_PANELS} layouts and {narrow}")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, got {args.plot}")
    if args.plot and find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: install it, or this package's plot extra")
    inputs = [args.file, *([args.model, args.model / "config.json"] if args.model else [])]
    for flag, path in (("--out", args.out), ("--plot", args.plot)):
        if path and not path.parent.is_dir():
            raise ValueError(f"{flag}: there is no folder {path.parent}")
        if path and path.exists() and any(p.exists() and path.samefile(p) for p in inputs):
            raise ValueError(f"{flag} would overwrite the input {path}")


def _write_outputs(args: argparse.Namespace, plans: list[Plan]) -> None:
    if args.out:
        args.out.write_text(plans[0].to_json() + "\n", encoding="utf-8")
    if args.plot:
        from rl_dpsched._picture import draw

        draw(plans).savefig(args.plot, dpi=120)


def _table(rows: list[Waste]) -> str:
    columns = [
        [name, *(format(getattr(row, name), spec) for row in rows)]
        for name, spec in _COLUMNS.items()
    ]
    aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(line) for line in zip(*aligned, strict=True))
