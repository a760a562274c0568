"""`replay`, the chain of digests that it checks, and exact runs whose answers come from outside."""

import json
import math
import pathlib
import re
import shutil

import pytest
import torch
from megatron_faults import STEPS, write_task
from megatron_fixtures import command, read_metrics, slow, train
from megatron_server import Server, read_lines, settings, write_run
from transformers import AutoModelForCausalLM

DPO = """
model = "model"
steps = 2
exact = true
save_rollouts = true
algorithm.name = "dpo"
data = { prompts = "pairs.jsonl", chat_template = false }
sampling.prompts_per_step = 2
"""
ALGORITHM = """
from rl_megatron import BaseAlgorithm

class Growing(BaseAlgorithm):
    def update(self, update):
        self.state["scale"] = scale = self.state.get("scale", 0) + 1
        update.train_policy(update.advantages()[0] * scale)
        return {"scale": scale}
"""


def replay(out, step, *flags, status=0, **options):
    found, printed, error = command("replay", out, "--step", step, *flags, **options)
    assert found == status, printed + error
    return printed + error


def contents(folder):
    return {x: (x.stat().st_mtime_ns, x.is_file() and x.read_bytes()) for x in folder.rglob("*")}


def rewrite(path, change):
    rows = read_lines(path)
    change(rows)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Exact, with turns, a lag and a KL term. It has the checkpoints of steps 2 and 4."""
    config = write_task(tmp_path_factory.mktemp("replay"))
    train(config, config.parent / "out", *settings(keep_last=2))
    return config.parent / "out"


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def test_a_step_is_drawn_again_at_another_layout_and_the_run_is_untouched(finished):
    before = contents(finished)
    printed = replay(finished, STEPS, "--redraw", "--dp", 2, "--distributed-optimizer", ranks=2)
    assert "checkpoints/step-000002" in printed
    assert "drawing the episodes again" in printed
    assert "agrees with its checkpoint" in printed
    assert "every digest agrees with the log, in steps 3 to 4" in printed
    assert contents(finished) == before
    norm = float(re.search(r"\(all\) +(\S+)", printed)[1])
    assert norm == pytest.approx(read_metrics(finished)[-1]["grad_norm"], rel=1e-3)


def test_the_breakdown_is_that_of_transformers(finished):
    # In step 1 the policy is the reference and the sampler, so the loss is the plain gradient's.
    printed = replay(finished, 1, "--top", 100)
    assert "from the model" in printed
    assert "reading the kept samples" in printed
    model = AutoModelForCausalLM.from_pretrained(finished.parent / "model").double()
    samples = read_lines(finished / "rollouts/step-000001.jsonl")
    episodes = [row for row in read_lines(finished / "samples.jsonl") if row["step"] == 1]
    for sample, episode in zip(samples, episodes, strict=True):
        tokens = torch.tensor(sample["tokens"])
        logits = model(tokens[None]).logits[0, -sample["response_length"] - 1 : -1]
        kept, bounds = sample["rollout_top_p_token_ids"], sample["rollout_top_p_token_offsets"]
        masks = sample.get("loss_mask", [1] * sample["response_length"])
        trained = [at for at, mask in enumerate(masks) if mask]
        for at in trained:
            total = logits[at, kept[bounds[at] : bounds[at + 1]]].logsumexp(0)
            log_prob = logits[at, tokens[at - sample["response_length"]]] - total
            (-episode["advantage"] * log_prob / len(trained) / len(samples)).backward(
                retain_graph=True
            )
    for layer, module in enumerate(model.model.layers):
        expected = math.hypot(*(param.grad.norm() for param in module.parameters()))
        shown = float(re.search(rf"model\.layers\.{layer} +(\S+)", printed)[1])
        assert shown == pytest.approx(expected, rel=2e-3)
    rows = [line.split() for line in printed.split("\n\n")[2].splitlines()[2:]]
    losses = [float(row[4]) for row in rows]
    expected = [-episodes[int(row[0])]["advantage"] / len(samples) for row in rows]
    assert losses == pytest.approx(expected, rel=2e-3, abs=1e-6)
    assert len(rows) == len(samples)
    assert list(map(abs, losses)) == sorted(map(abs, losses), reverse=True)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("metrics", lambda rows: rows[0].update(reward=9.0), "the metric reward of step 1"),
        ("metrics", lambda rows: rows[1].update(eval_reward=9.0), "the evaluation of step 2"),
        ("metrics", lambda rows: rows.pop(1), "has step 3 where step 2 belongs"),
        ("metrics", lambda rows: rows.pop(), "ends at step 3, and a checkpoint has step 4"),
        ("samples", lambda rows: rows[8].update(response="w3"), "episode 2 of step 2"),
        ("samples", lambda rows: rows.pop(0), "the number of episodes of step 1"),
    ],
)
def test_an_edit_is_found_also_in_steps_that_are_not_made_again(out, name, change, message):
    rewrite(out / f"{name}.jsonl", change)
    printed = replay(out, 3, status=1)
    assert "the log was edited" in printed
    assert message in printed


def test_an_edit_is_found_without_the_list_of_starts(out):
    (out / "starts.json").unlink()
    assert "every digest agrees" in replay(out, 3)
    rewrite(out / "samples.jsonl", lambda rows: rows[0].update(reward=9.0))
    assert "episode 0 of step 1 is not what the run wrote" in replay(out, 3, status=1)


def test_a_chain_that_is_forged_anew_disagrees_with_the_checkpoint(out):
    from rl_megatron._run.chain import logged_steps

    rewrite(out / "metrics.jsonl", lambda rows: rows[0].update(reward=9.0))
    forged, previous = [], 0
    for log in logged_steps(out):
        forged.append(log.metrics | log.digests(previous))
        previous = forged[-1]["step_digest"]
    assert all(
        new["step_digest"] != old["step_digest"]
        for new, old in zip(forged, read_metrics(out), strict=True)
    )
    (out / "metrics.jsonl").write_text("".join(json.dumps(row) + "\r\n" for row in forged))
    assert "the checkpoint of step 2 holds another digest" in replay(out, 3, status=1)


def test_the_first_episode_sample_metric_or_tensor_that_differs_is_named(out, finished, tmp_path):
    (tmp_path / "task.py").write_text("def brevity(response):\n    return 7.0\n")
    other = settings(data__reward=f"{tmp_path}/task.py:brevity")
    printed = replay(out, 2, "--redraw", *other, status=1)
    assert "step 1 differs from the log, in the rewards: the reward of episode 0" in printed
    assert "the content of the reward task.py:brevity" in printed
    assert "stops here" in printed
    printed = replay(out, 3, *settings(optimizer__eps=1e-3), status=1)
    assert "in the update: the tensor policy.model.embed_tokens.weight" in printed
    assert "in the update: lr (and the tensor" in replay(out, 3, "--set=optimizer.lr=1", status=1)
    rewrite(out / "rollouts/step-000003.jsonl", lambda rows: rows[4].update(reward=5.0))
    assert "log-probabilities of sample 4" in replay(out, 3, status=1)


def test_a_moment_that_differs_from_the_checkpoint_is_named(out):
    (file,) = (out / "checkpoints/step-000002").glob("shard-*")
    content = bytearray(file.read_bytes())
    content[8 + int.from_bytes(content[:8], "little")] ^= 1
    file.write_bytes(content)
    assert "differs from its checkpoint, first in policy.exp_avg." in replay(out, 2, status=1)
    assert "the checkpoint is damaged" in replay(out, 3, status=2)


def test_a_run_that_was_resumed_with_other_settings_and_by_step(tmp_path):
    config = write_task(tmp_path)
    out = tmp_path / "out"
    (tmp_path / "growing.py").write_text(ALGORITHM)
    own = settings(algorithm__name=f"{tmp_path}/growing.py:Growing", save_rollouts=False)
    train(config, out, "--steps", 1, *settings(sampling__lag=2))
    changed = settings(optimizer__lr=0.05, temperature=0.8, sampling__dynamic=True)
    train(config, out, "--resume", "--steps", 2, *changed, *own)
    given = ("--config", config, "--rollouts", out / "rollouts/step-000001.jsonl")
    assert command("step", *given, "--out", out, "--resume")[0] == 0
    train(config, out, "--resume", "--steps", 6, *own, *settings(sampling__dynamic=True))
    assert "every digest agrees with the log, in steps 1 to 6" in replay(out, 6)


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        (settings(algorithm__name="ppo", lora__rank=2, algorithm__epochs=2), ("--pp", 2)),
        slow(
            settings(algorithm__name="dapo", dtype="bfloat16", sampling__overlong_tokens=1),
            ("--tp", 2),
        ),
    ],
    ids=["critic-lora", "dapo"],
)
def test_other_recipes(tmp_path, flags, layout):
    train(write_task(tmp_path), tmp_path / "out", "--steps", 2, *flags)
    printed = replay(tmp_path / "out", 2, "--redraw", *layout, ranks=2)
    assert ("the critic's gradient before clipping, in the largest of 2" in printed) == (
        "--pp" in layout
    )
    replay(tmp_path / "out", 2)


def test_pairs_are_replayed_and_ranked_by_the_slope_of_their_loss(tmp_path):
    write_task(tmp_path)
    pairs = [{"prompt": f"w3 w{at}", "chosen": " w4 w5", "rejected": " w6"} for at in range(5, 9)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (config := tmp_path / "dpo.toml").write_text(DPO)
    train(config, tmp_path / "out")
    replay(tmp_path / "out", 2, "--redraw")
    printed = replay(tmp_path / "out", 1, "--top", 100)
    header, *rows = (line.split() for line in printed.split("\n\n")[3].splitlines()[1:])
    # The policy is still the reference, so the slope is half of beta, over the two pairs.
    assert {abs(float(row[header.index("slope")])) for row in rows} == {0.025}


def test_a_run_that_began_from_another_goes_on_with_its_chain(out, finished, tmp_path):
    origin = out / "checkpoints/step-000002"
    train(finished.parent / "run.toml", tmp_path / "fork", "--resume", origin)
    assert read_metrics(tmp_path / "fork") == read_metrics(finished)[2:]
    assert f"from {origin}" in replay(tmp_path / "fork", 3)
    shutil.rmtree(out)
    assert f"began from {origin}, which is gone" in replay(tmp_path / "fork", 3, status=2)
    assert "has steps 3 to 4" in replay(tmp_path / "fork", 2, status=2)
    assert "it is not a run's folder" in replay(tmp_path, 1, status=2)


def test_a_run_that_was_not_exact_says_so_and_goes_on_past_a_difference(tmp_path):
    train(write_task(tmp_path), tmp_path / "out", "--steps", 2, "--no-exact")
    printed = replay(tmp_path / "out", 2)
    assert "step 1 was not exact" in printed
    assert "every episode and metric agrees" in printed
    printed = replay(tmp_path / "out", 2, "--set", "optimizer.lr=0.021", status=1)
    assert "first at step 1" in printed
    assert "(logged: " in printed
    assert "weigh most" in printed


def test_a_run_of_an_earlier_release_names_its_arithmetic(tmp_path):
    task = shutil.copytree(pathlib.Path(__file__).with_name("stored_run_v3"), tmp_path / "task")
    told = "the arithmetic's version was 1 and is "
    assert told in train(task / "run.toml", task / "out", "--resume")
    assert told not in train(
        task / "run.toml", task / "out", "--resume", "--steps", 4, *settings(keep_last=2)
    )
    assert told not in replay(task / "out", 4, "--redraw")
    _, printed, error = command("replay", task / "out", "--step", 2)
    assert told in printed, error
    assert "weigh most" in printed


def test_an_exact_run_with_servers_keeps_its_rollouts_and_replays_without_them(tmp_path):
    config = write_run(tmp_path)
    out = tmp_path / "out"
    with Server(tmp_path / "model") as server:
        flags = settings(sampling__engine="vllm", sampling__urls=[server.url], sampling__lag=1)
        printed = train(config, out, "--exact", *flags)
        assert "then `replay` it" in command("verify", config, *flags)[2]
    assert "exact covers the updates, and not the answers, which vllm draws" in printed
    assert "every digest agrees with the log, in steps 1 to 3" in replay(out, 3, "--tp", 2, ranks=2)
    assert "came from vllm, and cannot be drawn again" in replay(out, 3, "--redraw", status=2)
    (out / "rollouts/step-000002.jsonl").unlink()
    assert "has not kept rollouts/step-000002.jsonl" in replay(out, 3, status=2)
