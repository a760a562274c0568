"""Prompts from lists, globs, folders and data sets, and written back."""

import json
import pickle
import shutil

import pytest

from rl_envs import InputError, read_dataset, read_prompts
from rl_envs._prompts import table
from rl_envs.support import dataset_revision, to_check, with_column


def write(path, *names):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"prompt": name, "label": 1}) + "\n" for name in names))
    return path


def texts(prompts):
    return [prompt.content for prompt in prompts]


def test_a_list_a_glob_and_a_folder_join_their_files_in_order(tmp_path):
    folder = tmp_path / "set [v2]"
    second = write(folder / "b[1].jsonl", "c")
    write(folder / "a.jsonl", "a", "b")
    write(folder / "deeper/x.jsonl", "x")
    (folder / "c.csv").write_text("Question;Answer\nd;2\n")
    for other in ("README.md", "._a.jsonl", "_SUCCESS"):
        (folder / other).write_text("no prompts")
    assert texts(read_prompts(folder)) == ["a", "b", "c", "d"]
    assert texts(read_prompts(folder / "**/*.jsonl")) == ["a", "b", "c", "x"]
    prompts = read_prompts([second, str(folder / "?.*")])
    assert texts(prompts) == ["c", "a", "b", "d"]
    assert (prompts[-1].source, texts(prompts[1:3])) == (f"{folder}/c.csv:2", ["a", "b"])


def test_what_names_no_file_or_several_splits_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no JSON Lines"):
        read_prompts(tmp_path)
    with pytest.raises(InputError, match="no file matches"):
        read_prompts(tmp_path / "*.jsonl")
    write(tmp_path / "train-00000.jsonl", "a")
    write(tmp_path / "test-00000.jsonl", "b")
    with pytest.raises(InputError, match=r"several splits, as train-00000\.jsonl and test"):
        read_prompts(tmp_path)


def test_many_small_files_are_read_as_a_large_one(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "CHECKED_WHOLE", 3000)
    for part in range(3):
        write(tmp_path / f"{part}.jsonl", *(f"{part} {n}" for n in range(3000)))
    prompts = read_prompts(tmp_path)
    assert (len(prompts), prompts[7001].content) == (9000, "2 1001")
    assert 3000 < len(to_check(prompts)) < 6000


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_rows_are_written_back_whole(tmp_path, suffix):
    rows = [
        {"instruction": "Add", "input": "1 é\u2028", "output": "007", "Pass Rate": 9},
        {"instruction": "Wait", "system": "Be brief", "output": "no", "meta": {"a": [1]}},
    ]
    (first := tmp_path / "first.json").write_text(json.dumps(rows))
    prompts = read_prompts(first)
    (path := tmp_path / f"x{suffix}").write_bytes(
        with_column(path.name, prompts, "pass_rate", [0.5, None])
    )
    read = read_prompts(path)
    assert [(x.content, x.label) for x in read] == [(x.content, x.label) for x in prompts]
    assert [x.extra["pass_rate"] for x in read] == [0.5, None]
    assert read[1].extra["meta"] == {"a": [1]}
    with pytest.raises(InputError, match="cannot hold these rows"):
        with_column("x.csv", prompts, "pass_rate", [0, 0])


@pytest.mark.parametrize("name", ["x.csv", "x.jsonl"])
def test_text_is_written_back_in_its_encoding(tmp_path, name):
    (first := tmp_path / "first.csv").write_text("prompt,label\ncafé,1\n", encoding="cp1252")
    prompts = read_prompts(first, encoding="cp1252")
    (tmp_path / name).write_bytes(with_column(name, prompts, "pass_rate", [1], "cp1252"))
    assert texts(read_prompts(tmp_path / name, encoding="cp1252")) == ["café"]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return module


def test_a_data_set_is_read_by_configuration_and_split(datasets, tmp_path):
    folder = tmp_path / "sums"
    card = "---\nconfigs:\n"
    for config in ("easy", "hard"):
        card += f"- config_name: {config}\n  data_dir: {config}\n"
        for split in ("train", "test"):
            write(folder / config / f"{split}.jsonl", f"{config} {split} 1", f"{config} {split} 2")
    (folder / "README.md").write_text(card + "---\n")
    prompts = pickle.loads(pickle.dumps(read_dataset(folder, "hard", split="test")))
    assert texts(prompts) == ["hard test 1", "hard test 2"]
    assert (prompts[1].file, prompts[1].line, prompts[1].label) == (f"{folder}[hard/test]", 2, 1)
    assert texts(read_dataset(folder, "easy", split="train[1:]")) == ["easy train 2"]
    assert dataset_revision(str(folder), "easy", None) is None
    for config, split, cause in [
        ("easy", None, "one of its splits"),
        ("easy", "dev", "Unknown split"),
        (None, "train", "Config name is missing"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_dataset(folder, config, split=split)


def test_a_saved_data_set_keeps_its_messages_and_mixed_values(datasets, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    rows = [{"prompt": chat, "label": "a"}, {"prompt": chat, "label": 2}]
    mixed = write(tmp_path / "mixed/train.jsonl")
    mixed.write_text("".join(json.dumps(row) + "\n" for row in rows))
    dataset = datasets.load_dataset(str(mixed.parent))
    dataset.save_to_disk(tmp_path / "saved")
    expected = [(chat, row["label"]) for row in dataset["train"]]
    assert [(x.content, x.label) for x in read_dataset(tmp_path / "saved")] == expected
    with pytest.raises(InputError, match="`datasets` saved this folder"):
        read_prompts(tmp_path / "saved")


def test_without_the_hub_a_cached_copy_must_be_of_the_revision(datasets, tmp_path):
    builder = datasets.load_dataset_builder(str(write(tmp_path / "sums/train.jsonl", "a").parent))
    builder.download_and_prepare()
    commit = "c0ffee" * 6 + "0123"
    shutil.copytree(builder.cache_dir, tmp_path / "cache/someone___sums/default/0.0.0" / commit)
    assert dataset_revision("someone/sums", None, None) == commit
    assert texts(read_dataset("someone/sums", revision=commit)) == ["a"]
    with pytest.raises(InputError, match=f"newest copy in the cache is of {commit}"):
        read_dataset("someone/sums", revision="f" * 40)


@pytest.mark.parametrize(
    "row", [{"prompt": "2+2"}, {"messages": [{"role": "user", "content": "2+2"}]}]
)
def test_a_system_column_reaches_the_model_once(tmp_path, row):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([row | {"system": text} for text in ("Be brief", "2+2", "")]))
    first, *others = texts(read_prompts(path))
    assert first == [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "2+2"}]
    assert others == [*row.values()] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"prompt": [{"role": "system", "content": "Solve."}], "question": "2+2"}', "prompt_key"),
        ("text,type\nhello,a\nquestion,answer\nfoo,b\n", "no header"),
    ],
)
def test_no_question_or_row_is_dropped_silently(tmp_path, text, cause):
    (tmp_path / "rows").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / "rows")
