"""Which of the user's Python files belong together."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path


def imported_beside(programs: Sequence[Path]) -> list[Path]:
    """The files that these import from their own folders, directly or not."""
    roots = {program: program.parent for program in programs}
    found = list(roots)
    for file in found:  # which grows
        with suppress(OSError, SyntaxError, ValueError):
            for path in sorted(set(_candidates(file, roots[file]))):
                if path not in roots and path.is_file():
                    roots[path] = roots[file]
                    found.append(path)
    return [path for path in found if path not in programs]


def _candidates(file: Path, root: Path) -> Iterator[Path]:
    """Every file that one of its imports could run, if `root` is on Python's path."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        start = root
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            start = [root, *file.parents][min(node.level, len(file.parents))]
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        for name in names:
            place = start
            for part in filter(None, name.split(".")):
                yield place / f"{part}.py"
                place /= part
                yield place / "__init__.py"
