import dataclasses
from itertools import accumulate

import cp_reference as ref
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_cp import Batch, Layout, Packed, Shard

PAD = -7
layouts = st.tuples(st.integers(1, 8), st.sampled_from(ref.KINDS), st.sampled_from([1, 2, 3, 8]))


def pack(batch, layout, **options):
    ids = [[1000 * i + p for p in range(sample.total)] for i, sample in enumerate(batch)]
    _, responses, masks = ref.columns(batch)
    return Packed(ids, responses, layout, loss_masks=masks, pad_id=PAD, **options)


def test_the_worked_example():
    first, second = (Packed([list(range(12))], [8], Layout(2, rank)) for rank in range(2))
    assert first.tokens.tolist() == [0, 1, 2, 9, 10, 11]
    assert first.targets[first.trained_index].tolist() == [10, 11]
    assert second.tokens.tolist() == [3, 4, 5, 6, 7, 8]
    assert second.targets[second.trained_index].tolist() == [4, 5, 6, 7, 8, 9]


@ref.seeded(max_examples=80)
@given(st.lists(ref.samples(), max_size=4), layouts, st.booleans())
def test_packing_matches_a_token_by_token_reference(batch, layout, pad):
    size, kind, alignment = layout
    labels = [[1000 * i + t for t in range(s.response)] for i, s in enumerate(batch)]
    shards = [pack(batch, Layout(size, rank, kind, alignment), pad=pad) for rank in range(size)]
    for rank, packed in enumerate(shards):
        held = [ref.held_positions(s.total, size, rank, kind, alignment, pad) for s in batch]
        row = [(i, p, batch[i]) for i, positions in enumerate(held) for p in positions]
        assert packed.positions.tolist() == [p for _, p, _ in row]
        assert packed.sample_index.tolist() == [i for i, _, _ in row]
        assert packed.is_real.tolist() == [p < s.total for _, p, s in row]
        for shift, ids in enumerate([packed.tokens, packed.targets]):
            expected = [1000 * i + p + shift if p + shift < s.total else PAD for i, p, s in row]
            assert ids.tolist() == expected
        assert packed.cu_seqlens.tolist() == [0, *accumulate(map(len, held))]
        assert packed.cu_seqlens.dtype == torch.int32
        assert packed.max_seqlen == max(map(len, held), default=0)
        assert torch.equal(packed.global_cu_seqlens, sum(s.cu_seqlens for s in shards))
        assert packed.global_max_seqlen == max(packed.global_cu_seqlens.diff().tolist(), default=0)

        scored = [(at, i, p + 1 - s.total + s.response) for at, (i, p, s) in enumerate(row)]
        trained = [
            (at, i, t) for at, i, t in scored if 0 <= t < batch[i].response and batch[i].mask[t]
        ]
        assert packed.trained_index.tolist() == [at for at, _, _ in trained]
        assert packed.trained_sample_index.tolist() == [i for _, i, _ in trained]
        assert packed.take_trained(labels).tolist() == [1000 * i + t for _, i, t in trained]

        held_set = {(i, p) for i, p, _ in row}
        assert all(p % alignment == 0 for i, p in held_set if (i, p - 1) not in held_set)


@ref.seeded(max_examples=50)
@given(
    st.lists(ref.samples(), max_size=3),
    layouts,
    st.booleans(),
    st.integers(1, 6),
    st.integers(1, 9),
)
def test_filler_is_one_more_untrained_sequence(batch, layout, pad, multiple, least):
    size, kind, alignment = layout
    fillers = []
    for rank in range(size):
        layout = Layout(size, rank, kind, alignment)
        plain = pack(batch, layout, pad=pad)
        filled = pack(batch, layout, pad=pad, multiple_of=multiple, min_tokens=least)
        before, after = len(plain.tokens), len(filled.tokens)
        assert after % multiple == 0
        assert least <= after < max(before, least) + 2 * multiple
        assert filled.tokens.tolist() == plain.tokens.tolist() + [PAD] * (after - before)
        assert filled.cu_seqlens.tolist() == [*plain.cu_seqlens.tolist(), after]
        assert filled.sample_index[before:].eq(len(batch)).all()
        assert not filled.is_real[before:].any()
        assert torch.equal(filled.trained_index, plain.trained_index)
        fillers.append(filled.positions[before:].tolist())
    total = int(filled.global_cu_seqlens.diff()[-1])
    assert sorted(p for filler in fillers for p in filler) == list(range(total))
    if pad:
        assert fillers == [ref.held_positions(total, size, rank, kind) for rank in range(size)]


