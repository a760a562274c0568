"""Print the package that a tag such as rl-cp-v0.1.0 releases, or say why it may not.

Usage: python tools/release.py TAG
"""

import subprocess
import sys
from collections.abc import Collection

from workspace import PACKAGES, ROOT, siblings


def package_to_release(tag: str, tags: Collection[str]) -> str:
    package = tag.rpartition("-v")[0]
    if package not in PACKAGES:
        raise ValueError(f"{tag!r} is not NAME-vVERSION with one of {', '.join(PACKAGES)}")
    project = PACKAGES[package]
    if tag != f"{package}-v{project['version']}":
        raise ValueError(f"the tag is {tag}, but {package} has version {project['version']}")
    # A published package must not name a sibling whose name a stranger could still take.
    needed = siblings(package, project.get("optional-dependencies", {}))
    earlier = [f"{name}-v{PACKAGES[name]['version']}" for name in needed]
    if missing := [name for name in earlier if name not in tags]:
        raise ValueError(f"{package} names its siblings, so first release {', '.join(missing)}")
    return package


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    known = subprocess.check_output(["git", "tag"], cwd=ROOT, text=True).split()
    try:
        print(package_to_release(sys.argv[1], known))
    except ValueError as error:
        sys.exit(f"release: {error}")
