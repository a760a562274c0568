import argparse
import dataclasses
import gzip
import json
import math
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from rl_megatron._data.checks import check_samples
from rl_megatron._data.rollouts import read_rollouts
from rl_megatron._data.sample import Sample
from rl_megatron._errors import InputError

LIMITS = {"vocab_size": 10, "max_length": 8}
ROW = {"tokens": [1, 2, 3, 9], "response_length": 2, "reward": 0.5, "group_index": 0}
SAMPLE = Sample([1, 2, 3, 9], 2, 0.5, 0)
ROWS = [
    {**ROW, "loss_mask": [1, 0], "rollout_id": 1, "rollout_log_probs": [-0.25, -1.5]},
    {**ROW, "reward": -1, "loss_mask": None, "note": "café\u2028"},
    {"tokens": [4], "response_length": 0, "reward": 2, "group_index": 7},
]
SAMPLES = [
    Sample([1, 2, 3, 9], 2, 0.5, 0, [1, 0], 1, [-0.25, -1.5]),
    Sample([1, 2, 3, 9], 2, -1.0, 0),
    Sample([4], 0, 2.0, 7),
]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        path = tmp_path / "r.jsonl"
        data = jsonl(data) if isinstance(data, list) else data
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return read_rollouts(path, **LIMITS, **options)

    return read


@pytest.fixture
def read_dump(tmp_path):
    def read(*changes, **options):
        blank = {"index": None, "rollout_id": None, "status": "completed", "remove_sample": False}
        samples = [{**ROW, **blank, "metadata": {}, **change} for change in changes]
        torch.save({"rollout_id": 41, "samples": samples}, tmp_path / "41.pt")
        return read_rollouts(tmp_path / "41.pt", **LIMITS, **options)

    return read


