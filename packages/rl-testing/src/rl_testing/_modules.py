"""Lets a rank import the caller's own modules from the same files, with pytest's assertions.

`sys.path` is not enough: pytest's importlib mode loads test modules that no path leads to.
"""

import contextlib
import importlib.abc
import marshal
import sys
from collections.abc import Collection
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

from rl_testing._assertions import rewritten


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
                    code = rewritten(spec.origin, Path(spec.origin).read_bytes())
            locations = spec.submodule_search_locations
            package_path = None if locations is None else list(locations)
            sources[name] = ModuleSource(spec.origin, package_path, rewrite, code)
    return sources


class _RewritingLoader(SourceFileLoader):
    def __init__(self, name: str, source: ModuleSource) -> None:
        super().__init__(name, source.file)
        self._code = source.code

    def get_code(self, fullname: str) -> CodeType:
        return marshal.loads(self._code or rewritten(self.path, self.get_data(self.path)))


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
    sys.meta_path.insert(0, _FileFinder(sources))
    sys.meta_path.append(_ParentFinder([name for name in sources if sources[name].rewrite]))
