"""Rewards: three built-in rules, and the user's own function."""

import copy
import hashlib
import inspect
import logging
import re
import sys
import threading
import traceback
import types
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from rl_megatron._data.columns import canonical
from rl_megatron._data.prompts import Prompt
from rl_megatron._data.sample import is_finite, plain
from rl_megatron._errors import InputError, listed, shown, suggestion

_BUILT_IN = ("exact", "regex", "math")
_RESPONSE_NAMES = ("response", "solution_str", "completions")
_LABEL_NAMES = ("label", "ground_truth", "answer", "solution")
_MATH_SECONDS = 5

_log = logging.getLogger(__name__)


class Reward(ABC):
    """Scores one response to one prompt."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, prompt: Prompt, response: str) -> float:
        self._check_prompt(prompt)
        try:
            score = plain(self._score(prompt, response))
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{prompt.source}: the reward {self.name} raised {_described(error)} "
                f"on the response {shown(response)}"
            ) from error
        if not is_finite(score):
            raise InputError(
                f"{prompt.source}: the reward {self.name} returned "
                f"{'None' if score is None else shown(score)}, not a finite number, "
                f"for the response {shown(response)}"
            )
        return float(score)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Raise `InputError` for the first prompt that could not be scored. Scores nothing."""
        for prompt in prompts:
            self._check_prompt(prompt)

    def _check_prompt(self, prompt: Prompt) -> None:
        if need := self._unmet_need(prompt):
            raise InputError(f"{prompt.source}: the reward {self.name} needs {need}")

    @abstractmethod
    def _unmet_need(self, prompt: Prompt) -> str | None: ...

    @abstractmethod
    def _score(self, prompt: Prompt, response: str) -> Any: ...


def load_reward(
    spec: str | Callable[..., Any], *, pattern: str | None = None, base: Path
) -> Reward:
    """The reward that `spec` names: a built-in, `file.py:function` under `base`, or a callable."""
    if pattern is not None and spec != "regex":
        raise InputError(f"a pattern is only for the reward 'regex', not for {shown(spec)}")
    if isinstance(spec, Reward):
        return spec
    if callable(spec):
        return _Function(repr(getattr(spec, "__name__", type(spec).__name__)), spec)
    if spec == "exact":
        return _Exact("'exact'")
    if spec == "regex":
        return _Regex(pattern)
    if spec == "math":
        return _Math()
    file, _, function = spec.rpartition(":")
    if not file.endswith(".py") or not function:
        raise InputError(
            f"unknown reward {spec!r}{suggestion(spec, _BUILT_IN)}; "
            f"use {listed(_BUILT_IN)} or 'file.py:function'"
        )
    return _Function(repr(spec), _import(Path(base) / Path(file).expanduser(), function))


def _no_label(prompt: Prompt) -> str:
    return (
        f"a label, and this prompt has none (its other columns: {listed(prompt.extra)}); "
        "fill it in, or name the column with label_key under [data]"
    )


def _equals(answer: str, label: str | float) -> bool:
    answer = answer.strip()
    if isinstance(label, str):
        return answer == label.strip()
    if isinstance(label, bool):
        return answer.lower() == str(label).lower()
    if isinstance(label, int):
        return answer == str(label)
    # A float has lost its spelling: 2.50 and 2.5 were read as the same label.
    is_number = re.fullmatch(r"-?\d*\.?\d+([eE][-+]?\d{1,3})?", answer)
    return bool(is_number) and Decimal(answer) == Decimal(str(label))


class _Exact(Reward):
    def _unmet_need(self, prompt: Prompt) -> str | None:
        if prompt.label is None:
            return _no_label(prompt)
        if not isinstance(prompt.label, str | int | float | Decimal):
            return (
                f"a label that is text or a number, not {shown(prompt.label)}; "
                "a function of your own can take any label"
            )
        return None

    def _score(self, prompt: Prompt, response: str) -> bool:
        return _equals(response, prompt.label)


class _Regex(_Exact):
    def __init__(self, pattern: str | None) -> None:
        super().__init__("'regex'")
        if not pattern:
            raise InputError("the reward 'regex' needs a pattern")
        try:
            self._pattern = re.compile(pattern)
        except re.error as error:
            raise InputError(f"the reward's pattern {pattern!r} is not valid: {error}") from None

    def check(self, prompts: Sequence[Prompt]) -> None:
        super().check(prompts)
        # Among labelled prompts, one whose label was forgotten would reward any answer.
        unlabelled = [prompt for prompt in prompts if prompt.label is None]
        if 0 < len(unlabelled) < len(prompts):
            raise InputError(
                f"{unlabelled[0].source}: this prompt has no label but others do; "
                "the reward 'regex' needs a label on every prompt or on none"
            )
        if unlabelled:
            _log.warning(
                "No prompt has a label, so the reward 'regex' scores any match as 1. "
                "If one of the columns (%s) has the answers, name it with label_key under [data].",
                listed(unlabelled[0].extra),
            )

    def _unmet_need(self, prompt: Prompt) -> str | None:
        return None if prompt.label is None else super()._unmet_need(prompt)

    def _score(self, prompt: Prompt, response: str) -> bool:
        matches = list(self._pattern.finditer(response))
        if prompt.label is None or not matches:
            return bool(matches)
        # A pattern such as `\d*` also matches nothing at the very end.
        last = next((match for match in reversed(matches) if match[0]), matches[-1])
        groups = [group for group in last.groups() if group is not None]
        return _equals(groups[-1] if groups else last[0], prompt.label)