CLEAN = jsonl(ROWS)
SAVED_AS = {
    "clean": CLEAN,
    "mark": CLEAN.encode("utf-8-sig"),
    "joined with marks": b"".join(jsonl([row]).encode("utf-8-sig") for row in ROWS),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n"),
    "no last newline": CLEAN.rstrip("\n"),
    "letter case": [{key.title().replace("_", " "): row[key] for key in row} for row in ROWS],
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "integers as floats": [json.loads(json.dumps(row), parse_int=float) for row in ROWS],
    "boolean mask": CLEAN.replace("[1, 0]", "[true, false]"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(read, form):
    # Through repr, since 1.0 == True == 1.
    assert repr(read(SAVED_AS[form])) == repr(SAMPLES)


def test_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "r.parquet")
    assert read_rollouts(tmp_path / "r.parquet", **LIMITS) == SAMPLES


def test_other_columns_of_numbers_are_kept_for_the_loss(read):
    numbers = {"level": 3, "is_hard": True, "teacher": [-0.5, -1]}
    others = {"note": "a", "other_length": [1, 2, 3], "texts": ["a", "b"], "none": None}
    [sample] = read([{**ROW, **numbers, **others, "extra": {"hint": "b"}}])
    assert sample.extra == {"hint": "b", **numbers}


def test_a_pipe():
    source, sink = os.pipe()
    with os.fdopen(sink, "w", encoding="utf-8") as writer:
        writer.write(CLEAN)
    with os.fdopen(source):
        assert read_rollouts(f"/dev/fd/{source}", **LIMITS) == SAMPLES


def top_p(ids, offsets):
    return {"rollout_top_p_token_ids": ids, "rollout_top_p_token_offsets": offsets}


FAULTS = [
    ({"reward": math.nan}, "reward must be a finite number, not NaN"),
    ({"reward": -math.inf}, "not -inf"),
    ({"reward": 1e39}, "finite number"),
    ({"reward": 10**400}, "finite number"),
    ({"reward": "1"}, "not '1'"),
    ({"reward": None}, "null"),
    ({"tokens": [1, 2, 10]}, r"tokens\[2\] is 10, outside the model's vocabulary \(0 to 9\)"),
    ({"tokens": [-1, 2, 3]}, r"tokens\[0\] is -1"),
    ({"tokens": [1, 2.5, 3]}, r"tokens\[1\] must be an integer"),
    ({"tokens": [1, True, 3]}, r"tokens\[1\] must be an integer"),
    ({"tokens": [[1, 2, 3]]}, r"tokens\[0\] must be an integer"),
    ({"tokens": "1 2 3"}, "tokens must be a list"),
    ({"tokens": [1] * 9}, "9 tokens, and the model's context length is 8"),
    ({"tokens": [], "response_length": 0}, "no prompt token"),
    ({"response_length": 4}, "no prompt token"),
    ({"response_length": -1}, "response_length must be an integer, 0 or more"),
    ({"group_index": None}, "group_index must be an integer or a name, not null"),
    ({"group_index": [0]}, "group_index must be"),
    ({"group_index": "0"}, "'0' here and 0 at .*both as numbers or both as text"),
    ({"rollout_id": 0.5}, "rollout_id must be"),
    ({"rollout_id": 1, "group_index": 2}, "rollout_id 1 is in group 2 here and in group 0 at"),
    ({"loss_mask": [1, 1, 1, 1]}, "loss_mask has 4 entries, but response_length is 2"),
    ({"loss_mask": [1, 0.5]}, r"loss_mask\[1\] must be 0 or 1"),
    ({"rollout_log_probs": [-1.0]}, "rollout_log_probs has 1 entries"),
    ({"rollout_log_probs": [-1.0, math.nan]}, r"rollout_log_probs\[1\] must be a finite"),
    (top_p([3, 9], None), "go together"),
    (top_p([3, 10], [0, 1, 2]), r"ids\[1\] is 10"),
    (top_p([3, 9], [0, 2]), r"response_length \+ 1 = 3"),
    (top_p([3, 9], [0, 1, 1]), "must go from 0 to 2"),
    (top_p([3, 9], [0, 3, 2]), "never fall"),
]


@pytest.mark.parametrize(("change", "cause"), FAULTS)
def test_a_fault_is_named_alike_in_files_dumps_and_the_api(read, read_dump, change, cause):
    with pytest.raises(InputError, match=rf"r\.jsonl:3: .*{cause}"):
        read(jsonl(ROWS[:1]) + "\n" + jsonl([{**ROW, **change}]))
    with pytest.raises(InputError, match=rf"41\.pt:samples\[1\]: .*{cause}"):
        read_dump(ROWS[0], change)
    with pytest.raises(InputError, match=rf"^samples\[1\]: .*{cause}"):
        check_samples([SAMPLES[0], dataclasses.replace(SAMPLE, **change)], **LIMITS)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "jsonl: there are no samples"),
        (CLEAN[:-9], ":3: not valid JSON: the row is cut short"),
        (json.dumps(ROWS)[:-1], "the array is cut short"),
        (CLEAN + "# the end\n", ":4: not valid JSON.*'# the end'"),
        (CLEAN + "7\n", ":4: a row must be a JSON object"),
        ("[\n" + json.dumps(ROW) + ",\n\n{}]", ":4: the row lacks 'tokens'"),
        ('{"reward": 1, "reward": 0}', ":1: the key 'reward' is given twice"),
        ('{"a": ' + "[" * 100_000, ":1: the row is nested too deeply"),
        ([{**ROW, "Reward": 1}], "'reward' and 'Reward' name the same column"),
        ([{**ROW, "loss_masks": [1, 0]}], "'loss_masks' .did you mean 'loss_mask'"),
        ([{**ROW, "response_mask": [1, 0]}], "did you mean 'loss_mask'"),
        ([{**ROW, "remove_sample": "false"}], "remove_sample must be true or false"),
        ([{"input": "2+2", "output": "4", "score": 1, "step": 3}], "verl.*without token ids"),
        (jsonl(ROWS[:1]).encode() + b'{"a": "\xe9"}', ":2: the line is not UTF-8"),
        (CLEAN.encode("utf-16")[:-1], "the file is damaged"),
        (CLEAN + "\0" * 9, ":4: the line holds NUL bytes"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], "cannot read the file"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused(read, data, message):
    with pytest.raises(InputError, match=message):
        read(data)


def test_a_missing_file_or_a_folder(tmp_path):
    with pytest.raises(InputError, match=r"none\.jsonl: cannot read the file: No such file"):
        read_rollouts(tmp_path / "none.jsonl", **LIMITS)
    with pytest.raises(InputError, match="Is a directory"):
        read_rollouts(tmp_path, **LIMITS)


def test_masked_tokens_need_no_log_probability(read):
    [sample] = read([{**ROW, "loss_mask": [0, 1], "rollout_log_probs": [None, -2.0]}])
    assert sample.rollout_log_probs == [0.0, -2.0]


