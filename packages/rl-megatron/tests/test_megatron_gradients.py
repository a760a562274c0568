"""Reducing gradients: during the backward pass, over several passes, and at any scale."""

import itertools
import math
from unittest import mock

import pytest
import torch
from megatron_fixtures import make_config, make_samples, on_ranks

from rl_megatron import Learner
from rl_megatron._learner.learner import network_of


def negated(tokens):
    return -tokens.scores


def three_passes(config):
    learner, samples = Learner(config), make_samples()
    arithmetic, calls = network_of(learner).arithmetic, mock.Mock()
    for name in ("add_outer", "reduce"):
        getattr(calls, name).side_effect = getattr(arithmetic, name)
        setattr(arithmetic, name, getattr(calls, name))
    # The last pass leaves a replica with no sample.
    for some in (samples[:5], samples[5:-1], samples[-1:]):
        learner.forward_backward(some, negated)
        if some[0] is samples[0]:
            order = [name for name, *_ in calls.mock_calls]
    return learner.optimizer_step(), dict(learner.weights()), order


def each(_, configs):
    return [three_passes(config) for config in configs]


def test_each_pass_reduces_while_it_runs_and_counts_once(tiny):
    model = tiny("qwen3", num_hidden_layers=2)
    layouts = [{"dp": 2, "max_tokens": 48, "distributed_optimizer": x} for x in (False, True)]
    cases = list(itertools.product((False, True), layouts))
    configs = [make_config(model, layout, exact=exact, exact_chunk=16) for exact, layout in cases]
    norm, weights, _ = on_ranks(three_passes, make_config(model, exact=True, exact_chunk=16))[0]
    for results in on_ranks(each, configs[0], configs):
        for (exact, layout), (found_norm, found, order) in zip(cases, results, strict=True):
            tolerance = 0 if exact else 1e-5
            assert found_norm == pytest.approx(norm, rel=tolerance, abs=0)
            torch.testing.assert_close(found, weights, rtol=0, atol=tolerance)
            # The last micro-batch's eight products, each followed at once by its reduction. A
            # sharded exact sum has that in every micro-batch.
            reduced = order.count("add_outer") if exact and layout["distributed_optimizer"] else 8
            assert order[order.index("reduce") - 1 :].count("add_outer") == reduced
            assert order[-4:] == ["reduce", "add_outer", "reduce", "reduce"]


def held_elements(config):
    """Of exact sums: the most at any product, and after the step. Then all parameters."""
    learner = Learner(config)
    network, held = network_of(learner), []
    add_outer, totals = network.arithmetic.add_outer, network.arithmetic._totals

    def count():
        return sum(param.numel() for param in totals if param.dim() > 1)

    network.arithmetic.add_outer = lambda *given: (add_outer(*given), held.append(count()))
    learner.forward_backward(make_samples(), negated)
    learner.optimizer_step()
    return max(held), count(), sum(weight.param.numel() for weight in network.weights)


def test_the_distributed_optimizer_shards_exact_sums(tiny):
    layout = {"dp": 2, "max_tokens": 48, "distributed_optimizer": True}
    config = make_config(tiny("qwen3", num_hidden_layers=8), layout, exact=True, exact_chunk=16)
    for most, after, whole in on_ranks(held_elements, config):
        # Half, the table, a weight that two ranks share, and the one in progress.
        assert most <= whole // 2 + 1001 * 48 + 2 * (2 * 84 * 48) < whole * 0.85
        assert after == 0


def norms_at(config, scales):
    learner, norms = Learner(config), []
    for scale in scales:
        learner.forward_backward(make_samples()[2:5], lambda tokens, by=scale: tokens.scores * by)
        norms.append(learner.optimizer_step())
    return norms


def test_exact_gradients_need_no_scale_and_report_what_is_not_finite(tiny):
    model = tiny("qwen3", num_hidden_layers=2)
    config = make_config(model, optimizer={"lr": 0}, exact=True, exact_chunk=16)
    one, nan, small, large, zero = on_ranks(norms_at, config, [1, math.nan, 1e-20, 1e25, 0])[0]
    assert math.isnan(nan)
    assert [small * 1e20, large * 1e-25, zero] == pytest.approx([one, one, 0], rel=1e-5)
