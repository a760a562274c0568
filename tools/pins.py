"""Rewrite the version pins and the `exclude-newer` date that end the root pyproject.toml.

Usage: python tools/pins.py UV [DATE]. The date defaults to the start of yesterday, in UTC.
"""

import datetime
import json
import subprocess
import sys
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parents[1] / "pyproject.toml"
MARKER = "# Everything below is written by `make pins`.\n"


def resolve(uv: str) -> list[str]:
    """The newest allowed version of everything, each with the markers that it applies under."""

    def run(*arguments: str) -> str:
        command = [uv, "--project", str(PYPROJECT.parent), *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    run("lock", "--upgrade")
    everything = ("--all-packages", "--all-extras", "--all-groups", "--no-emit-workspace")
    return run("export", *everything, "--no-hashes", "--no-header", "--no-annotate").splitlines()


def resolve_build_backend(uv: str, date: str) -> list[str]:
    command = [uv, "pip", "compile", "-", "--no-config", "--no-header", "--no-annotate", "--quiet"]
    command += ["--universal", "--exclude-newer", date]
    done = subprocess.run(
        command, input="hatchling\neditables", check=True, stdout=subprocess.PIPE, text=True
    )
    return done.stdout.splitlines()


def as_toml(key: str, pins: list[str]) -> str:
    return f"{key} = [\n" + "".join(f"    {json.dumps(pin)},\n" for pin in pins) + "]\n"


def main(uv: str, day: str | None = None) -> None:
    yesterday = datetime.datetime.now(datetime.UTC).date() - datetime.timedelta(days=1)
    date = f"{datetime.date.fromisoformat(day) if day else yesterday}T00:00:00Z"
    original = PYPROJECT.read_text()
    unpinned = original[: original.index(MARKER)] + MARKER + f'exclude-newer = "{date}"\n'
    PYPROJECT.write_text(unpinned)
    try:
        pins = as_toml("build-constraint-dependencies", resolve_build_backend(uv, date))
        pins += as_toml("constraint-dependencies", resolve(uv))
    except BaseException:
        PYPROJECT.write_text(original)
        raise
    PYPROJECT.write_text(unpinned + pins)


if __name__ == "__main__":
    main(*sys.argv[1:])
