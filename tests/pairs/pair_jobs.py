"""Makes many commands in a few jobs, and leaves each one's result in a file."""

import contextlib
import faulthandler
import functools
import importlib
import io
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import torch.distributed as dist
from megatron_faults import Job
from megatron_fixtures import BACKEND, PRELOAD
from megatron_ray import Cluster
from pair_generator import Hashing

from rl_megatron.cli import main
from rl_testing import RankError, run_ranks

JOBS = 2  # at once
OWN_GENERATOR = "--own-generator"  # stands for `make_generator`, which has no flag
_PRELOAD = (*PRELOAD, "openai", "rl_envs.endpoint", "rl_clients", "pair_tasks", "pair_generator")
_SECONDS = 300  # for one command, after which its ranks print their stacks and end


class Result(NamedTuple):
    status: int | None  # `None` if a rank died or hung
    printed: str
    error: str

    @property
    def has_failed(self):
        """A replay's status of 1 may be only its verdict."""
        return self.status is None or "rl-megatron: " in self.error


def run_command(*arguments):
    out, error = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(error):
        status = _main(list(map(str, arguments)))
    return Result(status, out.getvalue(), error.getvalue())


def _main(arguments):
    if OWN_GENERATOR not in arguments:
        return main(arguments)
    module = importlib.import_module("rl_megatron._commands.train")
    train = functools.partial(module.train, make_generator=Hashing)
    with mock.patch.object(module, "train", train):
        return main([word for word in arguments if word != OWN_GENERATOR])


def side_by_side(jobs):
    jobs.sort(key=lambda job: -len(job[0]) * job[1])
    with ThreadPoolExecutor(JOBS) as pool:
        list(pool.map(lambda job: _make_all(*job), jobs))


def _make_all(commands, ranks):
    """In one job, or in more if a failure ends it."""
    while commands := [(path, command) for path, command in commands if not path.exists()]:
        try:
            options = {"backend": BACKEND, "preload": _PRELOAD}
            run_ranks(_on_rank, ranks, args=[commands], timeout=_SECONDS * len(commands), **options)
        except RankError as error:
            unmade = (path for path, _ in commands if not path.exists())
            next(unmade).write_text(json.dumps(Result(None, "", str(error))))


def _on_rank(commands):
    for path, command in commands:
        faulthandler.dump_traceback_later(_SECONDS, exit=True, file=sys.__stderr__)
        result = run_command(*command)
        if dist.get_rank() == 0:
            path.write_text(json.dumps(result))
        if result.has_failed:  # the ranks may now be out of step
            print(result.error)
            return


def launch_each(commands):
    """Each in a process that is no rank, and so starts its own."""
    with contextlib.ExitStack() as stack:
        environment = {}
        if any("ray" in command for _, command in commands):
            # Its workers import the generator by its module's name.
            with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
                environment = stack.enter_context(Cluster({"num_cpus": 4 * JOBS})).environment

        def make(some):
            options = {"backend": None, "preload": _PRELOAD, "timeout": _SECONDS * (1 + len(some))}
            run_ranks(_fork_each, 1, args=[some, environment], **options)

        with ThreadPoolExecutor(JOBS) as pool:
            list(pool.map(make, (commands[at::JOBS] for at in range(JOBS))))


def _fork_each(commands, environment):
    for path, command in commands:
        job = Job(*command, entry=_main, **environment)
        try:
            status = job.status(_SECONDS)
        except AssertionError:
            status = None
        path.write_text(json.dumps(Result(status, job.output, "" if status == 0 else job.output)))
