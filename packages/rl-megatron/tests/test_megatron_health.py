"""What the console says of a run that goes wrong, and of one that does not."""

import json

import pytest

from rl_megatron import Data, RunConfig
from rl_megatron._logs.console import Console
from rl_megatron._logs.health import Health

SOUND = {
    "reward": 0.5,
    "entropy": 1.0,
    "truncated": 0.1,
    "equal_groups": 0.2,
    "identical_groups": 0.0,
    "sampler_gap": 1e-5,
    "lr": 1e-5,
    "skipped": 0,
    "trained_tokens": 9,
    "update_seconds": 1.0,
}
NO_SIGNAL = {"equal_groups": 1, "zero_advantages": 1}


def console(folder=None, tools=None, **settings):
    data = Data(prompts="unused", tools=tools)
    return Console(RunConfig(model="m", out="o", steps=9, data=data, **settings), folder)


def episode(response, reward, group=0, **more):
    row = {"group_index": group, "prompt": f"question {group}", "response": response}
    return row | {"reward": reward} | more


def printed(capsys, shown, *changes, first=1, episodes=()):
    for step, change in enumerate(changes, first):
        shown.log(SOUND | {"step": step} | change, episodes)
    shown.close()
    return capsys.readouterr().out.splitlines()


def warnings(lines):
    return [line for line in lines if "warning" in line]


@pytest.mark.parametrize(
    ("change", "step", "text"),
    [
        ({"entropy": 0.01}, 5, "entropy has collapsed from 1.000 to 0.010"),
        ({"identical_groups": 1}, 5, "in 100% of groups all answers are the same text"),
        ({"truncated": 1, "reward": 1}, 5, "100% of answers are cut off"),
        ({"sampler_gap": 0.5}, 3, "sampler_gap has jumped from 1e-05 to 0.5"),
    ],
)
def test_a_sign_is_told_when_it_starts_and_again_at_the_end(capsys, change, step, text):
    started, closing = warnings(printed(capsys, console(), {}, {}, *[change] * 4))
    assert started.startswith(f"step {step}: warning: {text}")
    assert closing.startswith(f"warning, from step {step} to ")
    assert text in closing


def test_a_policy_that_grows_sure_as_it_solves_the_task_has_not_collapsed(capsys):
    steps = [(0.05, 1.26), (0.8, 0.1), (0.86, 0.08), (0.92, 0.03)]  # from the tutorial's run
    changes = [{"reward": reward, "entropy": entropy} for reward, entropy in steps]
    assert warnings(printed(capsys, console(), *changes)) == []


@pytest.mark.parametrize(("calls", "cause"), [(0, "makes none"), (2, "malformed or failed")])
def test_a_full_reward_without_a_working_call_is_told(capsys, calls, cause):
    cheat = {"reward": 1, "tool_calls": calls, "tool_errors": calls}
    honest = {"tool_calls": 1, "tool_errors": 0.5}
    started, closing = warnings(printed(capsys, console(tools="t.py"), cheat, cheat, honest))
    assert started.startswith("step 1: warning: no tool call has worked")
    assert cause in started
    assert closing.startswith("warning, from step 1 to step 2: no tool call")


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"reward": 1, "entropy": 0.01, "identical_groups": 1},  # solved
        {"reward": 0} | NO_SIGNAL,  # too hard
        {"lr": 0, "entropy": 0},  # the policy took no step
        {"lag": 1, "sampler_gap": 0.5},  # off-policy by design
        {"sampler_gap": 1e-3},  # rounding
        {"tool_calls": 0, "tool_errors": 0},  # an environment, with no tools
    ],
)
def test_a_sound_run_gets_no_warning(capsys, change):
    assert warnings(printed(capsys, console(), {}, *[change] * 5)) == []


def test_a_part_of_the_reward_does_not_pass_for_a_solved_task(capsys):
    steps = {"best_reward": 2}, *[{"reward": 1, "entropy": 0.01}] * 3
    assert warnings(printed(capsys, console(), *steps))


def test_a_first_entropy_that_is_not_finite_does_not_hide_a_collapse(capsys):
    steps = {"entropy": float("nan")}, {}, *[{"entropy": 0.01}] * 3
    assert "from 1.000 to 0.010" in warnings(printed(capsys, console(), *steps))[0]


def test_a_gap_that_stays_is_told_as_lasting(capsys):
    closing = warnings(printed(capsys, console(), {}, *[{"sampler_gap": 0.5}] * 5))[-1]
    assert closing.startswith("warning, from step 2 to the end: sampler_gap")


