# Generated from kernel_runtime/cache.py by `make runtime`. Do not edit.
"""numba's disk cache, made safe and quick for ranks that start at once."""

import contextlib
import fcntl
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys


class _FilesByKey(IndexDataCacheFile):
    """Names each file after its signature and processor, and so needs no index.

    numba numbers them from the index that a process has read. Two processes may then both write
    number 1, and leave an index that leads from one's signature to the other's machine code.
    """

    def _name(self, key: Any) -> str:
        digest = hashlib.blake2b(repr((key, numba.__version__)).encode(), digest_size=8)
        return self._data_name(int.from_bytes(digest.digest()))

    def save(self, key: Any, data: Any) -> None:
        self._save_data(self._name(key), data)  # which renames a finished file

    def load(self, key: Any) -> Any:
        with contextlib.suppress(OSError):
            return self._load_data(self._name(key))
        return None


class KernelCache(FunctionCache):
    """The cache of a function whose name holds a digest of its source."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        name = self._impl.filename_base
        self._cache_file = _FilesByKey(self.cache_path, name, source_stamp=None)
        self._lock_path = Path(self.cache_path, f"{name}.lock")

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba would first import all that it needs to compile, which takes longer than loading
        # every kernel. Machine code needs only the allocator.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """Processes take turns, so that one compiles a kernel and the others then load it."""
        # numba's own lock comes first, or two threads could each hold the one that the other needs.
        with global_compiler_lock, contextlib.ExitStack() as stack:
            # Where files cannot be locked, each process compiles for itself.
            with contextlib.suppress(OSError):
                file = stack.enter_context(self._lock_path.open("ab"))
                fcntl.flock(file, fcntl.LOCK_EX)
                # Closing would not unlock it if another thread has forked meanwhile.
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
            yield
