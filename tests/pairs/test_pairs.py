"""Every pair of features works, or is refused up front and is in the manual's table."""

import functools
import re
import shutil

import pytest
import torch
from megatron_server import read_lines
from pair_draw import draw_cases, smallest_case, with_each_launcher, with_implied
from pair_features import FROM_FILES, MODELS, OTHER_REFUSALS, REFUSALS, refusals
from pair_jobs import run_command
from pair_runs import Runs, as_flags, is_repeatable
from workspace import ROOT

from rl_megatron._commands.digests import digest_run

DRAWN, REFUSED = draw_cases(seed=0)
DRAWN += with_each_launcher(DRAWN)
CASES = {f"{at:03}-{case.family}": case for at, case in enumerate(DRAWN)}
# How far a replay on one rank may be from a run that is not exact, in its gradient's norm.
ROUNDING = {"float32": 2e-3, "bfloat16": 0.1}
SAMPLER_GAP = {"float32": 1e-4, "bfloat16": 0.1}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="module")
def made(request, runs):
    """The names of the selected cases, whose runs are all made at once to share their jobs."""
    if 0 < torch.cuda.device_count() < 8:
        pytest.skip("needs 8 GPUs, or none")
    calls = (getattr(item, "callspec", None) for item in request.session.items)
    names = [call.params["pair_case"] for call in calls if call and "pair_case" in call.params]
    runs.make({name: CASES[name] for name in names})
    return names


def check_case(runs, name):
    case = CASES[name]
    features = case.features
    folder = runs.root / name
    results = runs.results(name)
    is_exact = "exact" in features
    dtype = "bfloat16" if "bfloat16" in features else "float32"
    for command, result in results.items():
        may_differ = command == "replay" and not is_exact and not result.has_failed
        assert result.status == 0 or may_differ, (command, result.printed, result.error)
        assert "Warning: " not in result.printed + result.error
    steps = read_lines(folder / "spread/metrics.jsonl")
    assert any(row.get("grad_norm", 0) > 0 for row in steps)
    assert ("restart 1 of 1" in results["train"].printed) == ("restart" in features)
    if not features & {"own generator", *FROM_FILES}:
        assert steps[0]["sampler_gap"] <= (0 if is_repeatable(case) else SAMPLER_GAP[dtype])
    if is_repeatable(case):
        one, other = digest_run(folder / "alone"), digest_run(folder / "spread")
        assert [key for key in one | other if one.get(key) != other.get(key)][:5] == []
    elif not is_exact:
        again = float(re.search(r"step \d+: .*grad_norm (\S+)", results["replay"].printed)[1])
        assert again == pytest.approx(steps[-1]["grad_norm"], rel=ROUNDING[dtype], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("pair_case", CASES)
def test_a_run_works_and_has_the_bits_that_it_has_on_one_rank(runs, made, pair_case):
    print(", ".join(sorted(CASES[pair_case].features)))
    check_case(runs, pair_case)


# A metric that is above this value in some step, if the feature has had an effect.
SIGNS = {
    "speculation": ("drafts_kept", 0),
    "partial rollouts": ("staleness_max", 0),
    "dynamic sampling": ("passed_over", 0),
    "skip_solved": ("rested_prompts", 0),
    "environment": ("turns", 1),
    "tools": ("turns", 1),
    "mcp tools": ("turns", 1),
    "parallel agent": ("turns", 1),
    "sequential agent": ("turns", 1),
}


def shares_at_work(runs, names):
    @functools.cache
    def steps(name):
        rows = read_lines(runs.root / name / "spread/metrics.jsonl")
        size = runs.settings(CASES[name])["sampling.prompts_per_step"]
        return [row | {"passed_over": row.get("drawn_prompts", 0) - size} for row in rows]

    shares = {}
    for feature, (metric, least) in SIGNS.items():
        own = [x for x in names if feature in CASES[x].features]
        own = [x for x in own if not CASES[x].features & {"no family", *FROM_FILES}]
        seen = [any((row.get(metric) or 0) > least for row in steps(x)) for x in own]
        shares[feature] = sum(seen) / max(1, len(seen))
    return shares


@pytest.mark.slow
def test_features_that_wait_for_luck_were_at_work_in_half_of_their_runs(runs, made):
    if len(made) < len(CASES):
        pytest.skip("needs all the runs")
    assert {x: share for x, share in shares_at_work(runs, made).items() if share < 1 / 2} == {}


def wrongly_refused(runs, pairs):
    faults = []
    for pair in pairs:
        case = smallest_case(pair)
        status, _, error = run_command(*runs.train(case, out := runs.root / "refused"))
        if status != 2 or out.exists() or not any(x in error for x in refusals(case.features)):
            faults.append((pair, status, error))
            shutil.rmtree(out, ignore_errors=True)
    return faults


def one_for_each_message():
    return list({min(refusals(with_implied(pair))): pair for pair in REFUSED[::-1]}.values())


@pytest.mark.parametrize(
    "pairs",
    [one_for_each_message(), pytest.param(REFUSED, marks=pytest.mark.slow)],
    ids=["some", "all"],
)
def test_the_other_pairs_are_refused_before_the_run_starts(runs, pairs):
    assert wrongly_refused(runs, pairs) == []


@pytest.mark.parametrize(("message", "command", "features", "changes"), OTHER_REFUSALS)
def test_so_are_the_pairs_that_no_draw_makes(runs, message, command, features, changes):
    out = runs.root / "refused"
    flags = as_flags(runs.settings(smallest_case(features)) | changes | {"out": str(out)})
    status, _, error = run_command(*command.split(), runs.root / "run.toml", *flags)
    assert (status, message in error, out.exists()) == (2, True, False), error


def test_no_pair_is_left_out_without_a_refusal_and_every_family_has_a_run():
    assert [pair for pair in REFUSED if not refusals(with_implied(pair))] == []
    assert {case.family for case in DRAWN} == {x for each in MODELS.values() for x in each}


def test_the_manuals_table_has_every_refusal_and_no_other():
    rows = re.findall(r'^\|.*\| "(.+?)" \|', (ROOT / "docs/refusals.md").read_text(), re.MULTILINE)
    assert set(rows) == {*REFUSALS, *(message for message, *_ in OTHER_REFUSALS)}
