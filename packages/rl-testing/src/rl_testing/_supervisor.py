"""The supervisor forks one launch's ranks, watches them, and cleans up even if the caller dies."""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import psutil

from rl_testing._job import Job, LaunchResult, Output, RankOutcome
from rl_testing._matching import Matcher
from rl_testing._rank import STACK_SIGNAL, run_rank

_POLL_SECONDS = 0.05
_CAUSE_SECONDS = 3.0  # How long a skip or a broken connection waits for a real failure.
_STACK_SECONDS = 3.0
_EXIT_SECONDS = 3.0  # For the exit handlers of ranks that returned.
_ORPHAN_SECONDS = 1.0  # Between SIGTERM and SIGKILL.
_READ_BYTES = 1 << 16
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def supervise(caller: Connection, set_by_imports: dict[str, str]) -> None:
    """Run the caller's job. A caller that hangs up, at any point, ends it."""
    os.set_inheritable(caller.fileno(), False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans of the ranks become ours to stop.
    with contextlib.suppress(EOFError, ConnectionError):
        caller.send(os.getpid())
        job: Job = caller.recv()
        job.context.environ.update(set_by_imports)
        try:
            caller.send(_Supervisor(job, caller).run())
            caller.poll(None)  # It is reading the results.
        finally:
            shutil.rmtree(job.directory, ignore_errors=True)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


class _Stream:
    """A rank's stdout or stderr, cut into lines."""

    def __init__(self, rank: int, name: str) -> None:
        self.rank = rank
        self.name = name
        self.read_fd, self.write_fd = os.pipe()
        self._pending = b""

    def fileno(self) -> int:
        return self.read_fd

    def take_lines(self, data: bytes) -> Output:
        """Add `data` and return the lines that it completes. No data completes the last one."""
        *lines, self._pending = (self._pending + data).split(b"\n")
        if self._pending and (not data or len(self._pending) > _READ_BYTES):
            lines.append(self._pending)
            self._pending = b""
        return Output(self.rank, self.name, [line.decode(errors="replace") for line in lines])


class _Supervisor:
    def __init__(self, job: Job, caller: Connection) -> None:
        self.job = job
        self.caller = caller
        self.pids: dict[int, int] = {}  # Of the ranks that are not yet reaped.
        self.reports: dict[int, Connection] = {}
        self.streams: list[_Stream] = []
        self.outcomes: dict[int, RankOutcome] = {}
        self.matcher = Matcher()

    def run(self) -> LaunchResult:
        try:
            for rank in range(self.job.world_size):
                self._start(rank)
            self._watch()
            result = LaunchResult(list(self.outcomes.values()), self.matcher.mismatch)
            if self._kinds() == {"returned"} and not result.mismatch:
                self._release()
        finally:
            self._stop_ranks()
            _stop_orphans()
        while self._forward_output([], 0):
            pass
        return result

    def _start(self, rank: int) -> None:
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
            os.setpgid(0, 0)  # So that one signal reaches whatever the rank starts.
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for fd, stream in enumerate(streams, start=1):
                os.dup2(stream.write_fd, fd)
                os.close(stream.write_fd)
            # Inherited copies would keep these pipes open after their real owners close them.
            for stream in self.streams:
                os.close(stream.read_fd)
            for connection in (self.caller, *self.reports.values()):
                connection.close()
            run_rank(self.job, rank, report)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _watch(self) -> None:
        """Return when every rank has an outcome, one has failed, or the time is up."""
        deadline = time.monotonic() + self.job.timeout
        awaiting_cause = False
        while self._running() and time.monotonic() < deadline:
            self._poll()
            if self.matcher.mismatch or self._kinds() & {"raised", "died"}:
                return
            if self._kinds() - {"returned"} and not awaiting_cause:
                awaiting_cause = True
                deadline = time.monotonic() + _CAUSE_SECONDS
        self._record_stacks()

    def _kinds(self) -> set[str]:
        return {outcome.kind for outcome in self.outcomes.values()}

    def _running(self) -> list[int]:
        return [rank for rank in self.pids if rank not in self.outcomes]

    def _poll(self) -> None:
        if self.caller in self._forward_output([self.caller, *self.reports.values()]):
            raise EOFError("the caller hung up")
        # A rank's children may hold its pipes open, so only waitpid can tell that it died.
        statuses = {rank: os.waitpid(pid, os.WNOHANG) for rank, pid in self.pids.items()}
        # After waitpid, so that everything that was said before a death is heard with it.
        for rank in list(self.reports):
            self._read_reports(rank)
        for rank, (reaped, status) in statuses.items():
            if reaped:
                _terminate_group(self.pids.pop(rank))
                if rank not in self.outcomes:
                    self.outcomes[rank] = RankOutcome(
                        rank, "died", _describe_exit(status), self._stack(rank)
                    )
        self.matcher.look_for_deadlock()

    def _read_reports(self, rank: int) -> None:
        report = self.reports[rank]
        until = time.monotonic() + _POLL_SECONDS  # A busy rank must not starve the time-out.
        try:
            while report.poll():
                message = report.recv()
                if not isinstance(message, RankOutcome):
                    self.matcher.note(rank, message)
                else:
                    self.outcomes[rank] = message
                    if message.kind == "returned":
                        self.matcher.note_return(rank)
                if time.monotonic() > until:
                    break
        except (EOFError, OSError):
            del self.reports[rank]

    def _forward_output(self, others: list[Any], seconds: float = _POLL_SECONDS) -> list[Any]:
        """Wait for output or for one of `others`, and return whatever was ready."""
        watched: list[Any] = [*others, *self.streams]
        ready: list[Any] = wait(watched, seconds)
        for stream in (stream for stream in ready if isinstance(stream, _Stream)):
            data = os.read(stream.read_fd, _READ_BYTES)
            if not data:
                self.streams.remove(stream)
            output = stream.take_lines(data)
            if output.lines:
                self.caller.send(output)
        return ready

    def _stack(self, rank: int) -> str:
        with contextlib.suppress(FileNotFoundError):
            return self.job.stack_file(rank).read_text(errors="replace")
        return ""

    def _record_stacks(self) -> None:
        ranks = self._running()
        for rank in ranks:
            os.kill(self.pids[rank], STACK_SIGNAL)
            os.kill(self.pids[rank], signal.SIGCONT)  # A stopped rank could not answer.
        deadline = time.monotonic() + _STACK_SECONDS
        stacks: list[str] = []
        while ranks and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            previous, stacks = stacks, [self._stack(rank) for rank in ranks]
            if all(stacks) and stacks == previous:  # They have finished writing.
                break
        for rank, stack in zip(ranks, stacks, strict=True):
            self.outcomes[rank] = RankOutcome(rank, "hung", "was still running", stack)

    def _release(self) -> None:
        """Let the ranks run their exit handlers and leave."""
        for report in self.reports.values():
            with contextlib.suppress(OSError):
                report.send(None)
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.reports and self.pids and time.monotonic() < deadline:
            self._poll()

    def _stop_ranks(self) -> None:
        for pid in self.pids.values():
            os.kill(pid, signal.SIGKILL)
            _terminate_group(pid)
        for pid in self.pids.values():
            os.waitpid(pid, 0)


def _describe_exit(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"exited with code {code} before it returned"
    name = next((known.name for known in signal.Signals if known == -code), "a signal")
    return f"died of {name} (signal {-code})"


def _terminate_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGTERM)


def _stop_orphans() -> None:
    """End whatever the ranks started. SIGTERM comes first, so that shared memory is unlinked."""
    deadline = time.monotonic() + _ORPHAN_SECONDS
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                patient = time.monotonic() < deadline
                for orphan in psutil.Process().children():
                    os.kill(orphan.pid, signal.SIGTERM if patient else signal.SIGKILL)
                time.sleep(0.01)
