"""Tables for the terminal."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is text, and the others are numbers, which line up on the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows)
    return "\n".join(line.rstrip() for line in lines)
