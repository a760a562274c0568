"""The seams for algorithms, losses and generators, used as a user's file would use them."""

import ast
import dataclasses
import json
import threading
from pathlib import Path

import pytest
import torch
from megatron_fixtures import (
    command,
    make_config,
    make_samples,
    model_bytes,
    on_ranks,
    read_metrics,
    train,
    write_rollouts,
)
from megatron_reference import mask_of
from megatron_server import WORDS, read_lines, settings, write_run

import rl_megatron
from rl_megatron import (
    Algorithm,
    Answer,
    Generator,
    InputError,
    Learner,
    Request,
    Sample,
    algorithms,
    load_config,
)

# REINFORCE with a running baseline, weighted by a number of each prompt's row.
RUNNING = """
import torch
from rl_megatron import BaseAlgorithm, Needs

class Running(BaseAlgorithm):
    class Settings:
        memory: float = 0.5
        average: str = "token"
        unset: float | None = None
        several: tuple[int, ...] = (1, 2)

    @classmethod
    def needs(cls, settings):
        return Needs(columns=("label",), frozen=("reference", "teacher"))

    def update(self, update):
        assert all(sample.extra["label"] == f"w{sample.tokens[1]}" for sample in update.samples)
        baseline = self.state.get("baseline", 0.0)
        rewards = torch.tensor([sample.reward for sample in update.samples])

        def loss(tokens):
            gains = (rewards[tokens.samples] - baseline) * tokens.extra("weight")
            losses = -gains * tokens.scores * mini_batch.weights[tokens.places]
            return {"loss": losses, "weight": tokens.extra("weight")}

        for mini_batch in update.mini_batches():
            update.optimize(self.policy, mini_batch, loss, lr=0.01 / (1 + update.step))
        kept = self.settings.memory
        self.state["baseline"] = kept * baseline + (1 - kept) * sum(rewards.tolist()) / len(rewards)
        reference, teacher = map(update.score, self.frozen.values())
        return {"baseline": baseline, "frozen_gap": update.mean(reference - teacher)}
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    config = write_run(folder := tmp_path_factory.mktemp("algorithms"))
    rows = [row | {"weight": 3} for row in read_lines(folder / "prompts.jsonl")]
    rows = [row | {"data_source": "ab"[at % 2]} for at, row in enumerate(rows)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "running.py").write_text(RUNNING)
    return config


def test_the_built_in_algorithms_use_only_public_names():
    files = sorted(Path(algorithms.__file__).parent.glob("[a-z]*.py"))
    assert {"ppo", "sft", "distill"} <= {file.stem for file in files}
    for file in files:
        nodes = list(ast.walk(ast.parse(file.read_text())))
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rl_"):
                # One built-in algorithm may use another, which `algorithms` exports.
                is_sibling = node.module.startswith(f"{algorithms.__name__}.")
                assert is_sibling or "." not in node.module, file
                public = (algorithms if is_sibling else __import__(node.module)).__all__
                assert all(alias.name in public for alias in node.names), file
            assert not (isinstance(node, ast.Import) and "rl_" in ast.unparse(node)), file
            if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                assert node.attr in own, file


def test_no_code_asks_for_an_algorithm_by_name():
    for file in Path(rl_megatron.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Compare | ast.MatchValue):
                words = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                assert not words & {"sft", "distill", "dpo", "kto"}, f"{file}:{node.lineno}"


def test_a_users_algorithm_logs_evaluates_and_resumes_exactly_at_another_layout(config, tmp_path):
    own = config.with_name("own.toml")
    own.write_text(
        'teacher_model = "model"\nalgorithm = { name = "running.py:Running", memory = 0.25 }\n'
        + config.read_text()
    )
    flags = ["--exact", *settings(data__eval_prompts=str(config.parent / "prompts.jsonl"))]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(own, whole, *flags, *settings(eval_every=1))
    train(own, broken, *flags, *settings(eval_every=1), "--steps", 1)
    train(broken / "resolved.toml", broken, "--steps", 3, "--resume", "--tp", 2, ranks=2)
    metrics = read_metrics(whole)
    assert read_metrics(broken) == metrics
    assert model_bytes(broken) == model_bytes(whole)
    assert metrics[1]["baseline"] == pytest.approx(0.75 * metrics[0]["reward"])
    for step, row in enumerate(metrics, 1):
        assert (row["weight"], row["lr"], row["frozen_gap"]) == (3, 0.01 / step, 0)
        assert row["grad_norm"] > 0 < row["eval_reward"]


def test_an_algorithms_own_settings_are_checked(config):
    name = f"{config.parent}/running.py:Running"
    found = Algorithm(name=name)
    assert (found.memory, found.average, Algorithm(name=name, average="sample").average) == (
        0.5,
        "token",
        "sample",
    )
    for changes, message in [
        ({"algorithm.name": name, "algorithm.memory": "long"}, "algorithm.memory: .* number"),
        ({"algorithm.name": name, "algorithm.memroy": 1}, "algorithm.memroy: unknown key"),
        ({"algorithm.memory": 1}, "algorithm.memory: unknown key"),
        ({"algorithm.name": name}, "needs teacher_model"),
        ({"algorithm.name": f"{config.parent}/running.py:Needs"}, "subclass of BaseAlgorithm"),
    ]:
        with pytest.raises(InputError, match=message):
            load_config(config, changes)


def test_a_loss_sees_each_tokens_id_position_sample_and_numbers(tiny):
    samples = [
        dataclasses.replace(one, extra={"scale": at / 4, "each": list(range(one.response_length))})
        for at, one in enumerate(make_samples())
    ]

    def run(config):
        seen = []

        def loss(tokens):
            columns = tokens.samples, tokens.positions, tokens.ids
            columns += tokens.extra("scale"), tokens.extra("each")
            seen.extend(zip(*(column.tolist() for column in columns), strict=True))
            return {"loss": -tokens.log_probs, "mean_id": tokens.ids}

        metrics = rl_megatron.Trainer(config, loss=loss).update(samples)
        with pytest.raises(InputError, match=r"samples\[0\]: the loss reads 'absent'.* missing"):
            Learner(config).forward_backward(samples, lambda tokens: tokens.extra("absent"))
        return seen, metrics["mean_id"]

    expected = [
        (at, position, one.tokens[position], at / 4, offset)
        for at, one in enumerate(samples)
        for offset in mask_of(one).nonzero().flatten().tolist()
        for position in [len(one.tokens) - one.response_length + offset]
    ]
    (first, mean), (second, _) = on_ranks(run, make_config(tiny("llama"), {"cp": 2}))
    assert sorted(first + second) == expected
    assert mean == pytest.approx(sum(row[2] for row in expected) / len(expected))


def test_a_loss_that_raises_on_one_rank_raises_on_all(tiny):
    def run(config):
        def fails(tokens):
            return tokens.scores * (1 / torch.distributed.get_rank())

        learner, samples, errors = Learner(config), make_samples(), []
        for loss, terms in [(fails, None), (lambda t: t.scores * t.sample_sums, fails)]:
            with pytest.raises(Exception, match="division by zero") as error:
                learner.forward_backward(samples, loss, sample_terms=terms)
            errors.append(error.typename)
        norms = []
        for each in (learner, Learner(config)):
            each.forward_backward(samples, lambda tokens: -tokens.scores)
            norms.append(each.optimizer_step())
        return errors, norms

    found = on_ranks(run, make_config(tiny("llama"), {"cp": 2}))
    assert [errors for errors, _ in found] == [["ZeroDivisionError"] * 2, ["RunError"] * 2]
    assert all(after_failure == fresh for _, (after_failure, fresh) in found)


def test_a_learner_samples_takes_a_rate_and_keeps_its_step(tiny, tmp_path):
    def run(config):
        def step(learner, **rate):
            before = dict(learner.weights())["model.norm.weight"].clone()
            learner.forward_backward(make_samples(), lambda tokens: -tokens.scores)
            learner.optimizer_step(**rate)
            return (dict(learner.weights())["model.norm.weight"] - before).abs().max().item()

        first, second = Learner(config), Learner(config)
        moved = [step(first, lr=0.03), step(first)]
        first.save_checkpoint(tmp_path / "saved")
        second.load_checkpoint(tmp_path / "saved")
        moved += [step(first), step(second)]
        critic, loaded = Learner(config, critic=True), Learner(config, critic=True)
        step(critic)
        critic.save_checkpoint(tmp_path / "critic")
        loaded.load_checkpoint(tmp_path / "critic")
        assert (loaded.steps, loaded.forward(make_samples()).any()) == (1, True)
        assert loaded.forward(make_samples()).equal(critic.forward(make_samples()))
        ((answer,),) = second.sample([Request([5, 6], [0], 4, 1.0, 1.0)])
        scores = first.forward([Sample.unscored([5, 6, *answer.tokens], len(answer.tokens))])
        return moved, answer.version, answer.log_probs == scores.tolist()

    # With no momentum, Adam moves a weight by the learning rate itself.
    optimizer = {"lr": 0.01, "betas": (0, 0), "eps": 1e-12, "warmup_steps": 10}
    config = make_config(tiny("llama", num_hidden_layers=2), {}, {}, optimizer, exact=True)
    moved, version, agrees = on_ranks(run, config)[0]
    assert moved == pytest.approx([0.03, 0.002, 0.003, 0.003], abs=1e-6)
    assert (version, agrees) == (3, True)
    assert json.loads((tmp_path / "saved/manifest.json").read_text())["step"] == 2


ADVANTAGE = """
def above_worst(rewards, samples):
    return (rewards - rewards.min()) / samples[0].extra["weight"]