def test_take_keeps_trailing_dimensions_and_is_differentiable():
    values = torch.arange(10.0).view(5, 2).requires_grad_()
    part = Shard(Batch([5], [2]), Layout(2, 1)).take(values, fill=-1)
    assert part.tolist() == [[4, 5], [6, 7], [8, 9], [-1, -1]]
    part.sum().backward()
    assert values.grad[:, 0].tolist() == [0, 0, 1, 1, 1]


def test_masks_come_from_lengths_when_the_pad_id_is_a_real_token():
    packed = Packed([[5, 6, 2]], [2], Layout(alignment=4), pad_id=2)
    assert packed.is_real.tolist() == [True, True, True, False]
    assert packed.targets[packed.trained_index].tolist() == [6, 2]


@pytest.mark.parametrize(
    "masks",
    [
        [[1, 0], None],
        [np.array([1.0, 0.0]), torch.tensor([True, True])],
        torch.tensor([1, 0, 1, 1]),
        torch.tensor([[1, 0], [1, 1]]),
    ],
)
def test_masks_in_every_usual_form(masks):
    batch = Batch(np.array([3, 4]), torch.tensor([2, 2]), masks)
    assert batch.loss_mask.tolist() == [True, False, True, True]
    assert batch.trained_counts.tolist() == [1, 2]


def test_a_layout_is_an_immutable_value():
    assert {Layout(2, 1), Layout(np.int64(2), 1)} == {Layout(2, 1, "zigzag", 1)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        Layout().cp_size = 2


TWO = Shard(Batch([3, 4], [2, 2]), Layout())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Layout(0), "cp_size must be at least 1"),
        (lambda: Layout(2, 2), "outside a group of 2"),
        (lambda: Layout(2.0), "cp_size must be an integer"),
        (lambda: Layout(kind="ring"), "'ring'"),
        (lambda: Layout(alignment=0), "alignment"),
        (lambda: Batch([3, 4], [2, 4]), "sample 1: the response leaves no prompt token"),
        (lambda: Batch([3, 4], [2, -1]), "sample 1: a length is negative"),
        (lambda: Batch([3, 4], [2]), "sample 1: there are 2 total lengths"),
        (lambda: Batch([3.5], [2]), "total_lengths must be a list of 64-bit integers"),
        (lambda: Batch([2**40], [2**39]), "sample 0: a sample has at most"),
        (lambda: Shard(Batch([2**30] * 3, [1] * 3), Layout()), "a micro-batch has at most"),
        (lambda: Batch([3, 4], [2, 2], [[1, 1], [1]]), r"sample 1: the loss mask has shape \[1\]"),
        (lambda: Batch([3, 4], [2, 2], [[1], [1, 1, 1]]), "sample 0: the loss mask"),
        (lambda: Batch([3, 4], [2, 2], [[1, 1]]), "sample 1: there are 1 loss masks"),
        (lambda: Batch([3, 4], [2, 2], [[1, 1], [[1], [1]]]), "sample 1: the loss mask"),
        (lambda: Batch([3, 4], [2, 2], [[1, 1], [0.5, 1]]), "sample 1: .* not 0.5"),
        (lambda: Batch([3, 4], [2, 2], [[1, 1], ["1", "1"]]), "sample 1: .* must hold numbers"),
        (lambda: Batch([3], [2], torch.ones(3)), "have 2 response tokens"),
        (lambda: Packed([[1, 2], [1, 2.5]], [1, 1], Layout()), "sample 1: the tokens"),
        (lambda: Packed([[1, 2], []], [1, 0], Layout()), "sample 1: .* no prompt token"),
        (lambda: Shard(TWO.batch, Layout(), multiple_of=0), "multiple_of"),
        (lambda: TWO.take_trained([[1, 2], [3]]), "sample 1: values has shape"),
        (lambda: TWO.take(torch.ones(4)), "have 7 tokens"),
        (lambda: TWO.sample_sums(torch.ones(7), None), "holds 4 trained tokens"),
        (lambda: TWO.gather(torch.ones(7, device="meta"), None), "the shard is on cpu"),
        (lambda: Shard(TWO.batch, Layout(2)).gather(torch.ones(4), None), "the group None"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
