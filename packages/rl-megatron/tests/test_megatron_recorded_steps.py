"""Recorded decoding steps: against training's scores, for built-in blocks and for users' own."""

import ctypes
import itertools
import logging
from unittest import mock

import megatron_families  # noqa: F401 (it adds the tiny models)
import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from megatron_fixtures import layout_id, make_config, on_ranks, slow
from megatron_hybrids import HYBRIDS, WITH_EXPERTS, make_hybrid
from megatron_published import MIXTURES, PUBLISHED, make_published

import rl_ppo_fused
from rl_megatron import Learner, Request, Sample
from rl_megatron._generate.recorded import padded_size
from rl_megatron._model.recording import Recorded
from rl_megatron.models import GatedMLP

on_cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU records graphs")
# The answers end one after another, so steps of several sizes are replayed, with padding too.
REQUESTS = [
    Request([5, 9, 200, 31] * 5, [0, 1, 2], 8, 1.0, 1.0),
    Request([7], [3, 4], 15, 1.0, 1.0),
    Request([8, 3], [5], 24, 1.0, 1.0),
]


def sample_and_score(learner):
    """The answers' tokens. Each log-probability must be the one that training gives it."""
    answers = learner.sample(REQUESTS)
    samples = [
        Sample([*request.prompt, *x.tokens], len(x.tokens), 0.0, 0, rollout_vocab_size=x.vocab_size)
        for request, group in zip(REQUESTS, answers, strict=True)
        for x in group
    ]
    drawn = torch.tensor([value for group in answers for x in group for value in x.log_probs])
    assert torch.equal(learner.forward(samples).cpu(), drawn)
    return [sample.tokens for sample in samples]


def replays_while(work):
    """The recording that each of the layers' replays used."""
    used, call = [], Recorded.__call__

    def spy(self):
        if self.replay is not None and hasattr(self.function, "func"):  # a draw's is no partial
            used.append(self.replay)
        return call(self)

    with mock.patch.object(Recorded, "__call__", spy):
        work()
    return used


def python_calls(recording):
    return {part.function.__name__ for part in recording.parts if hasattr(part, "function")}


def replayed_python(config):
    """The names of the calls for which the replays needed Python."""
    learner = Learner(config, frozen=True)
    used = replays_while(lambda: sample_and_score(learner))
    assert len(used) > 10
    assert len(set(used)) > 1
    draws = learner._engine.idle_runner._drawer._recordings.values()
    used += [draw.recorded.replay for draw in draws if draw.recorded.replay]
    return sorted(set().union(*map(python_calls, used)))


@on_cpu_only
@pytest.mark.parametrize(
    ("name", "layout", "settings"),
    [
        ("llama", {}, {}),
        ("qwen3_moe", {}, {}),
        ("qwen2", {"tp": 2}, {}),
        slow("gemma3", {}, {"dtype": "bfloat16"}),
        slow("qwen3_moe", {"tp": 2, "pp": 2}, {"lora": {"rank": 2}}),
        slow("qwen3", {"pp": 2, "vpp": 2}, {}),
    ],
    ids=layout_id,
)
def test_replays_have_training_s_bits_and_need_python_only_to_reach_other_ranks(
    tiny, name, layout, settings
):
    config = make_config(tiny(name), layout, exact=True, **settings)
    expected = ["all_gather", "reduce_scatter"] if "tp" in layout else []
    assert on_ranks(replayed_python, config) == [expected] * config.layout.world_size


def tokens_from_replays(config):
    learner = Learner(config, frozen=True)
    # One rank alone loses its runner, between a size's first use and its recording.
    learner.sample([Request([7], [seed], 1, 1.0, 1.0) for seed in range(4)])
    if torch.distributed.get_rank() == 1 and config.layout.tp == 1:
        learner._engine.idle_runner = None
    learner.sample([Request([7], [seed], 4, 1.0, 1.0) for seed in range(4)])
    tokens = []
    assert len(replays_while(lambda: tokens.extend(sample_and_score(learner)))) > 10
    return tokens


