"""Some samples, packed into one row for this rank."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

import rl_cp
from rl_attention import Packing, attention
from rl_megatron._batch.shared_prompts import find_sharing
from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._config import TrainerConfig
from rl_megatron._dist.ranks import Ranks
from rl_ppo_fused import KeptIds


class MicroBatch:
    """This rank's tokens of some samples. The ranks of a CP group build theirs together.

    Attributes:
        tokens: The row that the model reads: one token for each of `positions`, then filler.
        trained_rows: The row whose output scores each trained token.
        places: Where each trained token here lies in a column of the `TokenBatch`.
        chunks: In exact mode, the rows of each chunk of a sample.
        trained_bounds: The same chunks, as boundaries among the trained tokens.
    """

    def __init__(
        self, batch: TokenBatch, indices: Sequence[int], config: TrainerConfig, ranks: Ranks
    ) -> None:
        samples, device = [batch[index] for index in indices], ranks.device
        self._cp, self._exact_chunk = ranks.cp, config.exact_chunk if config.exact else None
        chunk = config.exact_chunk if config.exact else 1
        self.packed = packed = rl_cp.Packed(
            [sample.tokens for sample in samples],
            [sample.response_length for sample in samples],
            rl_cp.Layout.from_group(ranks.cp, alignment=chunk),
            loss_masks=[sample.loss_mask for sample in samples],
            pad=False,
            device=device,
        )
        self.packing = Packing(packed.cu_seqlens, positions=packed.positions, group=ranks.cp)
        tokens, self.positions = packed.tokens, packed.positions
        self.trained_rows = packed.trained_index
        self.sharing = find_sharing(samples, device) if shares_prompts(config) else None
        if self.sharing is not None:
            distinct, repeat = self.sharing
            tokens, self.positions = tokens[distinct], self.positions[distinct]
            self.trained_rows = repeat[self.trained_rows]
        # Each TP rank takes an equal share of the row, and Megatron cannot pass on an empty one.
        filler = -len(tokens) % ranks.tp.size() if len(tokens) else ranks.tp.size()
        self.tokens = torch.nn.functional.pad(tokens, (0, filler))
        self.targets = packed.targets[packed.trained_index]
        places = batch.places(indices)
        self.places = packed.take_trained(places)

        self.chunks: list[slice] = []
        self.trained_bounds = [0, len(self.targets)] if len(self.targets) else [0]
        if config.exact:
            edges = [*(self.positions % chunk == 0).nonzero().flatten().tolist(), len(tokens)]
            self.chunks = [slice(*pair) for pair in itertools.pairwise(edges)]
            trained = torch.searchsorted(packed.trained_index, torch.tensor(edges, device=device))
            self.trained_bounds = trained.unique().tolist()

        self.kept: KeptIds | None = None
        if batch.has_top_p and samples:
            ids = _joined([sample.rollout_top_p_token_ids for sample in samples], device)
            ends = [torch.as_tensor(sample.rollout_top_p_token_offsets) for sample in samples]
            counts = _joined([offsets.diff() for offsets in ends], device)
            here = torch.isin(places.to(device), self.places)
            offsets = torch.cat([counts.new_zeros(1), counts[here].cumsum(0)])
            self.kept = KeptIds(ids[here.repeat_interleave(counts)], offsets)

        self.vocab_sizes: Tensor | int | None = None
        if len(sizes := {sample.rollout_vocab_size for sample in samples}) == 1:
            (self.vocab_sizes,) = sizes

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention within each sample, across CP ranks."""
        if self.sharing is not None:
            q, k, v = (x.index_select(0, self.sharing.repeat) for x in (q, k, v))
        out = attention(q, k, v, self.packing, exact_chunk=self._exact_chunk)
        return out if self.sharing is None else out.index_select(0, self.sharing.distinct)

    def take_trained(self, outputs: Tensor) -> Tensor:
        """From one output for each of `tokens` to the one that scores each trained token."""
        return outputs.index_select(0, self.trained_rows)

    def sample_sums(self, terms: Tensor) -> Tensor:
        """For each trained token, the sum of the terms of its whole sample, across CP ranks."""
        exact = self._exact_chunk is not None
        return self.packed.sample_sums(terms, self._cp, per_token=True, exact=exact)


def shares_prompts(config: TrainerConfig) -> bool:
    # CP cuts each sample by its own length; in exact mode, neighbours must not affect a sum.
    return config.layout.share_prompts and config.layout.cp == 1 and not config.exact


def _joined(lists: Sequence[Sequence[int] | Tensor | None], device: torch.device) -> Tensor:
    return torch.cat([torch.as_tensor(ids, dtype=torch.int64) for ids in lists]).to(device)
