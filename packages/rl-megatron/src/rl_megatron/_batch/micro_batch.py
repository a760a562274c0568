"""Some samples' distinct tokens, packed into one row for this rank."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import rl_cp
from rl_attention import Packing, attention
from rl_dpsched import Forest
from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._batch.trained_rows import TrainedRows
from rl_megatron._config import TrainerConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist.ranks import Ranks
from rl_megatron._families.blocks.declarations import KVPages
from rl_ppo_fused import KeptIds


class MicroBatch:
    """This rank's part of some sequences. The ranks of a CP group build theirs together.

    Args:
        indices: The samples, in the order of the paths of `forests`.
        forests: Each sequence.
        vocab_size: The model's.

    Attributes:
        images: Those of the whole batch.
        tokens: The row that the model reads: one token for each of `positions`, then filler.
        positions: Each token's position in its samples.
        packing: Which tokens each of them follows, across CP ranks.
        targets: The trained tokens here, in the order of the rows that score them.
        places: Where each of them lies in a column of the `TokenBatch`.
        kept, vocab_sizes: The ids that each of them was drawn from.
        routed: The experts that the sampler sent each of `positions` to, as int16 of shape
            `[positions, expert layers, top k]`, or `None`. A sample's last token has -1.
        chunks: In exact mode, the rows of each chunk of a sequence.
        trained_bounds: The same chunks, as boundaries among the trained tokens.
    """

    def __init__(
        self,
        batch: TokenBatch,
        indices: Sequence[int],
        forests: Sequence[Forest],
        vocab_size: int,
        config: TrainerConfig,
        ranks: Ranks,
    ) -> None:
        samples: list[Sample] = [batch[index] for index in indices]
        self.indices = indices
        self.samples = samples
        self.images = batch.images
        self._cp = ranks.cp
        self._device = ranks.device
        self._exact_chunk = config.exact_chunk if config.exact else None
        sizes = [len(forest.tokens) for forest in forests]
        starts = np.cumsum([0, *sizes])
        shard = rl_cp.Shard(
            rl_cp.Batch(sizes, [0] * len(sizes)),
            rl_cp.Layout.from_group(ranks.cp, alignment=self._exact_chunk or 1),
            pad=False,
        )
        self.packing = Packing(
            shard.cu_seqlens,
            positions=shard.positions,
            group=ranks.cp,
            subtree_ends=torch.from_numpy(_joined(forest.subtree_ends for forest in forests)),
        )
        # Rows are counted along the whole sequences, of which this rank holds some.
        held = starts[shard.sample_index.numpy()] + shard.positions.numpy()
        tokens = _joined(forest.tokens for forest in forests)
        # Each TP rank takes an equal share of the row, and Megatron cannot pass on an empty one.
        filler = -len(held) % ranks.tp.size() if len(held) else ranks.tp.size()
        self.tokens = self._moved(np.pad(tokens[held], (0, filler)))
        self.positions = self._moved(_joined(forest.depths for forest in forests)[held])

        # Each response token of these samples has a row, and is scored by the row before it.
        paths = [
            start + path
            for start, forest in zip(starts, forests, strict=False)
            for path in forest.paths
        ]
        self._paths = paths if batch.images else []
        self._held = held
        self._size = len(tokens)
        self._uses = np.bincount(_joined(paths), minlength=len(tokens)).astype(np.int32)[held]
        self._lengths = [sample.response_length for sample in samples]
        tails = [path[-count - 1 :] for path, count in zip(paths, self._lengths, strict=True)]
        places = batch.places(indices)
        self._mask = batch.lengths.loss_mask[places]
        local = np.full(len(tokens), -1)
        local[held] = np.arange(len(held))
        scorers = local[_joined(tail[:-1] for tail in tails)]
        here = np.flatnonzero(self._mask.numpy() & (scorers >= 0))
        self._here = here = here[np.argsort(scorers[here], kind="stable")]
        self.take_trained = TrainedRows(scorers[here], ranks.device)
        self.targets = self._moved(tokens[_joined(tail[1:] for tail in tails)[here]])
        self.places = self._moved(places.numpy()[here])

        self.kept = self._kept_ids(samples) if batch.has_top_p and samples else None
        self.routed = None
        if batch.routing_shape is not None:
            routed = np.full((len(tokens), *batch.routing_shape), -1, np.int16)
            for sample, path in zip(samples, paths, strict=True):
                routed[path[:-1]] = sample.rollout_routed_experts
            self.routed = self._moved(routed[held])
        drawn_from = [sample.rollout_vocab_size or vocab_size for sample in samples]
        self.vocab_sizes: Tensor | int = max(drawn_from, default=vocab_size)
        if len(set(drawn_from)) > 1:
            self.vocab_sizes = self._moved(np.repeat(drawn_from, self._lengths)[here])

        self.chunks: list[slice] = []
        self.trained_bounds = [0, len(here)] if len(here) else [0]
        if chunk := self._exact_chunk:
            edges = [*np.flatnonzero(shard.positions.numpy() % chunk == 0).tolist(), len(held)]
            self.chunks = [slice(*pair) for pair in itertools.pairwise(edges)]
            # Shared rows can feed far more tokens than a chunk has, and the head holds them all.
            spans = itertools.pairwise(np.searchsorted(scorers[here], edges).tolist())
            self.trained_bounds = [*(at for span in spans for at in range(*span, chunk)), len(here)]

    def attend(
        self, pages: KVPages, q: Tensor, k: Tensor, v: Tensor, scale: Any, sinks: Any = None
    ) -> Tensor:
        """Each token's attention to its ancestors, across CP ranks."""
        options = {"window": pages.window, "scale": scale, "sinks": sinks}
        options["backend"] = "numba_pairs" if q.is_cpu else None  # exact mode gets plain numba
        return attention(q, k, v, self.packing, exact_chunk=self._exact_chunk, **options)

    @functools.cached_property
    def uses(self) -> Tensor:
        """For each of `positions`, the number of samples that it belongs to."""
        return self._moved(self._uses).long()

    def sample_sums(self, terms: Tensor) -> Tensor:
        """For each trained token, the sum of the terms of its whole sample, across CP ranks."""
        shard, here = self._whole_samples
        whole = terms.new_zeros(len(shard.trained_index), *terms.shape[1:])
        whole.index_copy_(0, here, terms.detach())
        if self._cp.size() > 1:
            dist.all_reduce(whole, group=self._cp)  # Only zeros are added, so nothing rounds.
        exact = self._exact_chunk is not None
        return shard.sample_sums(whole, None, per_token=True, exact=exact)[here]

    def sample_totals(self, scores: Tensor) -> list[float]:
        """Each sample's sum of its trained tokens' scores, across CP ranks, rounded only once."""
        whole = scores.new_zeros(len(self._mask))
        whole.index_copy_(0, self._moved(self._here), scores.detach())
        if self._cp.size() > 1:
            dist.all_reduce(whole, group=self._cp)  # Only zeros are added, so nothing rounds.
        values = whole.tolist()
        edges = itertools.pairwise([0, *itertools.accumulate(self._lengths)])
        return [math.fsum(values[start:end]) for start, end in edges]

    def by_row(self, values: Sequence[Any], axes: tuple[int, ...] = ()) -> np.ndarray:
        """In a batch with images, from each sample's `[*axes, tokens]` integers to the row's."""
        whole = np.zeros((*axes, self._size), np.int64)
        for own, path in zip(values, self._paths, strict=True):
            whole[..., path] = own
        return whole[..., self._held]

    def by_token(self, values: Sequence[float]) -> Tensor:
        """For each trained token here, its sample's value."""
        counts = np.array(self._lengths, np.int64)
        return self._moved(np.repeat(np.array(values, np.float32), counts)[self._here])

    @functools.cached_property
    def _whole_samples(self) -> tuple[rl_cp.Shard, Tensor]:
        """The samples' trained tokens as if on one rank, and where this rank's lie among them."""
        responses = rl_cp.Batch([count + 1 for count in self._lengths], self._lengths, self._mask)
        shard = rl_cp.Shard(responses, rl_cp.Layout(), device=self._device)
        return shard, self._moved(self._mask.numpy().cumsum()[self._here] - 1)

    def _kept_ids(self, samples: Sequence[Any]) -> KeptIds:
        ids = np.concatenate([sample.rollout_top_p_token_ids for sample in samples], dtype=np.int32)
        counts = _joined(np.diff(sample.rollout_top_p_token_offsets) for sample in samples)
        firsts, counts = (counts.cumsum() - counts)[self._here], counts[self._here]
        offsets = np.concatenate([[0], counts.cumsum()])
        sources = np.repeat(firsts - offsets[:-1], counts) + np.arange(offsets[-1])
        return KeptIds(self._moved(ids[sources]), self._moved(offsets))

    def _moved(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *arrays])