@on_cpu_only
@pytest.mark.parametrize(
    ("name", "layout", "settings"),
    [
        ("qwen3_moe", {"dp": 2, "ep": 2}, {}),
        ("qwen3_moe", {"tp": 2, "etp": 2}, {"lora": {"rank": 2}}),
        slow("mixtral", {"dp": 2, "tp": 2, "ep": 2, "etp": 2}, {"dtype": "bfloat16"}),
        slow("qwen3_moe", {"dp": 2, "pp": 2, "ep": 2}, {}),
    ],
    ids=layout_id,
)
def test_steps_with_experts_on_other_ranks_are_replayed(tiny, name, layout, settings):
    (alone,) = on_ranks(tokens_from_replays, make_config(tiny(name), exact=True, **settings))
    config = make_config(tiny(name), layout, exact=True, **settings)
    assert on_ranks(tokens_from_replays, config) == [alone] * config.layout.world_size


@on_cpu_only
@pytest.mark.slow
@pytest.mark.parametrize("name", [*HYBRIDS, *PUBLISHED])
def test_every_family_is_replayed_without_python(tmp_path, name):
    folder = (make_hybrid if name in HYBRIDS else make_published)(tmp_path, name)
    assert on_ranks(replayed_python, make_config(folder, exact=True)) == [[]]


@on_cpu_only
@pytest.mark.slow
@pytest.mark.parametrize("name", [*WITH_EXPERTS, *MIXTURES])
def test_every_mixture_is_replayed_with_expert_parallelism(tmp_path, name):
    folder = (make_hybrid if name in HYBRIDS else make_published)(tmp_path, name)
    config = make_config(folder, {"dp": 2, "ep": 2}, exact=True)
    for calls in on_ranks(replayed_python, config):
        assert {"all_gather", "all_to_all"} <= set(calls)


def replays_of_a_large_step(config):
    torch.set_num_threads(2)
    learner = Learner(config, frozen=True)
    return len(replays_while(lambda: learner.sample([Request([7], range(64), 12, 1.0, 1.0)])))


@on_cpu_only
def test_a_first_recording_of_more_rows_than_a_page_passes_its_check(tiny):
    (replays,) = on_ranks(replays_of_a_large_step, make_config(tiny("llama"), exact=True))
    assert replays > 5


def plain_torch(x):
    bent = torch.where(x > 0, x, x * torch.tensor([0.25], device=x.device))
    return F.hardtanh(bent.flip(1)) + x.roll(3, 1) * x.amax(1, keepdim=True)


def by_numpy(x):
    return torch.from_numpy(np.abs(x.detach().numpy()))


def by_value(x):
    return x * 0.5 if x.isfinite().all() else x


def by_mask(x):
    out = x.clone()
    out[x > 0] = x[x > 0] * 2
    return out


def by_own_kernel(x):
    out = torch.empty_like(x)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


def by_unseen_kernel(x):
    """As a C++ extension's, of which neither Python nor torch's dispatcher hears."""
    out = torch.zeros_like(x)
    ctypes.memmove(out.untyped_storage().data_ptr(), x.untyped_storage().data_ptr(), x.nbytes)
    return out


def on_a_python_list(x):
    return x * torch.tensor([0.5]).mul_(0.5)


OBSTACLES = {
    plain_torch: None,
    by_numpy: "Tensor.numpy at ",
    by_value: "_local_scalar_dense",
    by_mask: "aten.index.Tensor",
    by_own_kernel: "Tensor.data_ptr",
    by_unseen_kernel: "something that a replay misses",
    on_a_python_list: "mul_",
}


def with_each_addition(config):
    forward = GatedMLP.forward
    for addition, obstacle in OBSTACLES.items():

        def changed(self, x, ops, addition=addition):
            return addition(forward(self, x, ops))

        with (
            mock.patch.object(GatedMLP, "forward", changed),
            mock.patch("rl_megatron._dist.notices._given", set()),
            mock.patch.object(logging.getLogger("rl_megatron._dist.notices"), "warning") as warn,
        ):
            used = replays_while(lambda: sample_and_score(Learner(config, frozen=True)))
        if obstacle is None:
            assert len(used) > 10
            assert "flip.default" in python_calls(used[0])
            warn.assert_not_called()
        else:
            assert len(used) <= 1, addition  # the one that tries it
            assert obstacle in warn.call_args.args[1]


