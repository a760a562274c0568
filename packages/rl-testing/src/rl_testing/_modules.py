"""Lets a rank import the caller's own modules from the same files, with pytest's assertions.

`sys.path` is not enough: pytest's importlib mode loads test modules that no path leads to.
"""

import ast
import contextlib
import difflib
import functools
import importlib.abc
import marshal
import pprint
import sys
from collections.abc import Collection
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

_MAX_DIFF_INPUT_LINES = 2000
_MAX_DIFF_LINES = 40


@dataclass(frozen=True)
class ModuleSource:
    file: str
    package_path: list[str] | None
    rewrite: bool
    code: bytes | None = None


def callers_modules(needed: Collection[str]) -> dict[str, ModuleSource]:
    """List the loaded modules that are not libraries, and compile the tests among `needed`."""
    libraries = (f"{sys.prefix}/", f"{sys.base_prefix}/")
    sources = {}
    for name, module in sys.modules.copy().items():
        try:
            spec = object.__getattribute__(module, "__spec__")  # Does not wake lazy modules.
        except AttributeError:
            continue
        if not isinstance(spec, ModuleSpec) or spec.name != name or spec.origin is None:
            continue
        rewrite = type(spec.loader).__name__ == "AssertionRewritingHook"
        if rewrite or (
            type(spec.loader) is SourceFileLoader and not spec.origin.startswith(libraries)
        ):
            code = None
            if rewrite and name in needed:  # Once here, and not on each rank of each launch.
                with contextlib.suppress(OSError):
                    code = _rewritten(spec.origin, Path(spec.origin).read_bytes())
            locations = spec.submodule_search_locations
            package_path = None if locations is None else list(locations)
            sources[name] = ModuleSource(spec.origin, package_path, rewrite, code)
    return sources


@functools.lru_cache(maxsize=32)
def _rewritten(file: str, source: bytes) -> bytes:
    from _pytest.assertion.rewrite import rewrite_asserts

    tree = ast.parse(source, file)
    rewrite_asserts(tree, source, file)
    return marshal.dumps(compile(tree, file, "exec", dont_inherit=True))


class _RewritingLoader(SourceFileLoader):
    def __init__(self, name: str, source: ModuleSource) -> None:
        super().__init__(name, source.file)
        self._code = source.code

    def get_code(self, fullname: str) -> CodeType:
        return marshal.loads(self._code or _rewritten(self.path, self.get_data(self.path)))


class _FileFinder(importlib.abc.MetaPathFinder):
    def __init__(self, sources: dict[str, ModuleSource]) -> None:
        self._sources = sources

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        source = self._sources.get(fullname)
        if source is None or not Path(source.file).is_file():
            return None
        return spec_from_file_location(
            fullname,
            source.file,
            loader=_RewritingLoader(fullname, source) if source.rewrite else None,
            submodule_search_locations=source.package_path,
        )


class _ParentFinder(importlib.abc.MetaPathFinder):
    """Supplies, as a last resort, the empty packages that pytest invents above a test module."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        if any(name.startswith(f"{fullname}.") for name in self._names):
            return ModuleSpec(fullname, None, is_package=True)
        return None


def adopt_modules(sources: dict[str, ModuleSource]) -> None:
    from _pytest.assertion import util

    sys.meta_path.insert(0, _FileFinder(sources))
    sys.meta_path.append(_ParentFinder([name for name in sources if sources[name].rewrite]))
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
