"""pytest's assertions on a rank, which has no pytest session."""

import ast
import difflib
import functools
import marshal
import pprint

_MAX_DIFF_INPUT_LINES = 2000
_MAX_DIFF_LINES = 40


@functools.lru_cache(maxsize=32)
def rewritten(file: str, source: bytes) -> bytes:
    """A module's marshalled code, with assertions that show their values."""
    from _pytest.assertion.rewrite import rewrite_asserts

    tree = ast.parse(source, file)
    rewrite_asserts(tree, source, file)
    return marshal.dumps(compile(tree, file, "exec", dont_inherit=True))


def explain_comparisons() -> None:
    from _pytest.assertion import util

    util._reprcompare = _explain_comparison


def _explain_comparison(op: str, left: object, right: object) -> str | None:
    """Add a diff to a failed `==`. pytest's own needs its session, which stays in the caller."""
    from _pytest._io.saferepr import saferepr

    if op != "==" or not isinstance(left, str | list | tuple | dict | set):
        return None
    try:
        sides = [
            (side if isinstance(side, str) else pprint.pformat(side)).splitlines()
            for side in (left, right)
        ]
    except Exception:  # A broken repr must not hide the assertion.
        return None
    if not 1 < max(map(len, sides)) <= _MAX_DIFF_INPUT_LINES:
        return None
    diff = list(difflib.unified_diff(sides[0], sides[1], "left", "right", lineterm="", n=1))
    lines = [f"{saferepr(left, 60)} == {saferepr(right, 60)}", *diff[:_MAX_DIFF_LINES]]
    # pytest reads "\n~" as a new line, and passes the text through % formatting.
    return "\n~".join(line.replace("\n", "\\n") for line in lines).replace("%", "%%")
