"""The `rl-detcollective` command."""

import argparse
import os
import re
from collections.abc import Sequence
from datetime import timedelta
from importlib.metadata import version

import torch
import torch.distributed as dist

from ._check import compare_bits, time_all_reduce
from ._collectives.api import DeterministicCollective

_UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_LAUNCH = "torchrun --nproc-per-node 2 --no-python rl-detcollective check"


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12})([KMG]iB)?", text)
    size = int(match[1]) * _UNITS[match[2] or ""] if match else 0
    if not 4 <= size <= 4 << 30:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 4 to 4GiB, such as 16MiB")
    return size


def _size_text(size: int) -> str:
    unit = max((name for name in _UNITS if size % _UNITS[name] == 0), key=_UNITS.__getitem__)
    return f"{size // _UNITS[unit]} {unit or 'B'}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rl-detcollective")
    parser.add_argument("--version", action="version", version=version("rl-detcollective"))
    check = parser.add_subparsers(required=True, dest="command").add_parser(
        "check",
        help="verify bit equality on this cluster, and time it beside the stock all-reduce",
        description=f"Start it on every host, as in: {_LAUNCH}",
    )
    check.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    check.add_argument(
        "--sizes",
        nargs="+",
        type=_size,
        default=[1 << 10, 64 << 10, 1 << 20, 16 << 20],
        metavar="SIZE",
        help="message sizes to time (default: 1KiB 64KiB 1MiB 16MiB)",
    )
    check.add_argument(
        "--timeout", type=int, default=120, help="seconds to wait for a rank (default: 120)"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if not 1 <= options.timeout <= 86400:
        parser.error("--timeout must be from 1 to 86400 seconds")
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        parser.error(f"check runs under torchrun, as in: {_LAUNCH}")
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0))
        found = torch.cuda.device_count()
        if index >= found:
            parser.error(f"local rank {index} needs a GPU, and {found} are visible")
        torch.cuda.set_device(index)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=options.timeout))
    try:
        return _report(device, backend, options.sizes)
    finally:
        dist.destroy_process_group()


def _report(device: torch.device, backend: str, sizes: Sequence[int]) -> int:
    def say(line: str) -> None:
        if dist.get_rank() == 0:
            print(line, flush=True)

    with DeterministicCollective(device=device) as collective:
        say(f"{collective.world_size} ranks on {device.type}, transport: {collective.transport}\n")
        passed = True
        for name, wrong_ranks in compare_bits(collective):
            say(f"{name:<48}{f'DIFFERS on ranks {wrong_ranks}' if wrong_ranks else 'same bits'}")
            passed &= not wrong_ranks
        say(f"\n{'all-reduce':>10}{'tree':>13}{backend:>13}{'speed-up':>10}")
        for size in sizes:
            tree, stock = time_all_reduce([collective], size)
            say(
                f"{_size_text(size):>10}{tree * 1e3:>10.3f} ms{stock * 1e3:>10.3f} ms"
                f"{stock / tree:>9.2f}x"
            )
    say("\nPASS" if passed else "\nFAIL")
    return 0 if passed else 1
