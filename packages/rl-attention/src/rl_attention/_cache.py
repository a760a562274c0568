"""Attention over a paged KV cache, with the bits that training gives each token."""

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
from ._registry import select_backend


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
        # Outside inference mode, so that it can be written to in either mode.
        with torch.inference_mode(False):
            shape = layers, 2, kv_heads, pages, page_size, head_dim
            self._memory = torch.empty(shape, dtype=dtype, device=device)
            # A head's page is one stretch of memory; kernels see [slots, heads, head_dim].
            self._layers = [x.unbind() for x in self._memory.flatten(3, 4).transpose(2, 3)]
        self._backend = select_backend(self._memory, backend, exact=True)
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
        self._memory.index_copy_(3, target, self._memory.index_select(3, source))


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
    attend = kernels.prepare_step(
        *tidied, keys, StepBlocks(step._tables, reach_of(window)), step._slots, factor, sinks
    )
    if all(map(operator.is_, tidied, (q, k, v))):
        return attend
    return lambda q, k, v, *stored: attend(*tidy(q, k, v), *stored)
