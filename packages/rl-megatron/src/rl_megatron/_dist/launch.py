"""Run a command's work on the ranks of a layout.

The processes are `multiprocessing`'s. torch's launchers, `elastic_launch` and `start_processes`,
cannot supervise them: the first kills its ranks 30 s after a signal, while they may be saving, and
both name the first rank that they see end, which is often only a victim of another's failure.
"""

import contextlib
import functools
import multiprocessing
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from rl_megatron._config import Layout
from rl_megatron._dist import signals, torchrun
from rl_megatron._dist.memory import ESTIMATE
from rl_megatron._dist.rank_process import RankProcess, Report
from rl_megatron._dist.terminal import terminal_optional
from rl_megatron._dist.world import check_gpus
from rl_megatron._errors import RunError, Stopped

T = TypeVar("T")

_POLL_SECONDS = 0.1
# After one rank's failure: for the others' causes, or, if all are sound, for them to close.
_GRACE_SECONDS = 0.5
_CLOSING_SECONDS = 60


@terminal_optional()
def launch(
    layout: Layout,
    work: Callable[..., T],
    *,
    isolated: bool = False,
    shares: Sequence[object] | None = None,
) -> T:
    """Run `work` on each rank of the layout, and return this rank's or rank 0's result.

    It joins the job's ranks if there are any. A single rank is this process, unless `isolated`
    asks for a new one. Ranks that it starts may each get one of `shares` as an argument.
    """
    calls: list[Callable[[], T]] = [functools.partial(work, share) for share in shares or ()]
    calls = calls or [work] * layout.world_size
    try:
        if dist.is_initialized() or torchrun.launched_size():
            return work()
        gpus = check_gpus(layout)
        return (
            _in_this_process(*calls)
            if len(calls) == 1 and not isolated
            else _in_new_processes(calls, gpus)
        )
    except Stopped as stop:
        torchrun.remember_stop(stop.number)  # all ranks agreed on it, so none has died
        if stop.number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise


def _in_this_process(work: Callable[[], T]) -> T:
    from rl_megatron._dist.ranks import leave

    try:
        return work()
    finally:
        leave()  # so that the next call can have another layout


def _in_new_processes(calls: Sequence[Callable[[], T]], gpus: int) -> T:
    # Importing Megatron may start CUDA, which does not survive a fork.
    multiprocessing.set_forkserver_preload(["torch" if gpus else "rl_megatron._commands.preload"])
    threads = max(1, torch.get_num_threads() // len(calls))
    ranks: list[RankProcess] = []

    def give_up(number: int, _: object) -> NoReturn:
        raise signals.stopped_by(number)

    with signals.handling(signals.notices(), give_up), contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rl-megatron-")))
        for rank, work in enumerate(calls):
            ranks.append(RankProcess(rank, work, folder, len(calls), threads))
            cleanup.callback(ranks[-1].end)
        with signals.listening():
            return _outcome(ranks, _reports(ranks))


def _reports(ranks: list[RankProcess]) -> dict[int, Report | None]:
    """Wait for all ranks, or for a little longer than the first failure. `None` is a death."""
    reports: dict[int, Report | None] = {}
    deadline = float("inf")
    has_told = False
    while len(reports) < len(ranks) and time.monotonic() < deadline:
        if not has_told and (number := signals.received()):
            has_told = True
            for rank in ranks:  # they ignore Ctrl-C itself, which a terminal sends to them all
                rank.send(signal.SIGUSR1 if number == signal.SIGINT else number)
        waiting = {at: rank for at, rank in enumerate(ranks) if at not in reports}
        wait([rank.pipe for rank in waiting.values()], _POLL_SECONDS)
        for at, rank in waiting.items():
            if rank.is_alive() and not rank.pipe.poll():
                continue
            report = reports[at] = rank.report()
            if report is None or report.error is not None:
                is_sound = report is not None and report.is_shared
                patience = _CLOSING_SECONDS if is_sound else _GRACE_SECONDS
                deadline = min(deadline, time.monotonic() + patience)
    return reports


def _outcome(ranks: list[RankProcess], reports: dict[int, Report | None]) -> Any:
    """Rank 0's result, or the first cause of a failure: the others follow from it."""
    number = signals.received()
    for at, report in reports.items():
        if report is not None:
            continue
        code = ranks[at].end()
        if number is not None and code != -signal.SIGKILL:  # before it had begun to listen
            raise signals.stopped_by(number)
        how = f"of {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
        if code == -signal.SIGKILL:
            how += f". If memory ran out, lower --max-tokens or try --recompute; {ESTIMATE}"
        raise RunError(f"rank {at} died {how}")
    told = {at: report for at, report in reports.items() if report is not None}
    for report in sorted(told.values(), key=lambda report: report.time):
        if isinstance(report.error, Stopped) and number == signal.SIGINT:
            raise KeyboardInterrupt
        if report.error is not None:
            raise report.error
    return told[0].result
