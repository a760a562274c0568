"""One step of the engine, on the trainer's own layers and weights."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import rl_ppo_fused
from rl_attention import CacheStep, KVCache, cached_attention
from rl_megatron._families.blocks.block import declared
from rl_megatron._families.blocks.declarations import KVPages
from rl_megatron._generate.pages import PAGE, pages_for
from rl_megatron._generate.scheduler import EngineStep, PendingAnswer
from rl_megatron._learner.network import Network
from rl_megatron._model.modules import run_stage
from rl_megatron._model.ops import RankOps
from rl_megatron._model.row import Row

_CPU_CACHE_BYTES = 2 << 30


class Token(NamedTuple):
    id: int
    log_prob: float
    kept_ids: list[int]


def cache_pages(network: Network, gib: float | None, max_answers: int) -> int:
    """How many pages this rank can have. By default, the longest answer always fits."""
    spec, ranks = network.spec, network.ranks
    shapes = _cache_shapes(network).items()
    values = 2 * PAGE * sum(len(users) * heads * head_dim for (heads, head_dim), users in shapes)
    page_bytes = max(1, values) * getattr(torch, network.config.dtype).itemsize
    longest = pages_for(spec.context_length)
    if gib is not None:
        return min(int(gib * 2**30) // page_bytes, max_answers * longest)
    room = _CPU_CACHE_BYTES
    if ranks.device.type == "cuda":
        torch.cuda.empty_cache()  # the update's activations
        room = torch.cuda.mem_get_info(ranks.device)[0] * 3 // 4
        longest = min(longest, room // page_bytes)
    return max(longest, min(room // page_bytes, max_answers * longest))


class ModelRunner:
    """Holds the KV cache, so it lives only as long as the weights stay as they are."""

    def __init__(self, network: Network, pages: int, vocab_size: int) -> None:
        self._network = network
        self._vocab_size = vocab_size
        self._dtype = getattr(torch, network.config.dtype)
        # Blocks with equal heads share a cache. A page has the same number in all of them.
        self._caches = []
        self._slots: dict[KVPages, tuple[KVCache, int]] = {}
        for shape, users in _cache_shapes(network).items():
            cache = KVCache(
                len(users), pages, PAGE, *shape, dtype=self._dtype, device=network.ranks.device
            )
            self._caches.append(cache)
            self._slots |= {user: (cache, slot) for slot, user in enumerate(users)}
        self._kept_guess = 1 << 16

    @torch.no_grad()
    def run(self, step: EngineStep) -> list[Token] | None:
        """Compute the step. The last stage's ranks return a token for each of `step.drawing`."""
        for cache in self._caches if step.copies else ():
            cache.copy_pages(*map(list, zip(*step.copies, strict=True)))
        rows = _Rows(step, self._slots, self._network)
        hidden = self._through_stages(rows)
        if hidden is None:
            return None
        if not (drawing := step.drawing):
            return []
        hidden = self._network.arithmetic.gather_tokens(hidden)
        return self._draw(hidden.index_select(0, rows.drawing), drawing)

    def _through_stages(self, rows: "_Rows") -> Tensor | None:
        network = self._network
        ranks = network.ranks
        ops = RankOps(network.binding, Row(ranks, len(rows.positions), rows.attend), rows.positions)
        pipeline = dist.get_process_group_ranks(ranks.pp)
        here = ranks.pp.rank()
        for stage in network.stages:
            given = rows.tokens
            if not stage.pre_process:
                shape = len(rows.tokens) // ops.tp, network.spec.width
                given = torch.empty(shape, dtype=self._dtype, device=ranks.device)
                dist.recv(given, pipeline[here - 1], ranks.pp)
            hidden = run_stage(stage, given, ops)
            if stage.post_process:
                return hidden
            dist.send(hidden, pipeline[(here + 1) % len(pipeline)], ranks.pp)
        return None

    def _draw(self, hidden: Tensor, answers: Sequence[PendingAnswer]) -> list[Token]:
        requests = [answer.request for answer in answers]
        drawn = rl_ppo_fused.linear_draw(
            hidden,
            seeds=torch.tensor([answer.seed for answer in answers]),
            positions=torch.tensor([len(answer.tokens) for answer in answers]),
            temperature=_per_row([request.temperature for request in requests], torch.float64),
            top_p=_per_row([request.top_p for request in requests], torch.float64),
            top_k=_per_row([request.top_k or 0 for request in requests], torch.int64),
            vocab_size=self._vocab_size,
            **self._network.head(()),
        )
        # All goes to the host in one copy, so the number of kept ids has to be guessed.
        parts = [drawn.tokens, drawn.log_probs.view(torch.int32)]
        if drawn.kept is not None:
            parts += [drawn.kept.offsets, drawn.kept.ids[: self._kept_guess]]
        ids, bits, *kept = torch.cat(parts).cpu().split([len(part) for part in parts])
        kept_ids: list[list[int]] = [[]] * len(answers)
        if drawn.kept is not None:
            offsets, flat = kept[0].tolist(), kept[1]
            if offsets[-1] > len(flat):
                flat = drawn.kept.ids[: offsets[-1]].cpu()
                self._kept_guess = 4 * offsets[-1]
            kept_ids = [flat[start:end].tolist() for start, end in itertools.pairwise(offsets)]
        return list(map(Token, ids.tolist(), bits.int().view(torch.float32).tolist(), kept_ids))


class _Rows:
    """A step's tokens as the layers want them."""

    def __init__(self, step: EngineStep, slots: dict[KVPages, Any], network: Network) -> None:
        self._slots = slots
        device = network.ranks.device
        tokens: list[int] = []
        positions: list[int] = []
        drawing = []
        for answer, count in step.pieces:
            start = answer.table.stored
            tokens += answer.tokens[start : start + count]
            positions += range(start, start + count)
            if count == answer.missing:
                drawing.append(len(tokens) - 1)
        tp = network.ranks.tp.size()
        tokens += [0] * (-len(tokens) % tp if tokens else tp)
        # One copy to the device for all three.
        joined = torch.tensor(tokens + positions + drawing).to(device, non_blocking=True)
        sizes = [len(tokens), len(positions), len(drawing)]
        self.tokens, self.positions, self.drawing = joined.split(sizes)
        pages = [answer.table.pages for answer, _ in step.pieces]
        starts = [answer.table.stored for answer, _ in step.pieces]
        counts = [count for _, count in step.pieces]
        self._step = CacheStep(pages, starts, counts, PAGE, device)

    def attend(self, pages: KVPages, q: Tensor, k: Tensor, v: Tensor, scale: Any) -> Tensor:
        if not len(q):  # this rank is only here for the other EP ranks' tokens
            return q
        cache, slot = self._slots[pages]
        return cached_attention(q, k, v, cache, slot, self._step, window=pages.window, scale=scale)


def _cache_shapes(network: Network) -> dict[tuple[int, int], list[KVPages]]:
    """What this rank's layers keep while decoding, by its heads here and their width."""
    shapes: dict[tuple[int, int], list[KVPages]] = {}
    for layer in (layer for stage in network.stages for layer in stage.decoder.layers):
        for pages in declared(layer.block, KVPages):
            heads = max(1, pages.kv_heads // network.ranks.tp.size())
            shapes.setdefault((heads, pages.head_dim), []).append(pages)
    return shapes


def _per_row(values: list[Any], dtype: torch.dtype) -> Any:
    return values[0] if len(set(values)) == 1 else torch.tensor(values, dtype=dtype)
