"""What runs on Ray's nodes: an actor for a node's ranks, and one for each server."""

import codecs
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import ray

from rl_megatron._dist import loopback
from rl_megatron._dist.launcher import Report
from rl_megatron._dist.rank_process import HostRanks
from rl_megatron._dist.server_plan import ServerPlan


class News(NamedTuple):
    """What a node's ranks have reported and printed since last time."""

    reports: dict[int, Report]
    stdout: str
    stderr: str


class RayHost:
    """Starts and watches the ranks of one node, as the command does on its own host.

    The ranks are not actors themselves. A rank needs its main thread for signals and time limits,
    and an actor that is busy on that thread can be told nothing, not even to save and stop.
    """

    def __init__(
        self, ranks: range, threads: int, environment: Mapping[str, str], address: str
    ) -> None:
        on_gpus = bool(ray.get_gpu_ids())
        _set_environment({**_interface_for_gloo(address), **environment, "PYTHONUNBUFFERED": "1"})
        self._streams = _Stream(1), _Stream(2)
        with self._streams[0].capturing(), self._streams[1].capturing():
            self._ranks = HostRanks(ranks, threads, {}, on_gpus=on_gpus, shares_script=False)

    def exchange(self, messages: Sequence[bytes] = ()) -> News:
        """Begin a call if there are messages, and wait a moment. A short call needs only this."""
        if messages:
            self._ranks.send(messages)
        reports = self._ranks.receive()
        return News(reports, *(stream.read() for stream in self._streams))

    def signal(self, number: int) -> None:
        self._ranks.signal(number)

    def close(self) -> None:
        self._ranks.close()


class RayServer:
    """Keeps one vLLM or SGLang server running on the devices that Ray has given it."""

    def start(
        self, plan: ServerPlan, index: int, environment: Mapping[str, str], address: str
    ) -> str:
        """Its URL, before it is ready."""
        _set_environment(environment)
        self._process = plan.start(index, address)
        return self._process.url

    def is_there(self) -> bool:
        return True

    def close(self) -> None:
        self._process.close()


def _set_environment(defaults: Mapping[str, str]) -> None:
    """The node's own values come first, since its paths and interfaces may be its own."""
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if not ray.get_gpu_ids():  # any that the node has are not ours to use
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


class _Stream:
    """The ranks' stdout or stderr.

    Ray's own forwarding would put a prefix on each line, fold repeated ones, and may drop the last
    ones, which name an error. A file, unlike a pipe, never makes a rank wait for its reader.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the actor)
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Processes that start inside the block write here for good."""
        sys.stdout.flush()
        saved = os.dup(self._descriptor)
        os.dup2(self._file.fileno(), self._descriptor)
        try:
            yield
        finally:
            os.dup2(saved, self._descriptor)
            os.close(saved)

    def read(self) -> str:
        file = self._file.fileno()
        new = os.pread(file, os.fstat(file).st_size - self._offset, self._offset)
        self._offset += len(new)
        return self._decoder.decode(new)


def _interface_for_gloo(address: str) -> dict[str, str]:
    """The one with that address. gloo would go by the host's name, which may mean another."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return {loopback.INTERFACE_VARIABLE: name}
    return {}
