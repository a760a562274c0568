"""What the caller, the supervisor and the ranks tell each other."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rl_testing._layout import Layout
from rl_testing._modules import ModuleSource

Backend = Literal["gloo", "nccl"]
MegatronMode = Literal["auto", "real", "stand-in"]


@dataclass(frozen=True)
class ProcessContext:
    """The part of the caller's process that a new Python process would inherit."""

    path: list[str]
    cwd: str
    environ: dict[str, str]


@dataclass(frozen=True)
class Job:
    """One launch. Calls and results travel as files, so their size never blocks a process."""

    directory: Path
    world_size: int
    backend: Backend | None
    timeout: float
    check_collectives: bool
    layout: Layout | None
    megatron: MegatronMode | None
    context: ProcessContext
    modules: dict[str, ModuleSource]

    @property
    def call_file(self) -> Path:
        return self.directory / "call"

    def result_file(self, rank: int) -> Path:
        return self.directory / f"result-{rank}"

    def stack_file(self, rank: int) -> Path:
        return self.directory / f"stack-{rank}"


@dataclass(frozen=True)
class Output:
    """Whole lines that a rank printed."""

    rank: int
    stream: str
    lines: list[str]


@dataclass(frozen=True)
class RankOutcome:
    """How one rank ended.

    "disconnected" is a broken connection that c10d or gloo reports: nearly always the echo of a
    failure on another rank. The detail of "died" and "hung" is a dump from `faulthandler`.
    """

    rank: int
    kind: Literal["returned", "raised", "died", "skipped", "xfailed", "disconnected", "hung"]
    summary: str = ""
    detail: str = ""
    at: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class LaunchResult:
    """The supervisor's last message. Ranks that were stopped early have no outcome."""

    outcomes: list[RankOutcome]
    mismatch: str | None
