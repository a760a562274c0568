"""A stand-in for `megatron.core.mpu`."""

import contextlib
import importlib
import importlib.abc
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from rl_testing._layout import Rank, check_count

_MISSING = object()


def cp_getters(cp_size: int, cp_rank: int) -> dict[str, Callable[..., Any]]:
    check_count("cp_size", cp_size)
    if not isinstance(cp_rank, int) or not 0 <= cp_rank < cp_size:
        raise ValueError(f"cp_rank must be an integer from 0 to {cp_size - 1}, not {cp_rank!r}")
    return {
        "get_context_parallel_world_size": lambda: cp_size,
        "get_context_parallel_rank": lambda: cp_rank,
    }


def _new_module(name: str, is_package: bool = False) -> ModuleType:
    return module_from_spec(ModuleSpec(name, None, origin="rl_testing", is_package=is_package))


# One set for the process, because a module that imported `mpu` under one test still holds it
# under the next.
_megatron = _new_module("megatron", is_package=True)
_core = _new_module("megatron.core", is_package=True)
_mpu = _new_module("megatron.core.mpu")
_AT_CP_1 = cp_getters(1, 0)
vars(_mpu).update(_AT_CP_1)
vars(_core).update(mpu=_mpu)
_open_blocks = 0


def _install() -> None:
    if "megatron.core" not in sys.modules:
        vars(sys.modules.setdefault("megatron", _megatron))["core"] = _core
        sys.modules.update({"megatron.core": _core, "megatron.core.mpu": _mpu})


def _uninstall() -> None:
    if sys.modules.get("megatron.core") is _core:
        vars(sys.modules["megatron"]).pop("core", None)
    for module in (_megatron, _core, _mpu):
        if sys.modules.get(module.__name__) is module:
            del sys.modules[module.__name__]


def current_mpu() -> ModuleType:
    """Return the `mpu` that is there, be it Megatron's, the user's or ours."""
    _install()
    from megatron.core import mpu

    return mpu


@contextlib.contextmanager
def _patched(module: ModuleType, attributes: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(module, name, _MISSING) for name in attributes}
    for name, value in attributes.items():
        setattr(module, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _MISSING:
                delattr(module, name)
            else:
                setattr(module, name, value)


@contextlib.contextmanager
def _patched_mpu(getters: dict[str, Callable[..., Any]]) -> Iterator[ModuleType]:
    global _open_blocks
    was_there = "megatron.core" in sys.modules
    mpu = current_mpu()
    _open_blocks += 1
    own_attributes = dict(vars(_mpu))
    try:
        with _patched(mpu, getters):
            yield mpu
    finally:
        _open_blocks -= 1
        vars(_mpu).clear()  # Also drops whatever the block added.
        vars(_mpu).update(own_attributes)
        if not was_there and _real_megatron_finder not in sys.meta_path:
            _uninstall()


def megatron_stand_in(
    cp_size: int = 1, cp_rank: int = 0
) -> contextlib.AbstractContextManager[ModuleType]:
    """Make `megatron.core.mpu` report this CP size and rank until the block ends.

    A Megatron that is already imported is patched in place. The block gets the `mpu` module.
    """
    return _patched_mpu(cp_getters(cp_size, cp_rank))


@contextlib.contextmanager
def stand_in_for_rank(rank: Rank) -> Iterator[None]:
    """Make `mpu`, also known as `parallel_state`, answer for all four axes of a live rank."""
    import torch.distributed as dist

    def data_group(with_context_parallel: bool = False) -> dist.ProcessGroup:
        return rank.dp_cp_group if with_context_parallel else rank.dp_group

    def data_source(with_context_parallel: bool = False) -> int:
        return dist.get_global_rank(data_group(with_context_parallel), 0)

    getters: dict[str, Callable[..., Any]] = {
        "get_data_parallel_group": data_group,
        "get_data_parallel_group_gloo": data_group,
        "get_data_parallel_rank": lambda *a, **k: data_group(*a, **k).rank(),
        "get_data_parallel_world_size": lambda *a, **k: data_group(*a, **k).size(),
        "get_data_parallel_src_rank": data_source,
        "is_pipeline_first_stage": lambda *_, **__: rank.pp_rank == 0,
        "is_pipeline_last_stage": lambda *_, **__: rank.pp_rank == rank.layout.pp - 1,
        "get_virtual_pipeline_model_parallel_world_size": lambda: None,
        "model_parallel_is_initialized": lambda: True,
    }
    if rank.device.type != "cpu":
        del getters["get_data_parallel_group_gloo"]
    axes = {
        "tensor_model": rank.tp_group,
        "pipeline_model": rank.pp_group,
        "context": rank.cp_group,
    }
    for axis, group in axes.items():
        getters[f"get_{axis}_parallel_group"] = _group_getter(group)
        getters[f"get_{axis}_parallel_rank"] = group.rank
        getters[f"get_{axis}_parallel_world_size"] = group.size
    with _patched_mpu(getters), _patched(_core, {"parallel_state": _mpu}):
        yield


def _group_getter(group: object) -> Callable[..., object]:
    return lambda check_initialized=True: group


def install_permanently() -> None:
    """Install the stand-in, unless Megatron is imported, with no block to undo it."""
    _install()
    if sys.modules["megatron.core"] is _core and _real_megatron_finder not in sys.meta_path:
        sys.meta_path.insert(0, _real_megatron_finder)


def megatron_is_installed() -> bool:
    """Look on disk, without importing and whatever `sys.modules` holds."""

    def find(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        finders = (finder for finder in sys.meta_path if finder is not _real_megatron_finder)
        return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)

    parent = find("megatron", None)
    if parent is None or not parent.submodule_search_locations:
        return False
    return find("megatron.core", list(parent.submodule_search_locations)) is not None


class _ForwardingModule(ModuleType):
    """Forwards to Megatron's real module, for those who still hold the stand-in's."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_real"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["_real"], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(vars(self)["_real"], name)


class _RealMegatronFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Swaps in an installed Megatron when someone imports a part that the stand-in lacks.

    Without it, one test module's import of `compat` would break a later module's import of
    Megatron, and the order of collection would matter.
    """

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        if (
            fullname.startswith("megatron.")
            and sys.modules.get("megatron.core") is _core
            and not _open_blocks
            and megatron_is_installed()
        ):
            return ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]  # An import yields whatever it then finds there.
        _uninstall()
        try:
            core = importlib.import_module("megatron.core")
        except BaseException:
            _install()
            raise
        sys.meta_path.remove(self)
        for name, value in list(vars(_mpu).items()):
            if not name.startswith("__"):
                delattr(_mpu, name)
                if value is not _AT_CP_1.get(name):  # What a test has set stays set.
                    setattr(core.mpu, name, value)
        for ours, real in ((_megatron, sys.modules["megatron"]), (_core, core), (_mpu, core.mpu)):
            vars(ours)["_real"] = real
            ours.__class__ = _ForwardingModule
        importlib.import_module(module.__name__)


_real_megatron_finder = _RealMegatronFinder()
