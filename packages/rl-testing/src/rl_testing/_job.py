"""What the caller, the supervisor and the ranks tell each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Context:
    """The part of the caller's process that a new Python process would inherit."""

    path: list[str]
    cwd: str
    environ: dict[str, str]


@dataclass(frozen=True)
class Job:
    """One launch. Calls and results travel as files, so their size never blocks a process."""

    directory: Path
    world_size: int
    backend: str | None
    timeout: float
    context: Context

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
class Outcome:
    """How one rank ended."""

    rank: int
    kind: Literal["returned", "raised", "died", "hung", "skipped", "xfailed"]
    summary: str = ""
    detail: str = ""
    # True for a broken connection, which is nearly always the echo of another rank's failure.
    is_echo: bool = False
