"""Attention over a paged KV cache, with the bits that training gives each token."""

import math
import mmap
import operator
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from ._backend import Backend
from ._blocks import upload
from ._cache_step import CacheStep as CacheStep
from ._cache_step import StepBlocks
from ._checks import (
    DTYPES,
    check_count,
    check_options,
    check_sinks,
    check_tensors,
    positive_scale,
    reach_of,
    sinks_by_row,
)
from ._eager import never_compiled
from ._packing import read_integers
from ._plan import UNBOUNDED
from ._registry import NumbaBackend, select_backend


class KVCache:
    """The keys and values of every layer, in `pages` pages of `page_size` tokens.

    Which sequence has which page is the caller's to decide. The memory is not initialised, and a
    slot is read only as a position of a sequence, so a page needs no clearing between two uses.
    """

    def __init__(
        self,
        layers: int,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        backend: str | Backend | None = None,
    ) -> None:
        sizes = {"layers": layers, "pages": pages, "page_size": page_size, "kv_heads": kv_heads}
        for name, size in {**sizes, "head_dim": head_dim}.items():
            check_count(name, size)
        if dtype not in DTYPES:
            raise TypeError(f"dtype must be float32, bfloat16, float16 or float64, not {dtype}")
        if pages * page_size >= UNBOUNDED:
            raise ValueError(
                f"{pages} pages of {page_size} pass the limit of {UNBOUNDED - 1} tokens"
            )
        self.pages, self.page_size = int(pages), int(page_size)
        like = torch.empty(0, head_dim, dtype=dtype, device=device)
        self._backend = select_backend(like, backend, exact=True)
        # On a CPU all layers' parts of a page lie together. The pages that are in use then fill
        # whole huge pages of the system's, which are ten times cheaper to take than small ones.
        is_by_page = isinstance(self._backend, NumbaBackend)
        self._page_axis = 0 if is_by_page else 3
        shape = [layers, 2, kv_heads, page_size, head_dim]
        shape.insert(self._page_axis, pages)
        # Outside inference mode, so that it can be written to in either mode.
        with torch.inference_mode(False):
            self._memory = _on_huge_pages(shape, dtype) if is_by_page else like.new_empty(shape)
            paged = self._memory.movedim(self._page_axis, 2)
            self._page_gap = paged.stride(2) // head_dim - self.page_size
            # A head's page is one stretch of memory; kernels see [rows, heads, head_dim].
            rows = (pages - 1) * (page_size + self._page_gap) + page_size
            strides = *paged.stride()[:2], head_dim, paged.stride(3), 1
            stored = paged.as_strided((layers, 2, rows, kv_heads, head_dim), strides)
            self._layers = [x.unbind() for x in stored]
        # What a step may remember of the cache, without keeping its memory alive.
        self._kind = object()

    @property
    def memory(self) -> Tensor:
        """All of it, as one flat tensor."""
        return self._memory.view(-1)

    @property
    def nbytes(self) -> int:
        """The memory that the cache takes once all its pages are in use."""
        return self._memory.nbytes

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies page `sources[i]` to `targets[i]` in every layer, all as they were before."""
        old, new = read_integers("sources", sources), read_integers("targets", targets)
        if len(old) != len(new) or len(np.unique(new)) != len(new):
            raise ValueError("copy_pages needs one target for each source, and no target twice")
        both = np.stack([old, new])
        if both.size and not 0 <= both.min() <= both.max() < self.pages:
            raise ValueError(f"copy_pages got a page outside the cache's 0 to {self.pages - 1}")
        source, target = upload(both, self._memory.device, np.int64)
        axis = self._page_axis
        self._memory.index_copy_(axis, target, self._memory.index_select(axis, source))


def _on_huge_pages(shape: list[int], dtype: torch.dtype) -> Tensor:
    """NumPy asks the system for those, and torch does not."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + mmap.PAGESIZE, np.uint8)
    aligned = room[-room.ctypes.data % mmap.PAGESIZE :][:size]
    return torch.from_numpy(aligned).view(dtype).view(shape)


@never_compiled
def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: KVCache,
    layer: int,
    step: CacheStep,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Stores the new `k` and `v` of all sequences in `layer` of the cache, then attends causally.

    `q` is `[tokens, heads, head_dim]`, and `k` and `v` are `[tokens, kv_heads, head_dim]`, one
    sequence of `step` after another. `v` may be narrower than `head_dim`. The result has no
    gradient, and the bits of `attention` in exact mode, however the sequence was cut into steps.
    """
    if not 0 <= layer < len(cache._layers):
        raise ValueError(f"layer {layer} is not one of the cache's {len(cache._layers)}")
    if sinks is not None:
        check_sinks(sinks, q)
        sinks = sinks_by_row(sinks.detach(), q)
    # This runs once a layer for every token, so only a step's first call of a kind is checked.
    kind = cache._kind, scale, window, _kind_of(q), _kind_of(k), _kind_of(v), _kind_of(sinks)
    if (attend := step._calls.get(kind)) is None:
        attend = step._calls[kind] = _prepare(q, k, v, cache, step, scale, window, sinks)
    return attend(q, k, v, *cache._layers[layer], sinks)


def _kind_of(x: object) -> Hashable:
    return (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else None


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: KVCache,
    step: CacheStep,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
) -> Callable[..., Tensor]:
    check_tensors(q, k, v, step.tokens, "the step's counts add up to")
    check_options(window, scale, None)
    keys = cache._layers[0][0]
    if k.shape[1:] != keys.shape[1:] or k.dtype != keys.dtype:
        raise ValueError(
            f"the cache holds {list(keys.shape[1:])} of {keys.dtype} for each token, but k has "
            f"{list(k.shape[1:])} of {k.dtype}"
        )
    if v.shape[2] > k.shape[2]:
        raise ValueError(f"the cache has room for values of {k.shape[2]}, but v's are {v.shape[2]}")
    if not k.device == keys.device == step._slots.device:
        raise ValueError(
            f"k is on {k.device}, the cache on {keys.device} and the step on {step._slots.device}"
        )
    if step._page_size != cache.page_size or step._last_page >= cache.pages:
        raise ValueError(
            f"the step uses pages of {step._page_size} up to number {step._last_page}, but the "
            f"cache has {cache.pages} pages of {cache.page_size}"
        )

    def tidy(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        qkv = positive_scale(q, scale)[0], k, v
        return [x if x.stride(2) == 1 else x.contiguous() for x in qkv]

    tidied = tidy(q, k, v)
    factor = positive_scale(q, scale)[1]
    kernels = cache._backend.kernels  # type: ignore[attr-defined]
    blocks = StepBlocks(step._tables, reach_of(window), cache._page_gap)
    attend = kernels.prepare_step(*tidied, keys, blocks, step._slots, factor, sinks)
    if all(map(operator.is_, tidied, (q, k, v))):
        return attend
    return lambda q, k, v, *stored: attend(*tidy(q, k, v), *stored)
