"""One process per launch. It forks the ranks, watches them and cleans up, even for a dead caller."""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection, Pipe, wait

import psutil

from rl_testing._job import Job, Outcome, Output
from rl_testing._rank import STACK_SIGNAL, run_rank

_POLL_SECONDS = 0.05
_CAUSE_SECONDS = 2.0  # How long a broken connection waits for its cause to be reported.
_STACK_SECONDS = 2.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def supervise(caller: Connection) -> None:
    """Run the caller's job. A caller that hangs up, at any point, ends it."""
    os.set_inheritable(caller.fileno(), False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans of the ranks become ours to stop.
    with contextlib.suppress(EOFError, ConnectionError):
        caller.send(os.getpid())
        job: Job = caller.recv()
        launch = _Launch(job, caller)
        try:
            try:
                launch.start()
                launch.watch()
            finally:
                launch.stop()
            launch.drain_output()
            caller.send(list(launch.outcomes.values()))
            caller.poll(None)
        finally:
            shutil.rmtree(job.directory, ignore_errors=True)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


class _Stream:
    """A rank's stdout or stderr, cut into lines."""

    def __init__(self, rank: int, name: str) -> None:
        self.rank, self.name = rank, name
        self.read_fd, self.write_fd = os.pipe()
        self.pending = b""

    def fileno(self) -> int:
        return self.read_fd

    def take_lines(self, data: bytes) -> Output:
        """Add `data` and return the lines it completes; no data completes the last one."""
        *lines, self.pending = (self.pending + data).split(b"\n")
        if not data and self.pending:
            lines, self.pending = [self.pending], b""
        return Output(self.rank, self.name, [line.decode(errors="replace") for line in lines])


class _Launch:
    def __init__(self, job: Job, caller: Connection) -> None:
        self.job, self.caller = job, caller
        self.pids: dict[int, int] = {}  # Ranks not yet reaped.
        self.reports: dict[int, Connection] = {}
        self.finished: list[Connection] = []
        self.streams: list[_Stream] = []
        self.outcomes: dict[int, Outcome] = {}  # In order of arrival.

    def start(self) -> None:
        for rank in range(self.job.world_size):
            self.reports[rank], report = Pipe()
            streams = [_Stream(rank, "stdout"), _Stream(rank, "stderr")]
            self.streams += streams
            pid = os.fork()
            if pid == 0:
                self._become_rank(rank, report, streams)
            self.pids[rank] = pid
            report.close()
            for stream in streams:
                os.close(stream.write_fd)

    def _become_rank(self, rank: int, report: Connection, streams: list[_Stream]) -> None:
        try:
            os.setpgid(0, 0)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for fd, stream in enumerate(streams, start=1):
                os.dup2(stream.write_fd, fd)
                os.close(stream.write_fd)
            for stream in self.streams:
                os.close(stream.read_fd)
            for connection in (self.caller, *self.reports.values()):
                connection.close()
            run_rank(self.job, rank, report)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def watch(self) -> None:
        """Return when every rank has an outcome, one has failed, or the time is up."""
        deadline = time.monotonic() + self.job.timeout
        echoed = False
        while self._running() and time.monotonic() < deadline:
            self._poll(_POLL_SECONDS)
            failures = [o for o in self.outcomes.values() if o.kind != "returned"]
            if not all(failure.is_echo for failure in failures):
                return
            if failures and not echoed:
                echoed, deadline = True, time.monotonic() + _CAUSE_SECONDS
        self._record_stacks()

    def _running(self) -> list[int]:
        return [rank for rank in self.pids if rank not in self.outcomes]

    def _poll(self, seconds: float) -> None:
        ready = wait([self.caller, *self.reports.values(), *self.streams], seconds)  # type: ignore[list-item]
        if self.caller in ready:
            raise EOFError
        for stream in [stream for stream in self.streams if stream in ready]:
            self._forward(stream)
        for rank in self._running():
            # A rank's children may hold its pipes open, so only waitpid can tell that it died.
            reaped, status = os.waitpid(self.pids[rank], os.WNOHANG)
            self._read_report(rank)
            if reaped:
                _kill_group(self.pids.pop(rank))
                self.outcomes.setdefault(rank, self._death(rank, status))
            if rank in self.outcomes and rank in self.reports:
                self.finished.append(self.reports.pop(rank))

    def _read_report(self, rank: int) -> None:
        if rank in self.reports and self.reports[rank].poll():
            try:
                self.outcomes[rank] = self.reports[rank].recv()
            except (EOFError, OSError):
                del self.reports[rank]

    def _death(self, rank: int, status: int) -> Outcome:
        code = os.waitstatus_to_exitcode(status)
        if code >= 0:
            summary = f"exited with code {code} before it returned"
        else:
            name = next((s.name for s in signal.Signals if s == -code), "a signal")
            summary = f"died of {name} (signal {-code})"
        return Outcome(rank, "died", summary, self._stack(rank))

    def _stack(self, rank: int) -> str:
        with contextlib.suppress(FileNotFoundError):
            return self.job.stack_file(rank).read_text(errors="replace")
        return ""

    def _record_stacks(self) -> None:
        ranks = self._running()
        for rank in ranks:
            os.kill(self.pids[rank], STACK_SIGNAL)
            os.kill(self.pids[rank], signal.SIGCONT)
        deadline = time.monotonic() + _STACK_SECONDS
        stacks: list[str] = []
        while ranks and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            previous, stacks = stacks, [self._stack(rank) for rank in ranks]
            if all(stacks) and stacks == previous:
                break
        for rank, stack in zip(ranks, stacks, strict=True):
            self.outcomes[rank] = Outcome(rank, "hung", "was still running", stack)

    def _forward(self, stream: _Stream) -> None:
        data = os.read(stream.read_fd, 1 << 16)
        if not data:
            self.streams.remove(stream)
        output = stream.take_lines(data)
        if output.lines:
            self.caller.send(output)

    def drain_output(self) -> None:
        while ready := wait(self.streams, 0):  # type: ignore[arg-type]
            for stream in [stream for stream in self.streams if stream in ready]:
                self._forward(stream)

    def stop(self) -> None:
        """Kill and reap the ranks and everything that they started."""
        for pid in self.pids.values():
            os.kill(pid, signal.SIGKILL)
            _kill_group(pid)
        for pid in self.pids.values():
            os.waitpid(pid, 0)
        with contextlib.suppress(ChildProcessError):
            while True:
                if os.waitpid(-1, os.WNOHANG)[0] == 0:
                    for orphan in psutil.Process().children():
                        os.kill(orphan.pid, signal.SIGKILL)
                    time.sleep(0.001)


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
