"""Load the user's Python, and call it by the names of its parameters."""

import copy
import functools
import hashlib
import importlib
import inspect
import re
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rl_envs._errors import InputError, described, listed, suggestion
from rl_envs._files.columns import canonical
from rl_envs._prompts.prompt import Prompt

_LABEL_NAMES = ("label", "ground_truth", "answer", "solution")


def is_module(spec: str) -> bool:
    """Whether this is `file.py` or `package.module`."""
    return spec.endswith(".py") or bool(re.fullmatch(r"\w+(\.\w+)+", spec))


def is_reference(spec: str) -> bool:
    """Whether this is `file.py:name` or `package.module:name`."""
    module, _, name = spec.rpartition(":")
    return is_module(module) and bool(name)


class Loader:
    """Runs each file once, so that a task's rewards, tools and environment share its state."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._loaded: dict[Path, types.ModuleType] = {}

    def find(self, reference: str, role: str, kind: Any = Callable) -> Any:
        where, _, name = reference.rpartition(":")
        module = self.module(where, role)
        found = {key: value for key, value in vars(module).items() if isinstance(value, kind)}
        if name not in found:
            raise InputError(
                f"{module.__file__}: there is no {role} {name!r}{suggestion(name, found)}; "
                f"the file has {listed(found)}"
            )
        return found[name]

    def module(self, spec: str, role: str) -> types.ModuleType:
        path = self._base / Path(spec).expanduser()
        try:
            if not spec.endswith(".py"):
                return importlib.import_module(spec)
            if path.resolve() not in self._loaded:
                self._loaded[path.resolve()] = _run_file(path, role)
            return self._loaded[path.resolve()]
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            where = path if spec.endswith(".py") else spec
            raise InputError(f"{where}: loading the {role} raised {described(error)}") from error


def load_named(reference: str, role: str, kind: Any = Callable) -> Any:
    """Run `file.py:name`, and give that instance of `kind`. Messages call it by its `role`."""
    return Loader(Path()).find(reference, role, kind)


def _run_file(path: Path, role: str) -> types.ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read the {role} file: {error.strerror}") from None
    path = path.resolve()
    # A name of its own, so that a file called math.py does not replace that module.
    module = types.ModuleType(f"_task_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module


def defined_in(module: types.ModuleType) -> dict[str, Any]:
    """The public functions and classes that the module defines itself, in its order."""
    return {
        name: value
        for name, value in vars(module).items()
        if callable(value)
        and not name.startswith("_")
        and getattr(value, "__module__", None) == module.__name__
    }


def row_keywords(prompt: Prompt) -> dict[str, Any]:
    """What a reward or an environment may ask of a row."""
    offered = {canonical(name): value for name, value in prompt.extra.items()}
    for name in ("metadata", "extra_info"):
        if name in offered and offered[name] is None:
            offered[name] = {}
    return offered | {"label": prompt.label, "prompt": prompt.content}


def no_label(prompt: Prompt) -> str:
    return (
        f"a label, and this prompt has none (its other columns: {listed(prompt.extra)}); "
        "fill it in, or name the column with label_key"
    )


class ByName:
    """A function that is given the keywords that it names, or all if it takes `**kwargs`."""

    def __init__(self, function: Callable[..., Any], subject: str) -> None:
        try:
            every = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise InputError(f"{subject} has no signature; wrap it in a function") from None
        self._function = function
        self._parameters = [p for p in every if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in every)
        self.names = [parameter.name for parameter in self._parameters]

    def unmet_need(self, prompt: Prompt, offered: Mapping[str, Any]) -> str | None:
        for parameter in self._parameters:
            name = canonical(parameter.name)
            if parameter.default is not parameter.empty:
                continue
            if name not in offered:
                return (
                    f"{parameter.name!r}{suggestion(name, offered)}, which is not a column "
                    f"of this row; it can take {listed(offered)}"
                )
            if name in _LABEL_NAMES and prompt.label is None:
                return no_label(prompt)
        return None

    def bound(self, prompt: Prompt, offered: Mapping[str, Any]) -> Callable[[], Any]:
        names = {name for name in self.names if canonical(name) in offered}
        if self.takes_all:
            names.update(offered, prompt.extra)
        # Copies, since a function that edits its arguments would change later epochs.
        keywords = {name: copy.deepcopy(offered[canonical(name)]) for name in sorted(names)}
        positional = [
            keywords.pop(p.name, p.default) for p in self._parameters if p.kind is p.POSITIONAL_ONLY
        ]
        return functools.partial(self._function, *positional, **keywords)
