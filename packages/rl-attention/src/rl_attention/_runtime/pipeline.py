# Generated from kernel_runtime/pipeline.py by `make runtime`. Do not edit.
"""Optimising a kernel once, with all its helpers in it.

numba optimises each function twice and makes its machine code, and then does all that again inside
every caller. With helpers four deep that doubles a cold start, for code that is never run.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """The passes over the whole module, which follow, include these."""
        module.data_layout = self._codegen._data_layout


class _HelperLibrary(_KernelLibrary):
    """Holds a helper's LLVM code for its callers to link, and makes no machine code of it."""

    def _optimize_final_module(self) -> None:
        return None

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0  # as for any function that Python cannot call

    @property
    def codegen(self) -> Any:
        # numba would write the address of the function's Python objects into its machine code.
        return SimpleNamespace(set_env=lambda name, environment: None)


class KernelPipeline(Compiler):
    """The `pipeline_class` of a kernel."""

    library_class = _KernelLibrary

    def __init__(self, typing: Any, target: Any, _library: Any, *others: Any) -> None:
        library = self.library_class(target.codegen(), "kernel")
        library.enable_object_caching()
        super().__init__(typing, target, library, *others)


class HelperPipeline(KernelPipeline):
    """The `pipeline_class` of a function that only kernels call."""

    library_class = _HelperLibrary
