"""Dynamic sampling, the penalty for overlong answers, masking, and prompts that are too long."""

import itertools
import json
import random
from types import SimpleNamespace

import pytest
from megatron_fixtures import command, model_bytes, read_metrics, train
from megatron_server import Server, read_lines, settings, write_run

from rl_megatron import Sampling
from rl_megatron._episodes.dynamic import begin_selection

REWARD = "def echoes(response, label):\n    return float(label in response.split())\n"
DYNAMIC = settings(sampling__dynamic=True, sampling__group_size=2)
SHAPED = settings(sampling__overlong_tokens=2, sampling__overlong_penalty=0.5)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = write_run(tmp_path_factory.mktemp("dapo"))
    path.with_name("rewards.py").write_text(REWARD)
    return path


def groups_of(out):
    rows = read_lines(out / "samples.jsonl")
    groups = itertools.groupby(rows, lambda row: (row["step"], row["group_index"]))
    return [[(r["prompt"], r["response"], r["reward"]) for r in group] for _, group in groups]


def check_against_drawing_all(config, folder, *flags):
    """With a rate of 0, one large plain step draws every group that the dynamic steps could."""
    flags = [*flags, *DYNAMIC, "--lr", 0, *settings(sampling__dynamic_limit=30)]
    train(config, folder / "dynamic", *flags)
    metrics = read_metrics(folder / "dynamic")
    size = sum(row["drawn_prompts"] for row in metrics) + 2
    plain = settings(sampling__dynamic=False, sampling__prompts_per_step=size, sampling__lag=0)
    train(config, folder / "plain", *flags, *plain, "--steps", 1)
    every = groups_of(folder / "plain")
    useful = [at for at, group in enumerate(every) if len({reward for *_, reward in group}) > 1]
    assert groups_of(folder / "dynamic") == [every[at] for at in useful[:6]]
    ends = list(itertools.accumulate(row["drawn_prompts"] for row in metrics))
    assert ends == [at + 1 for at in useful[1:6:2]]
    assert ends[-1] > 6
    first = [reward for group in every[: ends[0]] for *_, reward in group]
    assert metrics[0]["drawn_reward"] == pytest.approx(sum(first) / len(first))
    assert [row["equal_groups"] for row in metrics] == [0, 0, 0]
    assert read_metrics(folder / "plain")[0]["equal_groups"] == (size - len(useful)) / size


def test_dynamic_sampling_keeps_the_first_groups_that_differ(config, tmp_path):
    check_against_drawing_all(config, tmp_path, "--exact")


@pytest.mark.slow
def test_dynamic_sampling_on_servers_with_a_lag(config, tmp_path):
    with Server(config.parent / "model") as server:
        flags = settings(sampling__engine="vllm", sampling__urls=[server.url], sampling__lag=1)
        check_against_drawing_all(config, tmp_path, *flags)
        flags += [*DYNAMIC, *settings(sampling__lag=0)]
        train(config, tmp_path / "learning", *flags)
    assert all(row["sampler_gap"] < 1e-4 for row in read_metrics(tmp_path / "learning"))


@pytest.mark.parametrize("seed", range(20))
def test_the_size_of_the_rounds_changes_nothing(seed):
    rng = random.Random(seed)
    wanted, limit, chance = rng.randint(1, 6), rng.randint(1, 5), rng.random() ** 2
    pairs = [
        (0, 1) if rng.random() < chance else rng.choice([(1, 1), (1, None)]) for _ in range(30)
    ]
    groups = [
        [
            SimpleNamespace(at=at, source="", episode=SimpleNamespace(reward=reward))
            for reward in pair
        ]
        for at, pair in enumerate(pairs)
    ]
    useful = [at for at in range(wanted * limit) if pairs[at] == (0, 1)][:wanted]
    filling = [at for at in range(30) if at not in useful][: wanted - len(useful)]
    sampling = Sampling(dynamic=True, prompts_per_step=wanted, dynamic_limit=limit)
    for guess in (1.0, 0.5, 0.01):
        coming = iter(groups)

        def begin(sizes, coming=coming):
            return lambda: list(itertools.islice(coming, sizes[""]))

        choice = begin_selection(sampling, {"": wanted}, begin, {"": guess})()[""]
        assert [group[0].at for group in choice.kept] == sorted(useful + filling)
        assert len(choice.used) == (wanted * limit if filling else useful[-1] + 1)
        assert choice.lacking == len(filling)