def test_a_sign_that_comes_and_goes_has_its_steps_counted(capsys):
    steps = [{"sampler_gap": gap} for gap in (0, 0.5, 0, 0, 0.5, 0)]
    closing = warnings(printed(capsys, console(), *steps))[-1]
    assert closing.startswith("warning, from step 2 to step 5, in 2 of those steps: ")


def test_a_source_that_fails_alone_is_named():
    health = Health(
        {"data.tools": "t", "data.sources.a.env": "e", "data.sources.a.max_new_tokens": 7}
    )
    row = SOUND | {"step": 1, "tool_calls": 1, "tool_errors": 0.5}
    for name, truncated in (("a", 1), ("a/part", 1), ("b", 0)):
        own = {"truncated": truncated, "tool_calls": 0, "tool_errors": 0}
        row |= {f"source/{name}/{metric}": value for metric, value in own.items()}
    assert health.observe(row) == health.observe(row | {"step": 2}) == []  # it may be chance
    cut_off, no_call = health.observe(row | {"step": 3})
    assert cut_off.startswith("in the source 'a', 100% of answers are cut off at data.sources.a.")
    assert no_call.startswith("in the source 'b', no tool call has worked")


def test_sources_have_their_rewards_and_their_names_on_the_console(capsys):
    change = {"source/maths/reward": 0.25, "source/ga\x1bmes/reward": 1}
    lines = printed(capsys, console(), change, episodes=[episode("a", 1, source="maths")])
    assert lines[1:] == [
        r"step 1: reward by source: ga\x1bmes 1.000, maths 0.250",
        "    [maths] 'question 0' -> 'a' (reward 1)",
    ]


def test_a_prompts_worked_example_is_not_shown_as_the_models_answer(capsys):
    texts = ("user", "1+1?"), ("assistant", "2"), ("user", "2+2?"), ("assistant", "5")
    messages = [{"role": role, "content": text} for role, text in texts]
    row = episode("5", 0, turns=1, messages=messages) | {"prompt": messages[:3]}
    assert printed(capsys, console(), {}, episodes=[row])[1] == "    '2+2?' -> '5' (reward 0)"


def test_any_gap_is_a_jump_in_an_exact_run(capsys):
    assert warnings(printed(capsys, console(exact=True), {"sampler_gap": 0}, {"sampler_gap": 1e-7}))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"reward": 0}, "too hard"),
        ({"reward": 1}, "too easy"),
        ({"reward": 0.5, "best_reward": 1}, "some prompts are always solved"),
        ({"reward": 0, "identical_groups": 1}, "stopped exploring"),
    ],
)
def test_a_step_with_no_signal_says_why(capsys, change, why):
    assert why in printed(capsys, console(), NO_SIGNAL | change)[1]


def test_the_best_and_the_worst_episode_are_shown_as_text(capsys):
    episodes = [episode("so so", 0.5), episode("\x1b[2Jbad", 0, 1, truncated=True)]
    episodes += [episode("x" * 99 + " good", 1, 2), episode("unscored", None, 3)]
    assert printed(capsys, console(), {}, episodes=episodes)[1:] == [
        f"    best:  'question 2' -> '{'x' * 32} ... {'x' * 28} good' (reward 1)",
        r"    worst: 'question 1' -> '\x1b[2Jbad' (reward 0, cut off)",
    ]


def test_the_summary_covers_the_steps_before_a_resume(capsys, tmp_path):
    rows = [SOUND | {"step": 1, "truncated": 1}, SOUND | {"step": 2, "truncated": 0}]
    rows.insert(0, {"note": "a line of the user's"})
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    held_out = [episode("first", 0, step=0), episode("later", 0, step=2)]
    (tmp_path / "eval_samples.jsonl").write_text("".join(json.dumps(r) + "\n" for r in held_out))
    resumed = console(tmp_path)
    resumed.log_held_out(3, {}, [episode("last", 1, step=3)])
    lines = printed(capsys, resumed, {}, first=3)
    assert lines[1:5] == [
        "held-out answers, before and after:",
        "    'question 0'",
        "        step 0: 'first' (reward 0)",
        "        step 3: 'last' (reward 1)",
    ]
    (closing,) = lines[5:]
    assert closing.startswith("warning, from step 1 to step 1: 100% of answers are cut off")
