"""Compiling with numba, through a disk cache that notices an edited helper or constant."""

import functools
import hashlib
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.ccallback import CFunc
from numba.extending import register_jitable

from .cache import KernelCache
from .pipeline import HelperPipeline, KernelPipeline
from .threads import NativeFunction

# NumPy's error model drops the check for a zero before each division, which blocks vectorising.
_OPTIONS: dict[str, Any] = {"error_model": "numpy"}
#: Decorates a function that only kernels call. It may not allocate an array.
helper = register_jitable(
    _nrt=False, no_cfunc_wrapper=True, pipeline_class=HelperPipeline, **_OPTIONS
)

# Imports at the top of a file. Parsing the files instead would add to every program's start-up.
_IMPORT = re.compile(r"^(?:from (\S+) )?import (\([^)]*\)|.*)", re.MULTILINE)


def kernel(function: Callable[..., Any], *signature: Any) -> Any:
    """Compile a function for Python to call. Other Python threads go on while it runs."""
    options = _OPTIONS | {"nogil": True, "no_cfunc_wrapper": True}
    compiled = numba.njit(pipeline_class=KernelPipeline, **options)(_named(function))
    _add_cache(compiled, function)
    if signature:
        compiled.compile(*signature)
        compiled.disable_compile()
    return compiled


def native_kernel(
    function: Callable[[Any], None], argument: Any = numba.int64, allocates: bool = False
) -> Any:
    """Compile a function of one address, for `threads.run` to start without entering Python."""
    options = _OPTIONS | {"_nrt": allocates}
    compiled: Any = CFunc(_named(function), ((argument,), numba.void), {}, options, KernelPipeline)
    _add_cache(compiled, function)
    compiled.compile()
    native: Any = NativeFunction(compiled.address)
    native.owner = compiled  # keeps the machine code alive
    return native


def _named(function: Any) -> Any:
    # numba's cache watches only the function's own file, and has no hook for others. It does
    # name its entries after the function, so a digest in that name stands for the other files.
    function.__qualname__ = f"{function.__name__}_{_source_digest(function.__module__)}"
    return function


def _add_cache(compiled: Any, function: Any) -> None:
    try:
        cache = KernelCache(function)
    except RuntimeError as error:
        # This is how numba says that no folder can be written to, as in a read-only image.
        if "no locator available" not in str(error):
            raise
        return
    # numba has no public way to give a function another cache.
    vars(compiled).update(_cache=cache, compile=cache.in_turn()(compiled.compile))


@functools.cache
def _source_digest(module: str) -> str:
    """A digest of a module, and of all that it imports from its package or this one, in turn."""
    packages = {name.partition(".")[0] for name in (module, __name__)}
    modules = [module]
    digest = hashlib.blake2b(digest_size=8)
    for name in modules:  # the list grows as imports are found
        source = Path(str(sys.modules[name].__file__)).read_text("utf-8")
        digest.update(source.encode())
        for origin, members in _IMPORT.findall(source):
            parent = importlib.util.resolve_name(origin, sys.modules[name].__package__)
            for member in re.findall(r"[\w.]+", members):
                submodule = f"{parent}.{member}".lstrip(".")
                found = submodule if submodule in sys.modules else parent
                if found.partition(".")[0] in packages and found not in modules:
                    modules.append(found)
    return digest.hexdigest()
