"""Rewrite the version pins and the `exclude-newer` date that end the root pyproject.toml.

Usage: python tools/pins.py UV [DATE]. The date defaults to the start of yesterday, in UTC.
"""

import datetime
import json
import subprocess
import sys
from collections import Counter

from workspace import ROOT, name_of

PYPROJECT = ROOT / "pyproject.toml"
MARKER = "# Everything below is written by `make pins`.\n"


def run_uv(uv: str, *arguments: str) -> str:
    command = [uv, "--project", str(ROOT), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def resolve(uv: str) -> list[str]:
    """The newest allowed version of everything."""
    run_uv(uv, "lock", "--upgrade")
    everything = ("--all-packages", "--all-extras", "--all-groups", "--no-emit-workspace")
    bare = ("--no-hashes", "--no-header", "--no-annotate")
    pins = run_uv(uv, "export", *everything, *bare).splitlines()
    # A marker is needed only to choose between versions. Others make uv solve for platforms
    # that torch has no wheels for.
    versions = Counter(map(name_of, pins))
    return [pin if versions[name_of(pin)] > 1 else pin.partition(" ;")[0] for pin in pins]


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
        PYPROJECT.write_text(unpinned + pins)
        run_uv(uv, "lock")
    except BaseException:
        PYPROJECT.write_text(original)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
