import json
import math
import sys

import matplotlib.image
import numpy as np
import pytest

from rl_megatron._commands.plot import draw_runs, plot_runs
from rl_megatron._errors import InputError
from rl_megatron._logs.curves import read_curves

STEPS = [
    {"step": 1, "reward": 0.1, "loss": 2.0, "kl": None, "balance": 1, "eval_reward_before": 0.2},
    {"step": 2, "reward": 0.3, "loss": None, "kl": None, "balance": 1},
    {"step": 3, "reward": 0.5, "loss": 1.0, "kl": None, "balance": 1, "eval_reward": 0.6},
]


def write_run(folder, rows=STEPS, tail=""):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + tail)
    return folder


def panels(figure):
    return {
        axes.get_title("left"): [line.get_xydata().tolist() for line in axes.lines]
        for axes in figure.axes
    }


def test_each_metric_with_values_gets_a_panel(tmp_path):
    assert panels(draw_runs([write_run(tmp_path)])) == {
        "Held-out reward": [[[0, 0.2], [3, 0.6]]],
        "Training reward": [[[1, 0.1], [2, 0.3], [3, 0.5]]],
        "Loss": [[[1, 2.0], [3, 1.0]]],
    }


def test_sources_share_a_panel_and_keep_their_names(tmp_path):
    row = {"step": 1, "source/GSM-8K/reward": 0.1, "source/gsm_8k/reward": 0.2, "eval_reward/a": 1}
    run = write_run(tmp_path, [row | {"source/GSM-8K/reward/reward": 9}])  # a reward's part
    for figure in (draw_runs([run]), draw_runs([run], ["source/*/reward"])):
        assert panels(figure) == {"Training reward by source": [[[1, 0.1]], [[1, 0.2]]]}
        legend = figure.axes[0].get_legend()
        assert [text.get_text() for text in legend.get_texts()] == ["GSM-8K", "gsm_8k"]


def test_escape_codes_in_a_runs_name_are_shown_escaped(tmp_path):
    [legend] = draw_runs([write_run(tmp_path / "a\x1b[2Jb")]).legends
    assert [text.get_text() for text in legend.get_texts()] == [r"a\x1b[2Jb"]


def test_any_evaluation_before_the_first_step_is_drawn_at_step_0(tmp_path):
    row = {"step": 1, "eval_loss_before": 3, "eval_reward_before/a": 0.1, "eval_reward/a": 0.2}
    curves = read_curves(write_run(tmp_path, [row]) / "metrics.jsonl")
    assert curves == {"eval_loss": {0: 3}, "eval_reward/a": {0: 0.1, 1: 0.2}}


def test_runs_keep_their_colour_and_are_told_apart(tmp_path):
    grpo = write_run(tmp_path / "grpo" / "seed0")
    ppo = write_run(tmp_path / "ppo" / "seed0", [{"step": 1, "reward": 0, "value_loss": 3}])
    figure = draw_runs([grpo, ppo / "metrics.jsonl"], ["reward", "Value-Loss", "balance"])
    [legend] = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["grpo/seed0", "ppo/seed0"]
    first, second = (line.get_color() for line in legend.get_lines())
    assert first != second
    colours = [[line.get_color() for line in axes.lines] for axes in figure.axes]
    assert colours == [[first, second], [second], [first]]


def test_a_long_curve_has_a_moving_mean_that_skips_gaps(tmp_path):
    rows = [{"step": n, "loss": math.inf if n == 50 else n % 5} for n in range(1, 101)]
    raw, mean = np.array(panels(draw_runs([write_run(tmp_path, rows)]))["Loss"])[:, :, 1]
    assert np.isnan(raw).nonzero()[0].tolist() == [49]
    assert mean[[0, 20, 49]].tolist() == [2, 2, 2.5]


@pytest.mark.parametrize(
    ("tail", "last"),
    [
        ('{"step": 4, "rew', {3: 0.5}),
        ('{"step": 4, "reward": 0.7}', {3: 0.5, 4: 0.7}),
        ('{"step": 3, "reward": 0.9}\n', {3: 0.9}),
    ],
)
def test_a_live_or_resumed_run(tmp_path, tail, last):
    curves = read_curves(write_run(tmp_path, tail=tail) / "metrics.jsonl")
    assert curves["reward"] == {1: 0.1, 2: 0.3, **last}


def test_the_picture_is_written(tmp_path):
    out = tmp_path / "new" / "curves.png"
    plot_runs([write_run(tmp_path / "_run $^$")], out, ["reward"])
    red, _, blue, _ = matplotlib.image.imread(out).transpose(2, 0, 1)
    assert (blue - red > 0.4).sum() > 500


@pytest.mark.parametrize(
    ("rows", "tail", "metrics", "message"),
    [
        ([], '{"st', None, "no finished step yet"),
        (STEPS, '{"step": 4\n{"step": 5}\n', None, r"metrics\.jsonl:4: not valid JSON"),
        ([{"loss": 1}], "", None, ":1: step must be a number"),
        ([{"step": 1, "loss": "1,5"}], "", None, ":1: loss must be a number"),
        (STEPS, "", ["rewards"], "did you mean 'reward'"),
        (STEPS, "", ["kl"], "no run has values of 'kl'"),
    ],
)
def test_a_bad_run_leaves_the_old_picture(tmp_path, rows, tail, metrics, message):
    out = tmp_path / "curves.png"
    out.write_text("old")
    with pytest.raises(InputError, match=message):
        plot_runs([write_run(tmp_path, rows, tail)], out, metrics)
    assert out.read_text() == "old"


def test_bad_arguments(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"metrics\.jsonl: cannot read the file"):
        plot_runs([tmp_path], tmp_path / "a.png")
    run = write_run(tmp_path)
    with pytest.raises(InputError, match="must end in one of 'png'"):
        plot_runs([run], run / "metrics.jsonl")
    with pytest.raises(InputError, match="cannot write the picture"):
        plot_runs([run], run / "metrics.jsonl" / "a.png", ["loss"])
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(InputError, match="`plot` extra"):
        plot_runs([run], tmp_path / "a.png")


def test_the_default_panels_are_what_moved_and_any_standing_fault(tmp_path):
    still = {"reward": 1, "truncated": 1, "tool_errors": 0, "turns": 2, "clip_fraction": 0}
    rows = [
        {"step": n, "response_length": n, "equal_groups": n / 4, "loss": n * 1e-8} | still
        for n in (1, 2)
    ]
    assert list(panels(draw_runs([write_run(tmp_path, rows)]))) == [
        "Training reward",
        "Sampled tokens",
        "Cut off",
        "Groups with equal rewards",
    ]