@on_cpu_only
def test_a_user_s_torch_is_recorded_and_what_cannot_be_still_gives_the_right_answers(tiny):
    on_ranks(with_each_addition, make_config(tiny("llama"), exact=True))


def with_an_unseen_kernel_in_the_draw(config):
    draw = rl_ppo_fused.linear_draw

    def changed(hidden, **options):
        return draw(by_unseen_kernel(hidden), **options)

    with (
        mock.patch.object(rl_ppo_fused, "linear_draw", changed),
        mock.patch("rl_megatron._dist.notices._given", set()),
        mock.patch.object(logging.getLogger("rl_megatron._dist.notices"), "warning") as warn,
    ):
        sample_and_score(Learner(config, frozen=True))
    assert "a recorded draw differs" in warn.call_args.args[0]


@on_cpu_only
def test_a_recorded_draw_that_differs_from_a_plain_one_is_dropped(tiny):
    on_ranks(with_an_unseen_kernel_in_the_draw, make_config(tiny("llama"), exact=True))


def sample_between_updates(config):
    learner = Learner(config)
    tokens = []
    first = replays_while(lambda: tokens.append(sample_and_score(learner)))
    samples = [Sample.unscored(path, 1) for path in tokens[0]]
    learner.forward_backward(samples, lambda x: -x.scores)
    learner.optimizer_step()
    assert set(first) <= set(replays_while(lambda: tokens.append(sample_and_score(learner))))
    assert tokens[0] != tokens[1]

    param = next(learner._engine.network.stages[0].decoder.layers[0].parameters())
    param.data = param.data * 2
    assert not set(first) & set(replays_while(lambda: sample_and_score(learner)))


@on_cpu_only
def test_recordings_outlast_an_update_but_not_a_weight_that_has_moved(tiny):
    config = make_config(tiny("llama"), exact=True, optimizer={"lr": 0.05})
    on_ranks(sample_between_updates, config)


def uses_until_recorded(config):
    learner = Learner(config, frozen=True)
    prompt_only = [Request(list(range(40)), [0], 1, 1.0, 1.0)]
    found = []
    for _ in range(6):
        learner.sample(prompt_only)
        learner.sample([Request([7], [3], 1, 1.0, 1.0)])
        recordings = learner._engine.idle_runner._recorded.recordings.values()
        found.append(sum(recorded.replay is not None for recorded in recordings))
    return found


@on_cpu_only
def test_sizes_that_take_turns_are_recorded_only_at_their_fifth_use(tiny):
    assert on_ranks(uses_until_recorded, make_config(tiny("llama"))) == [[0, 0, 0, 0, 2, 2]]


def bytes_given_back(config):
    learner = Learner(config, frozen=True)
    learner.sample(REQUESTS)
    runner = learner._engine.idle_runner
    (cache,) = runner._caches.tensors()
    cache.fill_(1)
    before = psutil.Process().memory_info().rss
    runner.put_aside()
    return before - psutil.Process().memory_info().rss, cache.nbytes


@on_cpu_only
def test_the_cache_takes_no_memory_between_two_rounds_of_sampling(tiny):
    ((freed, size),) = on_ranks(bytes_given_back, make_config(tiny("llama")))
    assert size > 8 << 20
    assert freed > 0.8 * size


@pytest.mark.parametrize(("device", "most_sizes"), [("cpu", 20), ("cuda", 24)])
def test_steps_are_padded_a_little_to_few_sizes_that_tp_divides(device, most_sizes):
    assert padded_size(0, device, 1) is padded_size(5000, device, 1) is None
    for tp in (1, 3, 8):
        counts = itertools.takewhile(lambda n: padded_size(n, device, 1), itertools.count(1))
        sizes = {count: padded_size(count, device, tp) for count in counts}
        assert len(set(sizes.values())) <= most_sizes
        for count, size in sizes.items():
            assert count <= size < 1.25 * count + 16 + tp
            assert size % tp == 0
