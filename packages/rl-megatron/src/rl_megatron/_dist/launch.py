"""Run a command's work on the ranks of a layout, and again if one of them is lost."""

import functools
import importlib.util
import math
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from rl_megatron._config import Layout, RunConfig
from rl_megatron._dist import torchrun
from rl_megatron._dist.launcher import JoinedJob, Launcher, LauncherName, NoRoom, RankLost, Starter
from rl_megatron._dist.local import LocalLauncher
from rl_megatron._dist.terminal import terminal_optional
from rl_megatron._errors import InputError, RunError, Stopped, add_line, shown

T = TypeVar("T")


def is_in_job() -> bool:
    """Whether this process is a rank already."""
    return dist.is_initialized() or bool(torchrun.launched_size())


def find_launcher(name: LauncherName = "local", **options: Any) -> Launcher:
    """The job's ranks if there are any, and else the launcher of that name."""
    if not is_in_job():
        return named_launcher(name, **options)
    if name != "local":
        raise InputError(
            f"--launcher {name}: this process is a rank already; run one command alone"
        )
    return JoinedJob()


def named_launcher(
    name: LauncherName,
    *,
    isolated: bool = False,
    shares_script: bool = True,
    shares_gpus: bool = False,
    run: RunConfig | None = None,
) -> Starter:
    """The first options are `LocalLauncher`'s. Ray also places the servers of a `run`."""
    if name == "local":
        return LocalLauncher(
            isolated=isolated, shares_script=shares_script, shares_gpus=shares_gpus
        )
    if name != "ray":
        raise InputError(f"launcher: {shown(name)} is neither 'local' nor 'ray'")
    if importlib.util.find_spec("ray") is None:
        raise InputError("--launcher ray needs Ray, which rl-megatron's `ray` extra installs")
    from rl_megatron._dist.ray_cluster import RayLauncher
    from rl_megatron._dist.server_plan import servers_to_place

    return RayLauncher(None if run is None else servers_to_place(run))


def launch(
    layout: Layout,
    work: Callable[..., T],
    *,
    for_check: bool = False,
    shares: Sequence[object] | None = None,
) -> T:
    """Run `work` on each rank of the layout, and return this rank's or rank 0's result.

    It joins the job's ranks if there are any. Ranks that it starts may each get one of `shares` as
    an argument. `for_check` is for comparing layouts, where speed matters little: even a single
    rank is then a new process, and ranks share the GPUs if there are too few.
    """
    calls = [functools.partial(work, share) for share in shares or ()]
    with _as_command():
        return find_launcher(isolated=for_check, shares_gpus=for_check).run(layout, calls or [work])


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
    stage = layout.tp // layout.etp * layout.cp
    dp = next((dp for dp in range(most, 0, -1) if dp * stage % layout.ep == 0), most)
    return layout.model_copy(update={"dp": dp, "ep": math.gcd(layout.ep, dp * stage)})
