"""What the packages' pyproject.toml files say. It needs only the standard library."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PACKAGES: dict[str, dict[str, Any]] = {
    path.parent.name: tomllib.loads(path.read_text())["project"]
    for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}


def module_of(package: str) -> str:
    return package.replace("-", "_")


def name_of(requirement: str) -> str:
    """The project that a requirement names, spelt as an index spells it."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def requirements(package: str, extras: Iterable[str] = ()) -> list[str]:
    """What the package requires with these extras, and what the siblings among them require."""
    project = PACKAGES[package]
    own = list(project["dependencies"])
    for extra in extras:
        own += project["optional-dependencies"][extra]
    inherited = [requirements(name) for name in map(name_of, own) if name in PACKAGES]
    return sorted(set(own).union(*inherited))


def siblings(package: str, extras: Iterable[str] = ()) -> list[str]:
    """Those that an installer would look for on an index, unless it is given their paths."""
    return sorted(PACKAGES.keys() & map(name_of, requirements(package, extras)))


def third_parties(package: str, extras: Iterable[str] = ()) -> list[str]:
    return [line for line in requirements(package, extras) if name_of(line) not in PACKAGES]