class _Math(_Exact):
    def __init__(self) -> None:
        super().__init__("'math'")
        try:
            import math_verify  # noqa: F401
        except ImportError as error:
            raise InputError(
                f"the reward 'math' needs math-verify ({error}); install rl-megatron's "
                "`math` extra, or run `pip install math-verify`"
            ) from None

    def _score(self, prompt: Prompt, response: str) -> bool:
        from math_verify import parse, verify

        # math-verify keeps time with a signal, which only the main thread can do.
        seconds = _MATH_SECONDS if threading.current_thread() is threading.main_thread() else None
        expected = parse(_as_latex(prompt.label), parsing_timeout=seconds)
        if not expected:
            raise ValueError(f"the label {shown(prompt.label)} holds no mathematics")
        return verify(expected, parse(response, parsing_timeout=seconds), timeout_seconds=seconds)


def _as_latex(label: str | float) -> str:
    """Mark a bare label as mathematics; unmarked, `2\\sqrt{3}` would be read as 2."""
    text = format(Decimal(str(label)), "f") if isinstance(label, float) else str(label)
    text = text.rpartition("####")[2].strip()  # GSM8K's answers follow their working.
    is_marked = re.search(r"\\boxed|(?<!\\)\$.+\$|(?<!\\)\\[(\[]", text, re.DOTALL)
    return text if is_marked else f"\\boxed{{{text}}}"


class _Function(Reward):
    """Calls a function by the names of its parameters, which also tell whose form it has."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(name)
        try:
            every = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise InputError(f"the reward {name} has no signature; wrap it in a function") from None
        self._function = function
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in every)
        self._parameters = [p for p in every if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        names = [parameter.name for parameter in self._parameters]
        self._is_trl = "completions" in names or "prompts" in names
        self._is_verl = "solution_str" in names
        if not self._takes_all and not set(names) & set(_RESPONSE_NAMES):
            raise InputError(
                f"the reward {name} never sees the response: it takes {listed(names)}, "
                "and one parameter must be named 'response'"
            )

    def _offered(self, prompt: Prompt, response: str) -> dict[str, Any]:
        offered = {canonical(name): value for name, value in prompt.extra.items()}
        for name in ("metadata", "extra_info"):
            if name in offered and offered[name] is None:
                offered[name] = {}
        offered["label"] = prompt.label
        if self._is_verl:
            offered.setdefault("extra_info", {})
            offered.update(solution_str=response, ground_truth=prompt.label)
        if self._is_trl:
            is_chat = not isinstance(prompt.content, str)
            completion = [{"role": "assistant", "content": response}] if is_chat else response
            offered.update(prompts=prompt.content, completions=completion)
        offered.update(prompt=prompt.content, response=response)
        return offered

    def _unmet_need(self, prompt: Prompt) -> str | None:
        offered = self._offered(prompt, "")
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
                return _no_label(prompt)
        return None

    def _score(self, prompt: Prompt, response: str) -> Any:
        offered = self._offered(prompt, response)

        def argument(name: str) -> Any:
            # A copy, since a function that edits its arguments would change later epochs.
            value = copy.deepcopy(offered[canonical(name)])
            return [value] if self._is_trl else value

        names = {p.name for p in self._parameters if canonical(p.name) in offered}
        if self._takes_all:
            names.update(offered, prompt.extra)
        keywords = {name: argument(name) for name in sorted(names)}
        positional = [
            keywords.pop(p.name, p.default) for p in self._parameters if p.kind is p.POSITIONAL_ONLY
        ]
        result = self._function(*positional, **keywords)
        if inspect.isawaitable(result):
            result = _wait_for(result)
        result = plain(result)
        if self._is_trl and isinstance(result, list | tuple) and len(result) == 1:
            result = result[0]
        return result.get("score", result) if isinstance(result, Mapping) else result


def _wait_for(result: Awaitable[Any]) -> Any:
    import asyncio

    async def awaited() -> Any:
        return await result

    return asyncio.run(awaited())


def _import(path: Path, name: str) -> Callable[..., Any]:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read the reward's file: {error.strerror}") from None
    path = path.resolve()
    # A name of its own, so that a file called math.py does not replace that module.
    module = types.ModuleType(f"_reward_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        raise InputError(f"{path}: loading the reward raised {_described(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(
            f"{path}: there is no function {name!r}{suggestion(name, defined)}; "
            f"the file has {listed(defined)}"
        )
    return function


def _described(error: BaseException) -> str:
    """The exception and the user's line that it came from, since no traceback is printed."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"
