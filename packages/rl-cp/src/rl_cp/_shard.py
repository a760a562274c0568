"""One rank's share of a micro-batch: its indices, and moving values to and from it."""

import math
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from ._batch import MAX_TOKENS, Batch
from ._collective import AllReduce
from ._exact import MAX_FLOAT32_TERMS
from ._inputs import Ragged, concatenated, integer, is_placeholder
from ._layout import Layout, local_spans, scored_responses, scored_spans
from ._ranges import boundaries, ranges, repeated, round_up, run_index, select, true_indices
from ._segments import Segments


class Shard:
    """The tokens of a micro-batch that one CP rank holds. Building it needs no communication.

    The rank's row of `T` tokens has each sample's chunks, sample after sample, in rising position.
    `N` of them are *trained*: their output scores a response token whose loss mask is 1.

    Args:
        batch: The whole micro-batch, the same on every CP rank. It may have no samples.
        pad: `True` pads each sample to whole chunks, so all ranks hold equally many tokens.
            `False` leaves that padding out: ranks hold unequal numbers, perhaps none.
        multiple_of, min_tokens: Append filler until `T` is a multiple of the one (for sequence
            parallelism) and at least the other. If either is set, the filler is one more sequence
            on every rank, perhaps empty, numbered `len(batch)`; over the CP group its positions
            are 0, 1, 2, ... once each, as a real sample's are.
        device: Where the tensors below are put, and where values are expected.

    Attributes:
        positions: `[T]`, each token's position in its own sample.
        sample_index: `[T]`, the sample (the sequence of `cu_seqlens`) that each token is part of.
        is_real: `[T]`, false for padding and filler.
        cu_seqlens: int32 boundaries of the sequences in this rank's row. A sample with no token
            here keeps its place, as an empty sequence.
        global_cu_seqlens: The same for whole sequences, padding included: the sum of every rank's
            `cu_seqlens`, and what Megatron's `PackedSeqParams` takes.
        max_seqlen, global_max_seqlen: The longest sequence of each, as an int.
        trained_index: `[N]`, rising. Run the head on `hidden[trained_index]` alone.
        trained_sample_index: `[N]`. `per_sample[trained_sample_index]` is one value per token.

    Methods that take a `group` are collectives over the CP group (`None` will do at CP 1). Every
    rank calls them, and runs their backward, even with no tokens. The job's loss is the sum of the
    ranks' losses, so the backward adds up every rank's gradient and keeps this rank's part.
    """

    def __init__(
        self,
        batch: Batch,
        layout: Layout,
        *,
        pad: bool = True,
        multiple_of: int = 1,
        min_tokens: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.batch = batch
        self.layout = layout
        totals = batch.total_lengths
        starts, lengths, whole_lengths = _spans_with_filler(
            layout, totals, pad, multiple_of, min_tokens
        )
        held = lengths.sum(1)
        chunk_rows = boundaries(lengths.flatten())[:-1].view_as(starts)
        # The filler counts as a sample with no tokens.
        ends = torch.cat([totals, totals.new_zeros(1)])[: len(starts), None]
        real = (ends - starts).clamp(min=0).minimum(lengths)
        # Each chunk is its real tokens and then its padding.
        parts = torch.stack([real, lengths - real], -1)
        is_real = repeated(torch.tensor([True, False], device="cpu").expand_as(parts), parts)
        real_sources = ranges(starts + boundaries(totals)[: len(starts), None], real)
        trained_index, trained_sources, trained_here = _trained_tokens(
            batch, layout, (chunk_rows - starts)[: len(batch)]
        )

        # The indices were built on the CPU, so no later call has to wait for the device.
        self.positions = ranges(starts, lengths).to(device)
        self.sample_index = run_index(held).to(device)
        self.is_real = is_real.to(device)
        self.cu_seqlens = boundaries(held).to(device, torch.int32)
        self.global_cu_seqlens = boundaries(whole_lengths).to(device, torch.int32)
        self.max_seqlen: int = max(held.tolist(), default=0)
        self.global_max_seqlen: int = max(whole_lengths.tolist(), default=0)
        self.trained_index = trained_index.to(device)
        self._segments = Segments(trained_here, self.positions.device)
        self.trained_sample_index = self._segments.index
        self._real_rows = true_indices(is_real).to(device)
        self._real_sources = real_sources.to(device)
        self._trained_sources = trained_sources.to(device)
        self._most_trained = max(batch.trained_counts.tolist(), default=0)
        self._divisors = batch.trained_counts.clamp(min=1).to(device)

    def take(self, values: Ragged, fill: float = 0) -> Tensor:
        """This rank's `[T, ...]` part of one value per token, with `fill` as the padding.

        `values` is concatenated over whole samples, or a list with one entry per sample.
        """
        whole = concatenated("values", values, self.batch.total_lengths, "tokens")
        real = self._select(whole, self._real_sources)
        if len(real) == len(self.positions):
            return real
        row = real.new_full((len(self.positions), *real.shape[1:]), fill)
        return row.index_copy(0, self._real_rows, real)

    def take_trained(self, values: Ragged) -> Tensor:
        """This rank's `[N, ...]` part of one value per response token, masked ones included.

        `values` is concatenated over whole samples, or a list with one entry per sample. Masked
        entries are never read, so they may be NaN.
        """
        whole = concatenated("values", values, self.batch.response_lengths, "response tokens")
        return self._select(whole, self._trained_sources)

    def gather(self, values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        """The inverse of `take`: from `[T, ...]` to every token of every sample, on every rank."""
        values, all_reduce = self._check_input(values, len(self.positions), "tokens", group)
        real = values.index_select(0, self._real_rows)
        return _gather(real, self._real_sources, int(self.batch.total_lengths.sum()), all_reduce)

    def gather_trained(self, values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        """The inverse of `take_trained`: from `[N, ...]` to every response token, 0 if masked."""
        values, all_reduce = self._check_input(
            values, len(self.trained_index), "trained tokens", group
        )
        return _gather(values, self._trained_sources, len(self.batch.loss_mask), all_reduce)

    def sample_sums(
        self,
        values: Tensor,
        group: dist.ProcessGroup | None,
        *,
        per_token: bool = False,
        exact: bool = False,
    ) -> Tensor:
        """Each sample's sum of `[N, ...]` values over all CP ranks: `[samples, ...]` on each.

        The result is float64 for float64 values, and otherwise float32. With `per_token` it is
        `[N, ...]` instead: each trained token gets its sample's sum, as GSPO's ratio needs.

        With `exact`, the terms' order cannot matter, so a sample's result has the same bits at
        every layout and beside any other samples. With `per_token=True` so has the gradient.
        Indexing the per-sample result yourself loses that, since autograd then adds each rank's
        tokens in floating point.
        """
        return self._reduce(values, group, per_token, exact, mean=False)

    def sample_means(
        self,
        values: Tensor,
        group: dist.ProcessGroup | None,
        *,
        per_token: bool = False,
        exact: bool = False,
    ) -> Tensor:
        """`sample_sums` divided by each sample's number of trained tokens; 0 if it has none."""
        return self._reduce(values, group, per_token, exact, mean=True)

    def _reduce(
        self,
        values: Tensor,
        group: dist.ProcessGroup | None,
        per_token: bool,
        exact: bool,
        mean: bool,
    ) -> Tensor:
        values, all_reduce = self._check_input(
            values, len(self.trained_index), "trained tokens", group
        )
        dtype = torch.promote_types(values.dtype, torch.float32)
        if exact and dtype == torch.float32 and self._most_trained > MAX_FLOAT32_TERMS:
            raise ValueError(
                f"an exact float32 sum takes at most {MAX_FLOAT32_TERMS} tokens of one sample, "
                f"not {self._most_trained}; pass float64 values"
            )
        divisors = self._divisors.view(-1, *[1] * (values.dim() - 1)) if mean else 1

        def to_samples(tokens: Tensor) -> Tensor:
            return (self._segments.sum(tokens, all_reduce, exact) / divisors).to(dtype)

        # Every rank's loss may use a sample's result, so its gradient is summed over the ranks.
        def from_samples(samples: Tensor) -> Tensor:
            return self._segments.spread((all_reduce.sum(samples.double()) / divisors).to(dtype))

        def to_tokens(tokens: Tensor) -> Tensor:
            return self._segments.spread(to_samples(tokens))

        if per_token:  # summing and spreading is its own transpose
            return all_reduce.linear(values.to(dtype), to_tokens, to_tokens)
        return all_reduce.linear(values.to(dtype), to_samples, from_samples)

    def _select(self, whole: Tensor, index: Tensor) -> Tensor:
        return whole.to(index.device).index_select(0, index)

    def _check_input(
        self, values: Tensor, rows: int, unit: str, group: dist.ProcessGroup | None
    ) -> tuple[Tensor, AllReduce]:
        """Check a collective's input. Bad values are replaced, so this rank can tell the others."""
        if is_placeholder(values):
            values = values.to(self.positions.device)
        actual = Layout.from_group(group)
        layout = self.layout
        problem = None
        if (actual.cp_size, actual.cp_rank) != (layout.cp_size, layout.cp_rank):
            found = "None" if group is None else f"rank {actual.cp_rank} of {actual.cp_size}"
            problem = f"the layout is rank {layout.cp_rank} of {layout.cp_size}, the group {found}"
            if actual.cp_size != layout.cp_size:  # in the wrong group, it cannot tell the others
                raise ValueError(problem)
        elif values.shape[:1] != (rows,):
            problem = (
                f"values has shape {list(values.shape)}, "
                f"but CP rank {layout.cp_rank} holds {rows} {unit}"
            )
        elif values.device != self.positions.device:
            problem = f"values is on {values.device}, but the shard is on {self.positions.device}"
        if problem:
            values = self.positions.new_zeros((rows, *values.shape[1:]), dtype=values.dtype)
        return values, AllReduce(group, values, problem)


def _gather(values: Tensor, sources: Tensor, size: int, all_reduce: AllReduce) -> Tensor:
    """Gather by summing zero-padded parts: unlike an all-gather, that takes unequal sizes."""

    def to_whole(part: Tensor) -> Tensor:
        # Adding, not copying, turns -0.0 into 0.0 on one rank just as the sum does on several.
        return all_reduce.sum(part.new_zeros((size, *part.shape[1:])).index_add_(0, sources, part))

    return all_reduce.linear(
        values, to_whole, lambda whole: all_reduce.sum(whole).index_select(0, sources)
    )


def _trained_tokens(
    batch: Batch, layout: Layout, row_shifts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's trained rows, their places among the responses, and each sample's count of them.

    `row_shifts` is each chunk's first row minus its first position.
    """
    lengths = batch.total_lengths, batch.response_lengths
    first_position, _ = scored_spans(layout, *lengths)
    first, scored = scored_responses(layout, *lengths)
    everywhere = true_indices(batch.loss_mask)
    start, stop = torch.searchsorted(everywhere, torch.stack([first, first + scored]))
    counts = stop - start
    sources = select(everywhere, ranges(start, counts))
    rows = repeated(first_position + row_shifts - first, counts).add_(sources)
    return rows, sources, counts.sum(1)


def _spans_with_filler(
    layout: Layout, totals: Tensor, pad: bool, multiple_of: int, min_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's chunk starts and lengths, and each whole sequence's length, filler included."""
    multiple_of = integer("multiple_of", multiple_of, 1)
    min_tokens = integer("min_tokens", min_tokens, 0)
    starts, lengths = local_spans(layout, totals, pad)
    # Every rank's share follows from the lengths, so no rank has to ask another.
    ranks = [replace(layout, cp_rank=rank) for rank in range(layout.cp_size)]
    held = torch.stack([local_spans(rank, totals, pad)[1].sum(1) for rank in ranks])
    whole_lengths = held.sum(0)
    if multiple_of > 1 or min_tokens > 0:
        counts = held.sum(1)
        in_chunks = pad and layout.cp_size > 1
        step = math.lcm(multiple_of, len(layout.chunks)) if in_chunks else multiple_of
        filler = round_up(counts.clamp(min=min_tokens), step) - counts
        if in_chunks:  # cut like any padded sample, which Megatron's rotary embedding assumes
            first, length = local_spans(replace(layout, alignment=1), filler.sum()[None], pad)
        else:
            first, length = starts.new_zeros(2, 1, len(layout.chunks))
            first[0, 0], length[0, 0] = filler[: layout.cp_rank].sum(), filler[layout.cp_rank]
        starts, lengths = torch.cat([starts, first]), torch.cat([lengths, length])
        whole_lengths = torch.cat([whole_lengths, filler.sum()[None]])
    if (size := int(whole_lengths.sum())) > MAX_TOKENS:
        raise ValueError(f"a micro-batch has at most {MAX_TOKENS} tokens with padding, not {size}")
    return starts, lengths, whole_lengths
