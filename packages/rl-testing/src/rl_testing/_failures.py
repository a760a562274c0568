"""Turns the ranks' outcomes into an error, with the first cause first."""

import linecache
import os
import re

from rl_testing._job import LaunchResult, RankOutcome

_CAUSES_FIRST = ["died", "raised", "xfailed", "skipped", "disconnected", "hung", "returned"]
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_PACKAGE = os.path.dirname(__file__) + os.sep


class RankError(RuntimeError):
    """A rank raised or died, the ranks ran out of time, or their collectives did not match.

    `rank` is the rank that failed first. It is None for a time-out or a mismatch.
    """

    __module__ = "rl_testing"

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def is_harness_file(file: str) -> bool:
    return file.startswith(_PACKAGE)


def error_for(result: LaunchResult, timeout: float) -> BaseException | None:
    """Return what the caller should raise, if anything."""
    if result.mismatch:
        return RankError(result.mismatch)
    outcomes = sorted(result.outcomes, key=lambda o: (_CAUSES_FIRST.index(o.kind), o.at))
    first = outcomes[0]
    if first.kind == "returned":
        return None
    if first.kind in ("skipped", "xfailed"):
        import pytest

        if first.kind == "xfailed":
            return pytest.xfail.Exception(first.summary)
        return pytest.skip.Exception(first.summary, _use_item_location=True)
    if first.kind == "hung":
        parts = [_paragraph(outcome) for outcome in sorted(outcomes, key=lambda o: o.rank)]
        return RankError("\n\n".join([f"timed out after {timeout:g} s", *parts]))
    parts = [_paragraph(outcome) for outcome in outcomes if outcome.kind != "returned"]
    return RankError("\n\n".join(parts), first.rank)


def _paragraph(outcome: RankOutcome) -> str:
    summary, detail = outcome.summary, outcome.detail
    if outcome.kind in ("died", "hung"):
        detail = _as_traceback(detail)
    if outcome.kind == "hung" and not detail:
        detail = "(it did not answer the request for its stack)"
    if outcome.kind == "returned":
        summary = "had returned"
    if outcome.kind in ("skipped", "xfailed"):
        summary = f"{outcome.kind}: {summary}"
    return f"rank {outcome.rank} {summary}\n{detail}".rstrip()


def _as_traceback(dump: str) -> str:
    """Put each thread of a `faulthandler` dump in the usual order, with its source lines."""
    threads: list[str] = []
    for block in reversed(dump.split("\n\n")):  # The main thread is dumped last.
        frames = [
            format_frame(re.sub(_ESCAPE, _unescape, file), int(line), name)
            for file, line, name in reversed(_DUMPED_FRAME.findall(block))
            if not is_harness_file(file) and file != "<string>"
        ]
        if frames:
            title = "Another thread" if threads else "Stack"
            threads.append("\n".join([f"{title} (most recent call last):", *frames]))
    return "\n".join(threads)


def _unescape(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16))


def format_frame(file: str, line: int, name: str) -> str:
    source = linecache.getline(file, line).strip()
    return f'  File "{file}", line {line}, in {name}\n    {source}'.rstrip()
