"""Run a command's work on the ranks of a layout, and again if one of them is lost."""

import functools
import math
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist

from rl_megatron._config import Layout
from rl_megatron._dist import torchrun
from rl_megatron._dist.launcher import JoinedJob, Launcher, NoRoom, RankLost, Starter
from rl_megatron._dist.local import LocalLauncher
from rl_megatron._dist.terminal import terminal_optional
from rl_megatron._errors import RunError, Stopped, add_line

T = TypeVar("T")


def is_in_job() -> bool:
    """Whether this process is a rank already."""
    return dist.is_initialized() or bool(torchrun.launched_size())


def default_launcher(*, isolated: bool = False) -> Launcher:
    """The job's ranks if there are any, and else new ones on this host."""
    return JoinedJob() if is_in_job() else LocalLauncher(isolated=isolated)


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
    calls = [functools.partial(work, share) for share in shares or ()]
    with _as_command():
        return default_launcher(isolated=isolated).run(layout, calls or [work])


def launch_with_restarts(
    launcher: Launcher, layout: Layout, work: Callable[[Layout, int], T], max_restarts: int
) -> T:
    """As `launch`. `work` takes the layout that it runs at, and the number of restarts so far."""
    with _as_command():
        restart = 0
        present = layout
        while True:
            try:
                return launcher.run(present, [functools.partial(work, present, restart)])
            except NoRoom as error:
                if not restart:
                    raise
                present = _smaller(present, error)
            except RankLost as lost:
                if restart == max_restarts or not isinstance(launcher, Starter):
                    if restart:
                        add_line(lost, f"max_restarts ({restart}) is used up; go on with --resume")
                    raise
                print(f"rl-megatron: {lost}", file=sys.stderr, flush=True)
                launcher.after_loss(present, lost)
                restart += 1
                present = layout  # a node that was lost earlier may be back


@contextmanager
def _as_command() -> Iterator[None]:
    with terminal_optional():
        try:
            yield
        except Stopped as stop:
            torchrun.remember_stop(stop.number)  # all ranks agreed on it, so none has died
            if stop.number == signal.SIGINT:
                raise KeyboardInterrupt from None
            raise


def _smaller(layout: Layout, shortage: NoRoom) -> Layout:
    """The largest DP that fits. Only DP can shrink without giving a rank more of the model."""
    most = min(layout.dp - 1, shortage.room * layout.dp // layout.world_size)
    if not most:
        raise RunError(f"the run cannot go on, even at --dp 1: {shortage}\nGo on with --resume")
    # EP must divide a stage's ranks. A smaller EP gives each more experts, so it comes last.
    stage = layout.tp * layout.cp
    dp = next((dp for dp in range(most, 0, -1) if dp * stage % layout.ep == 0), most)
    return layout.model_copy(update={"dp": dp, "ep": math.gcd(layout.ep, dp * stage)})