def test_all_of_dapo_is_exact_across_a_lag_a_resume_and_layouts(config, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    flags = [*DYNAMIC, *SHAPED, "--exact", "--algorithm", "dapo", *settings(sampling__lag=1)]
    train(config, whole, *flags)
    train(config, broken, *flags, "--steps", 1, "--dp", 2, ranks=2)
    train(config, broken, *flags, "--resume")
    assert read_lines(broken / "samples.jsonl") == read_lines(whole / "samples.jsonl")
    assert read_metrics(broken) == read_metrics(whole)
    assert model_bytes(broken) == model_bytes(whole)
    assert max(row["drawn_prompts"] for row in read_metrics(whole)) > 2


def test_overlong_answers_pay_and_truncated_ones_are_masked(config, tmp_path):
    sizes = settings(sampling__group_size=32, sampling__mask_truncated=True, save_rollouts=True)
    printed = train(config, tmp_path, *SHAPED, *sizes, "--steps", 1)
    rows = read_lines(tmp_path / "samples.jsonl")
    samples, (metrics,) = (
        read_lines(tmp_path / "rollouts/step-000001.jsonl"),
        read_metrics(tmp_path),
    )
    penalties = {1: 0, 2: 0, 3: 0.25, 4: 0.5}
    cut = [s["response_length"] == 4 and s["tokens"][-1] != 2 for s in samples]
    assert {sample["response_length"] for sample in samples} == penalties.keys()
    for row, sample, is_cut in zip(rows, samples, cut, strict=True):
        assert row["overlong_penalty"] == penalties[sample["response_length"]]
        assert sample["reward"] == row["reward"] - row["overlong_penalty"]
        assert sample.get("loss_mask") == ([0] * 4 if is_cut else None)
    whole = [s["response_length"] for s, is_cut in zip(samples, cut, strict=True) if not is_cut]
    assert 4 in whole  # an answer that ends on its last token is not truncated
    assert (metrics["truncated"], metrics["trained_tokens"]) == (sum(cut) / 64, sum(whole))
    assert f"truncated {sum(cut) / 64:.0%}" in printed


def test_a_run_says_when_a_step_can_teach_nothing(config, tmp_path):
    (tmp_path / "same.py").write_text("def one(response):\n    return 1\n")
    flags = settings(data__reward=f"{tmp_path}/same.py:one", algorithm__correction="mask")
    flags += settings(algorithm__correction_high=0.5, sampling__dynamic_limit=2)
    printed = train(config, tmp_path / "out", *flags, *DYNAMIC, "--steps", 1)
    assert "only 0 of 4 groups have rewards that differ" in printed
    assert "step 1: every advantage is 0, as each group's rewards are equal" in printed
    assert "step 1: the importance correction masked every token" in printed


def test_long_prompts_can_be_left_out_as_if_the_file_lacked_them(config, tmp_path):
    lines = config.with_name("prompts.jsonl").read_text().splitlines(keepends=True)
    for at, size in ((1, 253), (5, 300)):  # 252 would leave room for the answer's 4
        lines.insert(at, json.dumps({"prompt": "w3 " * size, "label": "w3"}) + "\n")
    (path := tmp_path / "long.jsonl").write_text("".join(lines))
    flags = ["--steps", 1, *settings(sampling__prompts_per_step=8)]
    long = [*flags, *settings(data__prompts=str(path))]
    status, _, error = command("train", config, "--out", tmp_path / "refused", *long)
    assert status == 2
    assert "long.jsonl:2: the prompt has 253" in error
    assert 'data.long_prompts = "skip"' in error
    long += settings(data__long_prompts="skip")
    assert "left out 2 of 9 prompts as too long" in train(config, tmp_path / "skipped", *long)
    train(config, tmp_path / "clean", *flags)
    assert groups_of(tmp_path / "skipped") == groups_of(tmp_path / "clean")
    long += settings(data__max_prompt_tokens=1)
    status, _, error = command("train", config, "--out", tmp_path / "none", *long)
    assert (status, "all 9 prompts" in error, "max_prompt_tokens is 1" in error) == (2, True, True)
