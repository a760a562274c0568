"""Load the user's Python, and call it by the names of its parameters."""

import copy
import functools
import hashlib
import importlib.util
import inspect
import os
import re
import shutil
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rl_envs._errors import InputError, described, listed, shown, suggestion
from rl_envs._files.columns import canonical
from rl_envs._prompts.prompt import Prompt

_LABEL_NAMES = ("label", "ground_truth", "answer", "solution")
# Ours, and those with which a run reaches the hub, its dashboards and its cluster.
_TRAINERS_KEY = re.compile(r"(RL|HF|HUGGING_?FACE|WANDB|MLFLOW|RAY)_(\w+_)?(KEY|TOKEN|PASSWORD)")

_loaded: dict[Path, tuple[bytes, types.ModuleType]] = {}


def child_environment() -> dict[str, str]:
    """The environment for a program that the model drives, without the trainer's own keys."""
    return {name: value for name, value in os.environ.items() if not _TRAINERS_KEY.fullmatch(name)}


def is_module(spec: str) -> bool:
    """Whether this is `file.py` or `package.module`."""
    return spec.endswith(".py") or bool(re.fullmatch(r"\w+(\.\w+)+", spec))


def is_reference(spec: str) -> bool:
    """Whether this is `file.py:name` or `package.module:name`."""
    module, _, name = spec.rpartition(":")
    return is_module(module) and bool(name)


class Loader:
    """Finds the user's code by name, with files counted from `base`."""

    def __init__(self, base: Path) -> None:
        self._base = base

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

    def command(self, words: Any, setting: str) -> list[str]:
        """The command, with the whole path of each word that names a file under `base`."""
        is_list = isinstance(words, list | tuple) and words
        if not is_list or not all(isinstance(word, str) and "\0" not in word for word in words):
            raise InputError(
                f"{setting} must be a list of words, such as ['node', 'main.js'], since no shell "
                f"reads it; it is {shown(words)}"
            )
        paths = [os.path.abspath(self._base / word) for word in words]
        command = [p if os.path.isfile(p) else word for word, p in zip(words, paths, strict=True)]
        if "/" not in words[0] and shutil.which(words[0]):
            command[0] = words[0]
        if shutil.which(command[0]) is None:
            raise InputError(f"{setting}: {shown(words[0])} is not a program that can be run")
        return command

    def module(self, spec: str, role: str) -> types.ModuleType:
        path = self._base / Path(spec).expanduser()
        try:
            return _load_file(path, role) if spec.endswith(".py") else importlib.import_module(spec)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            where = path if spec.endswith(".py") else spec
            raise InputError(f"{where}: loading the {role} raised {described(error)}") from error


def load_named(reference: str, role: str, kind: Any = Callable) -> Any:
    """Run `file.py:name`, and give that instance of `kind`. Messages call it by its `role`."""
    return Loader(Path()).find(reference, role, kind)


def _load_file(path: Path, role: str) -> types.ModuleType:
    """Run a file once in a process, and again only if it has been edited. It may load a model."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read the {role} file: {error.strerror}") from None
    path = path.resolve()
    imported = sys.modules.get(path.stem)
    is_imported = getattr(imported, "__file__", None) == str(path)
    if imported is not None and is_imported and path not in _loaded:  # A neighbour was first.
        _loaded[path] = source, imported
    if path in _loaded and _loaded[path][0] == source:
        return _loaded[path][1]

    # A name of its own, so that a file called math.py does not replace that module.
    module = types.ModuleType(f"_task_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    _loaded[path] = source, module
    if is_imported or (imported is None and _import_finds(path)):
        sys.modules[path.stem] = module  # So that a neighbour's import does not run it again.
    return module


def _import_finds(path: Path) -> bool:
    spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    return spec is not None and spec.origin == str(path)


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


class KeywordFunction:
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
