from unittest import mock

import cp_reference as ref
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_cp import compat


def test_offsets_follow_the_stand_in_at_each_call():
    offsets = compat.get_logits_and_tokens_offset_with_cp
    with ref.bare_mpu(2, 0) as mpu:
        assert offsets(12, 8) == (3, ((0, 3), (9, 12)), ((0, 0), (9, 11)), ((0, 0), (10, 12)))
        mpu.get_context_parallel_rank = lambda: 1
        assert offsets(12, 8) == (3, ((3, 6), (6, 9)), ((3, 6), (6, 9)), ((4, 7), (7, 10)))
    with ref.bare_mpu(1, 0):
        assert offsets(5, 3) == (3, ((0, 3), (3, 6)), ((1, 3), (3, 4)), ((2, 4), (4, 5)))


@ref.seeded(max_examples=50)
@given(ref.samples(), st.integers(1, 8))
def test_slices_match_the_reference(sample, size):
    total, response = sample.total, sample.response
    for rank in range(size):
        with ref.bare_mpu(size, rank):
            scored = ref.scored_response_tokens(total, response, size, rank)
            assert compat.slice_log_prob_with_cp(list(range(response)), total, response) == scored
            part = compat.slice_log_prob_with_cp(torch.arange(response), total, response)
            assert part.tolist() == scored
            spans = compat.get_logits_and_tokens_offset_with_cp(total, response)[3]
            assert [t - total + response for span in spans for t in range(*span)] == scored
            held = ref.held_positions(total, size, rank, pad=True)
            rows = compat.slice_with_cp(torch.arange(total)[:, None].expand(-1, 2), -1)
            assert rows.tolist() == [[p if p < total else -1] * 2 for p in held]
            counted = compat.slice_with_cp(torch.arange(total), count_on)
            assert counted.tolist() == held


def count_on(tokens, count):
    """Padding that depends on the whole sample."""
    return torch.cat([tokens, len(tokens) + torch.arange(count)])


def test_a_padding_function_must_add_what_it_is_asked_for():
    with ref.bare_mpu(2, 0), pytest.raises(ValueError, match="returned 5 rows, not 8"):
        compat.slice_with_cp(torch.ones(5), lambda tokens, count: tokens)


@ref.seeded(max_examples=60)
@given(
    st.lists(ref.samples(), min_size=1, max_size=4),
    st.integers(1, 8),
    st.sampled_from([None, list, torch.tensor, lambda xs: list(torch.tensor(xs))]),
    st.booleans(),
    st.sampled_from([1, 0.25]),
)
def test_the_ranks_shares_add_up_to_the_unsplit_loss(batch, size, form, per_token, mask_scale):
    totals, responses, masks = ref.columns(batch)
    masks = [torch.tensor(mask, dtype=torch.int32) * mask_scale for mask in masks]
    whole = torch.linspace(-1, 2, sum(responses), dtype=torch.float64, requires_grad=True)
    rows = whole.split(responses)
    denominators = [float(mask.sum()) for mask in masks]
    if form:
        pairs = list(zip(batch, denominators, strict=True))
        denominators = [sum(n for other, n in pairs if other.rollout == s.rollout) for s in batch]
    expected = sum(
        (row * mask).sum() / (1 if per_token else max(n, 1))
        for row, mask, n in zip(rows, masks, denominators, strict=True)
    )
    loss = 0
    for rank in range(size):
        scored = [ref.scored_response_tokens(s.total, s.response, size, rank) for s in batch]
        with ref.bare_mpu(size, rank):
            reducer = compat.get_sum_of_sample_mean(
                totals, responses, masks, form and form(denominators), per_token
            )
            loss += reducer(torch.cat([row[at] for row, at in zip(rows, scored, strict=True)]))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, whole) for x in (loss, expected)))


def test_a_function_first_used_for_logging_still_trains():
    values = torch.ones(2, requires_grad=True)
    with ref.bare_mpu(1, 0):
        reducer = compat.get_sum_of_sample_mean([3], [2], [[1, 1]])
        assert compat.all_gather_with_cp(values, 3, 2) is values
    with torch.inference_mode():
        assert reducer(values) == 1
    reducer(values).backward()
    assert values.grad.tolist() == [0.5, 0.5]


def reduce_step(entries, per_token=False, batch_size=4):
    """With a patched all-reduce that stands for two equal CP ranks, and no process group."""
    with mock.patch("torch.distributed.all_reduce", side_effect=lambda x, group: x.mul_(2)) as call:
        result = compat.reduce_train_step_metrics(
            [{"keys": keys, "values": values} for keys, values in entries],
            calculate_per_token_loss=per_token,
            step_global_batch_size=batch_size,
            cp_size=2,
            dp_with_cp_group="group",
        )
    call.assert_called_once_with(mock.ANY, group="group")
    return result


def test_step_metrics_use_one_all_reduce_and_leave_their_input_alone():
    first = torch.tensor([3.0, 1, 10], dtype=torch.float64)
    entries = [(["a", "b"], first), (["b", "a"], torch.tensor([5.0, 30, 3]))]
    assert reduce_step(entries) == {"a": 2, "b": 20}
    assert reduce_step(entries, per_token=True) == {"a": 1, "b": 10}
    assert first.tolist() == [3, 1, 10]


def test_step_metrics_with_no_tokens():
    assert reduce_step([(["a"], torch.tensor([0.0, 6]))]) == {"a": 3}
    assert reduce_step([(["a"], torch.zeros(2))], per_token=True) == {"a": 0}


def test_the_sum_over_no_values_needs_a_gradient_only_if_they_do():
    with ref.bare_mpu(2, 1):
        reducer = compat.get_sum_of_sample_mean([4], [0], [[]])
    assert not reducer(torch.empty(0)).requires_grad
    assert reducer(torch.empty(0, requires_grad=True)).requires_grad


def test_the_rollout_contribution():
    pair = compat.rollout_log_metric_contribution(
        3, cp_size=2, num_rollouts_in_rollout=5, dp_size=2
    )
    assert pair == (6, 2.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compat.get_sum_of_sample_mean([3, 3], [2, 3], [[1] * 2, [1] * 3]), "sample 1"),
        (lambda: compat.get_sum_of_sample_mean([3, 3], [2, 2], [[1] * 2, [1]]), "sample 1"),
        (lambda: compat.get_sum_of_sample_mean([3], [2], [[1, 1]], [2, 2]), "sample_denoms has 2"),
        (lambda: compat.get_sum_of_sample_mean([3], [2], [[1, 1]])(torch.ones(2)), "scores 0"),
        (lambda: compat.slice_log_prob_with_cp([1.0], 3, 2), "1 values for 2 response tokens"),
        (lambda: compat.get_logits_and_tokens_offset_with_cp(3, 3), "no prompt token"),
        (lambda: reduce_step([]), "no micro-batch.*the other ranks' keys and zeros"),
        (lambda: reduce_step([(["a"], torch.ones(3))]), "micro-batch 0: values has shape"),
        (lambda: reduce_step([(["a"], torch.ones(2))], batch_size=0), "step_global_batch_size"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with ref.bare_mpu(4, 3), pytest.raises(ValueError, match=message):
        call()


def test_megatron_missing_or_not_initialised():
    with ref.modules_replaced({"megatron.core": None}), pytest.raises(ImportError, match="own API"):
        compat.slice_with_cp(torch.ones(2), 0)
    with ref.bare_mpu(0, 0), pytest.raises(RuntimeError, match="not initialised"):
        compat.slice_with_cp(torch.ones(2), 0)
