import json
import subprocess
import sys

import pytest

from rl_dpsched import CostModel, Layout, Plan, plan
from rl_dpsched._cli import main

CONFIG = {
    "hidden_size": 8,
    "num_hidden_layers": 2.0,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "vocab_size": 10,
}


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Run the command on a file with these contents; return its output or its error."""
    monkeypatch.chdir(tmp_path)

    def run(contents, flags="", status=0):
        data = contents.encode() if isinstance(contents, str) else contents
        (tmp_path / "samples").write_bytes(data)
        assert main(["plan", "samples", *flags.split()]) == status
        return capsys.readouterr()[1 if status else 0]

    return run


def saved(tmp_path):
    return Plan.from_json((tmp_path / "plan.json").read_text())


@pytest.mark.parametrize(
    "contents",
    [
        "3\n1200\n5\n",
        "\ufeff# lengths\r\n3\r\n\r\n1200 \r\n5",
        "3\n1200\n5\n".encode("utf-16"),
        "3\n1200\n5\n".encode("utf-32"),
        "3, 1200, 5",
        "3,1200,5",
        '3\n"1,200"\n5\n',
        "3\n1\xa0200\n5\n",
        "note,length\n\u3001,3\nb,1200\nc,5\n".encode("shift_jis"),
        "note,length\na,3\nb,1\u2019200\nc,5\n",
        "3.000000000000000000e+00\n1.200000000000000000e+03\n5.000000000000000000e+00\n",
        "[3, 1200.0, 5]",
        '// run 4\n{"total_lengths": [3, 1200, 5]}\n',
        '{"samples": [{"tokens": [7, 8, 9]}, {"length": 1200}, {"num_tokens": "5"}]}',
        '{"input_ids": [7, 8, 9], "rollout_id": null}\n{"total_length": 1200}\n\n5\n',
        'prompt,length\n"a,\nb",3\nc,"1,200"\nd,5.0\n,\n',
        "Sample length report\n\nNote;Total Length\ncafé;3\nb;1 200\nc;5\n".encode("cp1252"),
        "id\tlength\n1\t3\n2\t1200\nid\tlength\n3\t5\n",
        "id  length\n1   3\n2   1200\n3   5\n",
        'tokens,length\n"[7, 8, 9]",\n,1200\n,5\n',
    ],
)
def test_the_same_lengths_in_any_form(run, tmp_path, contents):
    run(contents, "--dp 1 --max-tokens 2000 --out plan.json")
    assert (saved(tmp_path).lengths, saved(tmp_path).rollouts) == ((3, 1200, 5), (0, 1, 2))


@pytest.mark.parametrize(
    "contents",
    [
        '{"n": 3, "rollout_id": 1}\n{"n": 4}\n{"n": 5, "rollout_id": "1"}\n',
        '{"n": [3, 4, 5], "rollout_ids": ["b", "a", "b"]}',
        "Rollout ID,n\n1,3\n,4\n1,5\n",
    ],
)
def test_rollout_ids_and_a_named_field(run, tmp_path, contents):
    run(contents, "--length-field n --dp 1 --max-tokens 9 --out plan.json")
    assert (saved(tmp_path).lengths, saved(tmp_path).rollouts) == ((3, 4, 5), (0, 1, 0))


@pytest.mark.parametrize(
    ("contents", "flags", "message"),
    [
        ("", "", "has no samples"),
        ("3\n0\n", "", "line 2: '0' is not a length"),
        ("length\n1.200\n", "", "line 2: '1.200' is not a length"),
        ("length\n1,200\n", "", "line 2 has more cells"),
        ("1,200\n3,400\n", "", "line 1 is not one length"),
        ("1,200\n", "", "the comma in 1,200"),
        ("512, 1,200, 64", "", "the comma in 1,200"),
        ("length\n1\xa0200\n".encode("cp1252"), "", "line 2: '1\\udca0200' is not a length"),
        ("1,048,576", "", "the comma in 1,048,576"),
        ("id,length\na,3\nTotal,3\n", "", "line 3 looks like a row of totals"),
        ('length,tokens\n9,"[1, ..., 9]"\n', "", "is not a length"),
        ('{"length": 3}\n{"length": ', "", "line 2 is not valid JSON"),
        ('{"input": "2+2", "output": "4"}', "", "Text must be tokenized first"),
        ('{"lengths": [3, 4], "rollout_ids": [0]}', "", "one rollout id for each"),
        (b"PK\x03\x04\x00\x00", "", "is not UTF-8 text"),
        ("3", "--gpus 6 --cp 4", "--gpus 6 is not a multiple"),
        ("3", "--global-batch-size 2", "there are 1 rollouts"),
        ("3", "--model nowhere", "nowhere"),
        ("3", "--out plan.json", "--out saves one layout"),
        ("3", "--dp 1 --max-tokens 9 --out samples", "would overwrite the input"),
        ("3", "--plot nowhere/ranks.png", "no folder nowhere"),
        ("3", "--plot ranks.doc", "must end in .png"),
    ],
)
def test_errors_name_the_cause(run, contents, flags, message):
    assert message in run(contents, flags, status=2)


def test_a_file_over_the_limit_is_refused_unread(tmp_path, capsys):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(4 * 2**30 + 1)
    assert main(["plan", str(tmp_path / "huge")]) == 2
    assert "over the limit of 4 GiB" in capsys.readouterr().err


def test_the_waste_of_padding(run):
    report = json.loads(run("9 7 2 2", "--dp 1 --max-tokens 18 --pad-to longest --json"))
    assert report["layouts"][0]["padding"] == pytest.approx(2 / 22)


def test_the_waste_of_a_known_layout(run):
    report = json.loads(
        run("7 7 7 1", "--gpus 8 --cp 2 --pp 2 --max-tokens 4 --global-batch-size 3 --json")
    )
    assert (report["steps"], report["leftover_samples"]) == (1, 1)
    # The ranks hold 16 and 8 padded tokens, and the pipeline adds one more micro-batch of 8.
    assert report["layouts"] == [
        pytest.approx(
            {
                **{"dp": 2, "cp": 2, "tp": 1, "max_tokens": 4, "micro_batches": 2},
                **{"peak_tokens": 4, "over_cap": 0, "fill": 24 / 32, "balance": 16 / 12},
                **{"padding": 3 / 24, "idle": 4 / 16, "bubble": 8 / 24, "waste": 1 - 21 / 48},
            }
        )
    ]


def test_the_default_table_tries_caps_that_fit_the_longest_sample(run):
    rows = [line.split() for line in run("3000 100 50").splitlines()[-9:]]
    assert [row[:4] for row in rows[::3]] == [
        ["8", "1", "1", "3072"],
        ["4", "2", "1", "2048"],
        ["2", "4", "1", "1024"],
    ]
    assert {row[6] for row in rows} == {"0"}


def test_the_saved_plan_is_the_librarys(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), encoding="utf-8-sig")
    run("90 20 30 40", "--model . --dp 2 --pp 2 --vpp 2 --chunk 8 --max-tokens 64 --out plan.json")
    layout = Layout(dp=2, micro_batch_group=2, chunk=8, max_tokens_per_gpu=64)
    assert saved(tmp_path) == plan([90, 20, 30, 40], layout, cost=CostModel.from_hf_config(CONFIG))


def test_the_picture_shows_each_micro_batch_and_the_wait(run, tmp_path):
    from rl_dpsched._picture import draw

    run("6 6 6", "--dp 2 --max-tokens 10 --plot ranks.png")
    assert (tmp_path / "ranks.png").read_bytes().startswith(b"\x89PNG")
    (axes,) = draw([plan([6, 6, 6], Layout(dp=2, max_tokens_per_gpu=10))]).axes
    widths = [path.get_extents().width * 9 for path in axes.collections[0].get_paths()]
    assert widths == pytest.approx([6, 6, 0, 6, 0, 6])


def test_without_matplotlib_the_picture_is_refused_first(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "plot extra" in run("3", "--plot ranks.png", status=2)


def test_the_module_runs_as_a_command(tmp_path):
    command = [sys.executable, "-m", "rl_dpsched", "plan", str(tmp_path / "absent")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "absent" in result.stderr
