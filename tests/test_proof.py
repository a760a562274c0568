"""A run depends on its seed, data and settings, and on nothing else: with all features at once."""

import contextlib
import io
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time

import megatron_hybrids
import megatron_published
import proof
import pytest
import torch
from workspace import ROOT

from rl_megatron._commands.digests import digest_run
from rl_megatron._config import PRESETS, Layout
from rl_megatron.cli import main
from rl_testing import RankError, run_ranks

PRELOAD = ("rl_megatron._commands.preload", "torch.utils.tensorboard")
BACKEND = "nccl" if torch.cuda.is_available() else "gloo"


def on_ranks(ranks, commands, before=lambda: None):
    """Each command's status and error text, from one job."""

    def run():
        before()
        found = []
        for command in commands:
            with contextlib.redirect_stderr(error := io.StringIO()):
                found.append((main(list(map(str, command))), error.getvalue()))
        return found

    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs, or none")
    return run_ranks(run, ranks, backend=BACKEND, preload=PRELOAD, timeout=1800)[0]


def differences(one, other):
    one, other = digest_run(one), digest_run(other)
    return [key for key in one | other if one.get(key) != other.get(key)]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_killed_and_reshaped_run_ends_with_the_bits_of_an_unbroken_one(tmp_path):
    model = proof.write_model(tmp_path / "model", "qwen3_moe", **proof.MIXTURE)
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    train = ["train", proof.CONFIG, "--model", model, "--resume", "--out"]

    def kill_soon():
        def watch():
            while not proof.has_work_to_lose(broken):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

        threading.Thread(target=watch, daemon=True).start()

    assert on_ranks(1, [[*train, unbroken]])[0][0] == 0
    with pytest.raises(RankError, match="SIGKILL"):
        on_ranks(4, [[*train, broken, *proof.FIRST_LAYOUT]], kill_soon)
    assert len(read_lines(broken / "metrics.jsonl")) < 6
    assert on_ranks(4, [[*train, broken, *proof.SECOND_LAYOUT]])[0][0] == 0
    assert differences(unbroken, broken) == []

    # Each feature was at work.
    steps = read_lines(unbroken / "metrics.jsonl")
    assert [row["lag"] for row in steps] == [0, 1, 1, 1, 1, 1]
    assert all(row["turns"] > 1 and row["tokens_saved"] > 0 < row["grad_norm"] for row in steps)
    assert all(row["expert_load"] > 1 and row["reference_kl"] > 0 for row in steps[1:])
    assert any(row["drawn_prompts"] > 3 for row in steps)
    assert steps[0]["sampler_gap"] == 0 < steps[1]["sampler_gap"]


@pytest.mark.parametrize(
    ("flag", "status", "verdict"),
    [
        ("--exact", 0, "every layout gave the same bits"),
        pytest.param("--no-exact", 1, "the layouts disagree", marks=pytest.mark.slow),
    ],
)
def test_verify_compares_whole_runs(tmp_path, capsys, flag, status, verdict):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs 2 GPUs, or none")
    model = proof.write_model(tmp_path / "model", "qwen3_moe", **proof.MIXTURE)
    flags = ["--model", str(model), "--steps", "2", "--layouts", "dp=1", "tp=2,ep=2", flag]
    assert main(["verify", str(proof.CONFIG), *flags]) == status
    *runs, last = capsys.readouterr().out.splitlines()
    assert [line.split("  ")[0] for line in runs] == ["dp=1", "tp=2,ep=2", "tp=2,ep=2, then dp=1"]
    assert last == verdict
    assert ("(step 1)" in runs[1]) == bool(status)


@pytest.mark.slow
def test_make_proof_shows_it(tmp_path):
    command = [sys.executable, ROOT / "tools" / "proof.py", "--out", tmp_path]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "killed with SIGKILL" in printed
    assert printed.endswith("every run gave the same bits\n")
    assert "resumed from" in (tmp_path / "broken.log").read_text()


EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16}
MIXTURES = {"qwen3_moe": proof.MIXTURE, "mixtral": EXPERTS, "granitemoe": EXPERTS}
WINDOWS = dict.fromkeys(["mistral", "gemma3_text", "phi3"], {"sliding_window": 6})  # noqa: RUF024
# These take the shapes of the game's model. The others come from their own tests, with its words.
LLAMA_LIKE = [*MIXTURES, *WINDOWS, "llama", "qwen2", "qwen3", "granite", "olmo2", "smollm3"]
BUILDERS = dict.fromkeys(megatron_hybrids.HYBRIDS, megatron_hybrids.make_hybrid)
BUILDERS |= dict.fromkeys(megatron_published.PUBLISHED, megatron_published.make_published)
WITH_EXPERTS = {*MIXTURES, *megatron_hybrids.WITH_EXPERTS, *megatron_published.MIXTURES}
LAYOUTS = {
    "dp": {"dp": 2, "distributed_optimizer": True},
    "tp": {"tp": 2},  # above the one key-value head
    "cp": {"cp": 2, "max_tokens": 16},
    "pp": {"pp": 2, "recompute": True},
    "ep": {"dp": 2, "ep": 2},
}
CHOICES = {
    "family": sorted([*LLAMA_LIKE, *BUILDERS]),
    "algorithm": list(PRESETS),
    "dtype": ["float32", "bfloat16"],
    "lora": [False, True],
    "turns": [False, True],
    "lag": [0, 1],
    "partial": [False, True],
    "layout": list(LAYOUTS),
}


