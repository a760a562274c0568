"""One step of the engine, on the trainer's own layers and weights."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import rl_ppo_fused
from rl_attention import CacheStep, KVCache, cached_attention
from rl_megatron._generate.pages import PAGE, pages_for
from rl_megatron._generate.scheduler import Draft, Step
from rl_megatron._learner.network import Network
from rl_megatron._model.inference import run_stage
from rl_megatron._model.row import Row

_CPU_CACHE_BYTES = 2 << 30


class Token(NamedTuple):
    id: int
    log_prob: float
    kept_ids: list[int]


def cache_pages(network: Network, gib: float | None, max_drafts: int) -> int:
    """How many pages this rank can have. By default, the longest answer always fits."""
    spec, ranks = network.spec, network.ranks
    layers = sum(len(stage.decoder.layers) for stage in network.stages)
    values = 2 * PAGE * layers * _kv_heads(network) * spec.head_dim
    page_bytes = values * getattr(torch, network.config.dtype).itemsize
    longest = pages_for(spec.context_length)
    if gib is not None:
        return min(int(gib * 2**30) // page_bytes, max_drafts * longest)
    room = _CPU_CACHE_BYTES
    if ranks.device.type == "cuda":
        torch.cuda.empty_cache()  # the update's activations
        room = torch.cuda.mem_get_info(ranks.device)[0] * 3 // 4
        longest = min(longest, room // page_bytes)
    return max(longest, min(room // page_bytes, max_drafts * longest))


class Runner:
    """Holds the KV cache, so it lives only as long as the weights stay as they are."""

    def __init__(self, network: Network, pages: int, vocab_size: int) -> None:
        self._network, self._vocab_size = network, vocab_size
        spec, ranks = network.spec, network.ranks
        self._dtype = getattr(torch, network.config.dtype)
        numbers = [layer.number for stage in network.stages for layer in stage.decoder.layers]
        self._slots = {number: slot for slot, number in enumerate(numbers)}
        shape = (len(numbers), pages, PAGE, _kv_heads(network), spec.head_dim)
        self._cache = KVCache(*shape, dtype=self._dtype, device=ranks.device)
        self._kept_guess = 1 << 16

    @torch.no_grad()
    def run(self, step: Step) -> list[Token] | None:
        """Compute the step. The last stage's ranks return a token for each of `step.drawing`."""
        if step.copies:
            self._cache.copy_pages(*map(list, zip(*step.copies, strict=True)))
        rows = _Rows(step, self._cache, self._slots, self._network)
        hidden = self._through_stages(rows)
        if hidden is None:
            return None
        if not (drawing := step.drawing):
            return []
        hidden = self._network.math.gather_tokens(hidden)
        return self._draw(hidden.index_select(0, rows.drawing), drawing)

    def _through_stages(self, rows: "_Rows") -> Tensor | None:
        network, ranks = self._network, self._network.ranks
        row = Row(ranks, len(rows.positions), rows.attend, network.rotary(rows.positions))
        pipeline = dist.get_process_group_ranks(ranks.pp)
        here, shape = ranks.pp.rank(), (len(rows.tokens) // ranks.tp.size(), network.spec.width)
        for stage in network.stages:
            given = rows.tokens
            if not stage.pre_process:
                given = torch.empty(shape, dtype=self._dtype, device=ranks.device)
                dist.recv(given, pipeline[here - 1], ranks.pp)
            hidden = run_stage(stage, given, row)
            if stage.post_process:
                return hidden
            dist.send(hidden, pipeline[(here + 1) % len(pipeline)], ranks.pp)
        return None

    def _draw(self, hidden: Tensor, drafts: Sequence[Draft]) -> list[Token]:
        requests = [draft.request for draft in drafts]
        drawn = rl_ppo_fused.linear_draw(
            hidden,
            seeds=torch.tensor([draft.seed for draft in drafts]),
            positions=torch.tensor([len(draft.tokens) for draft in drafts]),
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
        kept_ids: list[list[int]] = [[]] * len(drafts)
        if drawn.kept is not None:
            offsets, flat = kept[0].tolist(), kept[1]
            if offsets[-1] > len(flat):
                flat, self._kept_guess = drawn.kept.ids[: offsets[-1]].cpu(), 4 * offsets[-1]
            kept_ids = [flat[start:end].tolist() for start, end in itertools.pairwise(offsets)]
        return list(map(Token, ids.tolist(), bits.int().view(torch.float32).tolist(), kept_ids))


class _Rows:
    """A step's tokens as the layers want them."""

    def __init__(self, step: Step, cache: KVCache, slots: dict[int, int], network: Network) -> None:
        self._cache, self._slots, device = cache, slots, network.ranks.device
        tokens: list[int] = []
        positions: list[int] = []
        drawing = []
        for draft, count in step.pieces:
            start = draft.table.stored
            tokens += draft.tokens[start : start + count]
            positions += range(start, start + count)
            if count == draft.missing:
                drawing.append(len(tokens) - 1)
        tp = network.ranks.tp.size()
        tokens += [0] * (-len(tokens) % tp if tokens else tp)
        joined = torch.tensor(tokens + positions + drawing).to(device, non_blocking=True)
        sizes = [len(tokens), len(positions), len(drawing)]
        self.tokens, self.positions, self.drawing = joined.split(sizes)
        tables, counts = [draft.table for draft, _ in step.pieces], [n for _, n in step.pieces]
        pages, starts = [table.pages for table in tables], [table.stored for table in tables]
        self._step = CacheStep(pages, starts, counts, PAGE, device)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if not len(q):  # this rank is only here for the other EP ranks' tokens
            return q
        return cached_attention(q, k, v, self._cache, self._slots[layer], self._step, **options)


def _kv_heads(network: Network) -> int:
    return max(1, network.spec.kv_heads // network.ranks.tp.size())


def _per_row(values: list[Any], dtype: torch.dtype) -> Any:
    return values[0] if len(set(values)) == 1 else torch.tensor(values, dtype=dtype)