def scalar(rewards):
    return rewards.mean()
"""


def test_rows_tell_their_origin_length_and_advantage_which_may_be_a_users(config, tmp_path):
    (tmp_path / "mine.py").write_text(ADVANTAGE)
    prompts, out = config.parent / "prompts.jsonl", tmp_path / "out"
    flags = settings(data__eval_prompts=str(prompts), save_rollouts=True, steps=1)
    train(config, out, *flags, *settings(algorithm__advantage=f"{tmp_path}/mine.py:above_worst"))
    rows, lines = read_lines(out / "samples.jsonl"), read_lines(prompts)
    for row, sample in zip(rows, read_lines(out / "rollouts/step-000001.jsonl"), strict=True):
        worst = min(one["reward"] for one in rows if one["group_index"] == row["group_index"])
        assert row["advantage"] == pytest.approx((row["reward"] - worst) / 3)
        assert row["tokens"] == sample["response_length"]
        assert row["truncated"] == (sample["tokens"][-1] != 2)
    held_out = read_lines(out / "eval_samples.jsonl")
    assert [(row["step"], row["line"]) for row in held_out] == [
        (step, line + 1) for step in (0, 1) for line in range(len(lines))
    ]
    for row in rows + held_out:
        assert row["file"] == str(prompts)
        assert all(row[key] == lines[row["line"] - 1][key] for key in ("label", "data_source"))
    assert read_metrics(out)[0]["response_length"] == sum(row["tokens"] for row in rows) / 8
    flags = settings(algorithm__advantage=f"{tmp_path}/mine.py:scalar")
    status, _, error = command("train", config, "--out", tmp_path / "other", *flags)
    assert (status, "a finite number for each reward of a group" in error) == (2, True)


class Echo(Generator):
    """Answers w7 with its own word every time, and other prompts by the seed."""

    overlaps_training = True
    calls = None

    async def open(self):
        Echo.calls = [threading.current_thread() is threading.main_thread()]

    async def load_weights(self, weights, version):
        self.calls.append((version, next(iter(weights))[0]))  # and leaves the rest unread

    async def generate(self, request):
        tails = [0 if request.prompt[-1] == 7 else at for at in range(len(request.seeds))]
        return [Answer([request.prompt[-1], 3 + tail], [-1.0, -1.0]) for tail in tails]

    async def close(self):
        self.calls.append("closed")


def test_a_users_generator_draws_beside_training(config, tmp_path):
    def run(config):
        return rl_megatron.train(config, make_generator=Echo), Echo.calls

    changes = {"out": tmp_path, "steps": 2, "layout.tp": 2, "data.shuffle": False}
    found = on_ranks(run, load_config(config, changes | {"sampling.lag": 1}))
    for history, calls in found:
        assert calls == [False, (0, "lm_head.weight"), (1, "lm_head.weight"), "closed"]
        assert [(row["lag"], row["identical_groups"]) for row in history] == [(0, 0), (1, 0.5)]


@pytest.mark.parametrize(
    "others",
    [
        [Sample([5, 6, 8], 1, 0.0, 0, rollout_id=0)],
        [Sample([5, 9, 8], 1, 0.0, 0, rollout_id=0)],
        [Sample([5, 6, 8], 1, 0.0, 0, rollout_id=0), Sample([5, 6, 9], 1, 0.5, 0, rollout_id=1)],
    ],
    ids=["every row", "the whole group", "the same prompt"],
)
def test_rival_answers_that_share_a_rollout_id_are_refused(tiny, tmp_path, others):
    samples = [Sample([5, 6, 7], 1, 1.0, 0, rollout_id=0), *others]
    rollouts = write_rollouts(tmp_path / "rows.jsonl", samples)
    flags = ["step", "--model", tiny("llama"), "--rollouts", rollouts, "--out", tmp_path / "out"]
    status, _, error = command(*flags)
    assert status == 2
    assert "rows.jsonl:2: another answer has rollout_id 0" in error
    assert command(*flags, *settings(algorithm__mixed_rewards="keep"))[0] == 0
    assert read_metrics(tmp_path / "out")[0]["grad_norm"] > 0


def test_a_top_k_above_the_vocabulary_keeps_every_id(config):
    def run(config):
        requests = [Request([3, 5], [0, 1], 4, 1.0, 1.0, k) for k in (1024, 2**70, WORDS, None)]
        return [
            [(answer.tokens, answer.log_probs, answer.kept_ids) for answer in answers]
            for answers in Learner(config).sample(requests)
        ]

    large, huge, whole, plain = on_ranks(run, load_config(config, {"exact": True}))[0]
    assert large == huge == whole == plain


@pytest.mark.parametrize(
    "key",
    [
        *("sampling.prompts_per_step", "sampling.group_size", "sampling.batch_size"),
        *("sampling.lag", "sampling.dynamic_limit", "eval_answers", "algorithm.epochs"),
    ],
)
def test_a_count_of_a_billion_is_refused_at_a_stated_limit(config, key):
    with pytest.raises(InputError, match=rf"{key}: .*less than or equal to \d+"):
        load_config(config, {key: 10**9})


def test_counts_that_multiply_past_the_limit_are_refused(config):
    with pytest.raises(InputError, match="the limit is 1,048,576 answers"):
        load_config(config, {"sampling.prompts_per_step": 2000, "sampling.group_size": 2000})


def test_a_reward_file_runs_once_and_a_resume_keeps_its_stored_date(config, tmp_path):
    (tmp_path / "slow.py").write_text(
        "open(__file__ + '.log', 'a').write('loaded ')\ndef score(response): return len(response)"
    )
    out, flags = tmp_path / "out", settings(data__reward=f"{tmp_path}/slow.py:score")
    train(config, out, *flags, "--steps", 1, "--set", "data.date=2026-03-04")
    assert (tmp_path / "slow.py.log").read_text() == "loaded "
    train(config, out, *flags, "--steps", 2, "--resume")
    assert str(load_config(out / "resolved.toml").data.date) == "2026-03-04"