def refusal(case):
    """As docs/exact.md lists them."""
    if case.get("layout") == "ep" and case.get("family", "mixtral") not in WITH_EXPERTS:
        return "has no experts"
    return None


def pairs_of(case):
    return set(itertools.combinations(case.items(), 2))


def draw_cases(seed):
    """Every pair of choices is in a case that runs, or else in one that is refused for it."""
    draw, cases = random.Random(seed), []
    every = [(name, value) for name, values in CHOICES.items() for value in values]
    missing = [pair for pair in itertools.combinations(every, 2) if pair[0][0] != pair[1][0]]
    while missing:
        needed, wanted = dict(missing[0]), set(missing)
        drawn = ({k: draw.choice(v) for k, v in CHOICES.items()} | needed for _ in range(60))
        fitting = (case for case in drawn if refusal(case) == refusal(needed))
        cases.append(max(fitting, key=lambda case: len(pairs_of(case) & wanted)))
        covered = {missing[0]} if refusal(needed) else pairs_of(cases[-1])
        missing = [pair for pair in missing if pair not in covered]
    return cases


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for family in LLAMA_LIKE:
        shape = {"num_key_value_heads": 1} | MIXTURES.get(family, {}) | WINDOWS.get(family, {})
        proof.write_model(folder / family, family, **shape)
    for family, build in BUILDERS.items():
        build(folder / family, family)
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            shutil.copy(folder / "llama" / name, folder / family)
    (folder / "rewards.py").write_text(
        "def spread(response):\n    return sum(response.encode()) % 7\n"
    )
    pairs, labelled = [], []
    for row in read_lines(proof.CONFIG.with_name("prompts.jsonl")):
        prompt, right = row["prompt"], row["label"]
        pairs.append({"prompt": prompt, "chosen": right, "rejected": f"after {9 - int(right)}"})
        labelled.append({"prompt": prompt, "completion": right, "label": int(right) % 2 == 0})
    for name, rows in {"dpo": pairs, "reward_model": pairs, "kto": labelled}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "run.toml").write_text(
        "steps = 2\nexact = true\nexact_chunk = 4\noptimizer.lr = 1e-3\n"
        f"data.prompts = '{proof.CONFIG.with_name('prompts.jsonl')}'\n"
        "data.reward = 'rewards.py:spread'\n"
        "sampling = { prompts_per_step = 2, group_size = 3, max_new_tokens = 2, max_turns = 2 }\n"
    )
    return folder


def command_for(case, folder, out, layout):
    settings = {f"layout.{key}": value for key, value in layout.items()}
    settings |= {"dtype": case["dtype"], "sampling.lag": case["lag"]}
    if case["lora"]:
        settings["lora.rank"] = 2
    if case["partial"]:
        settings["sampling.round_tokens"] = 1
    if case["turns"]:
        settings["data.env"] = f"{proof.CONFIG.with_name('guess.py')}:Guess"
    if (rows := folder / f"{case['algorithm']}.jsonl").exists():
        settings["data.prompts"] = str(rows)
    if case["algorithm"] == "distill":
        teachers = ("llama", "qwen2") if case["family"] in LLAMA_LIKE else ("glm4_moe", "gemma3")
        settings["teacher_model"] = str(folder / teachers[teachers[0] == case["family"]])
    flags = [x for key, value in settings.items() for x in ("--set", f"{key}={json.dumps(value)}")]
    flags += ["--model", folder / case["family"], "--algorithm", case["algorithm"]]
    return ["train", folder / "run.toml", "--out", out, *flags]


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_pair_of_features_gives_equal_digests_or_is_refused_up_front(folder, tmp_path, name):
    cases = [case for case in draw_cases(seed=0) if case["layout"] == name]
    spread = [
        command_for(x, folder, tmp_path / f"{at}", LAYOUTS[name]) for at, x in enumerate(cases)
    ]
    results = on_ranks(Layout(**LAYOUTS[name]).world_size, spread)
    ran = {at: case for at, case in enumerate(cases) if not refusal(case)}
    on_ranks(
        1, [command_for(case, folder, tmp_path / f"{at}-alone", {}) for at, case in ran.items()]
    )
    for at, (case, (status, error)) in enumerate(zip(cases, results, strict=True)):
        if cause := refusal(case):
            assert (status, cause in error, (tmp_path / f"{at}").exists()) == (2, True, False), case
            continue
        assert status == 0, (case, error)
        assert differences(tmp_path / f"{at}", tmp_path / f"{at}-alone") == [], case
        assert any(row["grad_norm"] > 0 for row in read_lines(tmp_path / f"{at}/metrics.jsonl")), (
            case
        )