def test_neither_index_nor_the_dumps_own_id_joins_samples(read_dump):
    samples = read_dump({"index": 5}, {"index": 6, "rollout_id": 5}, {"index": 7, "rollout_id": 5})
    assert [sample.rollout_id for sample in samples] == [None, 5, 5]


def test_a_removed_sample_is_masked_and_keeps_its_reward(read_dump):
    removed, truncated = read_dump(
        {"remove_sample": True, "loss_mask": [1, 1]}, {"status": "truncated"}
    )
    assert removed == dataclasses.replace(SAMPLE, loss_mask=[0, 0])
    assert truncated == SAMPLE


def test_unscored_samples_are_left_out_aloud_only_if_unfinished(read_dump, caplog):
    aborted = {"status": "aborted", "reward": None, "tokens": [], "response_length": 0}
    assert read_dump({}, aborted, {"remove_sample": True, "reward": None}) == [SAMPLE]
    assert "samples[1]: left out" in caplog.text
    assert "2 such" in caplog.text
    with pytest.raises(InputError, match="no samples"):
        read_dump(aborted)


def test_a_reward_that_is_a_dict(read_dump):
    both = {"reward": {"score": -1.0, "acc": True}}
    assert read_dump(both, reward_key="score")[0].reward == -1.0
    assert read_dump(both, reward_key="acc")[0].reward == 1.0
    assert read_dump({"reward": {"only": 3}})[0].reward == 3.0
    with pytest.raises(InputError, match="'score', 'acc'; choose one with --reward-key"):
        read_dump(both)
    with pytest.raises(InputError, match="no 'total' for --reward-key"):
        read_dump(both, reward_key="total")


def test_a_dump_ignores_what_the_process_has_allowed(read_dump):
    # As Megatron does when it is imported.
    with torch.serialization.safe_globals([argparse.Namespace]):
        with pytest.raises(InputError, match=r"a Python object, argparse\.Namespace"):
            read_dump({"metadata": argparse.Namespace()})
        assert argparse.Namespace in torch.serialization.get_safe_globals()


def test_tensors_and_numpy_values_in_a_dump(read_dump):
    [sample] = read_dump(
        {
            "tokens": np.array([1, 2, 3, 9], dtype=">i4"),
            "reward": {"score": np.float32(0.5)},
            "group_index": np.int64(0),
            "loss_mask": torch.tensor([True, False]),
            "rollout_log_probs": [np.float64(-0.25), torch.tensor(-1.5)],
            "metadata": {"tags": np.array(["a", None], dtype=object), "none": np.zeros(0)},
            **top_p(torch.tensor([3, 4], dtype=torch.int32), torch.tensor([0, 2, 2])),
        }
    )
    expected = Sample([1, 2, 3, 9], 2, 0.5, 0, [1, 0], None, [-0.25, -1.5], [3, 4], [0, 2, 2])
    assert repr(sample) == repr(expected)


def test_a_dump_never_runs_code(read_dump, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match=r"holds a Python object, posix\.mkdir"):
        read_dump({"metadata": MakesAFolder()})
    assert not (tmp_path / "ran").exists()


def test_other_dumps_are_refused(read_dump, tmp_path):
    with pytest.raises(InputError, match="only text"):
        read_dump({"multimodal_train_inputs": {"pixel_values": torch.zeros(2)}})
    path = tmp_path / "weights.pt"
    torch.save({"weight": torch.zeros(2)}, path)
    with pytest.raises(InputError, match="not a slime rollout dump"):
        read_rollouts(path, **LIMITS)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="cut short"):
        read_rollouts(path, **LIMITS)


def test_the_api_takes_any_sequence_but_needs_samples():
    arrays = Sample(np.array([1, 2]), 1, np.float32(1), np.int64(3), torch.ones(1), None, (-1.0,))
    check_samples([arrays, *SAMPLES], **LIMITS)
    with pytest.raises(InputError, match="no samples"):
        check_samples([], **LIMITS)
    with pytest.raises(InputError, match=r"samples\[0\]: expected a Sample, not dict"):
        check_samples([ROW], **LIMITS)


def test_text_files_load_no_heavy_library(tmp_path):
    (tmp_path / "r.jsonl").write_text(jsonl([ROW]))
    script = """
import sys
import rl_megatron._commands.plot, rl_megatron._episodes.prompt_checks
from rl_megatron._data.rollouts import read_rollouts
read_rollouts("r.jsonl", vocab_size=10, max_length=8)
print(sorted({"torch", "pyarrow", "numpy", "matplotlib", "sympy"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"[]\n"
