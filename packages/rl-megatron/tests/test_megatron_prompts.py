import csv
import io
import json
import math
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_megatron._data import files
from rl_megatron._data.prompts import MAX_PROMPT_CHARACTERS, Prompt, read_prompts
from rl_megatron._errors import InputError

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]
TABLE = [("Bond's number?", "007"), ('Say "1,5"; stop', "1e3"), ("Où?\nIci", "NA")]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, data, **options):
        if name.endswith(".parquet") and isinstance(data, list):
            pq.write_table(pa.Table.from_pylist(data), name)
        else:
            data = "\n".join(map(json.dumps, data)) if isinstance(data, list) else data
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_prompts(name, **options)

    return read


def pairs(prompts):
    return [(prompt.content, prompt.label) for prompt in prompts]


def sheet(header=("prompt", "answer"), rows=TABLE, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


@pytest.mark.parametrize(("name", "source"), [("p.jsonl", ":1"), ("p.parquet", ":row 1")])
@pytest.mark.parametrize("column", ["input", "prompt", "messages", "Prompt"])
@pytest.mark.parametrize("content", [" 2+2? ", CHAT])
def test_slime_and_trl(read, name, source, column, content):
    others = {"label": "004", "metadata": {"level": 1}, "testCases": [1, 2]}
    assert read(name, [{column: content, **others}]) == [
        Prompt(content, "004", others, name + source)
    ]


def test_verl(read):
    rows = [
        {
            "data_source": "sums",
            "prompt": CHAT,
            "question": "2+2?",
            "answer": "Two and two make four.",
            "reward_model": {"style": "rule", "ground_truth": "4"},
            "extra_info": info,
        }
        for info in ({"index": 0}, None)
    ]
    prompts = read("p.parquet", rows)
    assert pairs(prompts) == [(CHAT, "4")] * 2
    assert [prompt.extra["extra_info"] for prompt in prompts] == [{"index": 0}, None]


def test_a_whole_conversation_gives_up_its_answer(read):
    whole = [*CHAT, {"role": "assistant", "content": "4"}]
    assert pairs(read("p.jsonl", [{"messages": whole}])) == [(CHAT, "4")]
    assert pairs(read("p.jsonl", [{"messages": whole, "label": "four"}])) == [(CHAT, "four")]
    assert pairs(read("p.csv", sheet(["messages"], [[json.dumps(whole)]]))) == [(CHAT, "4")]


def test_messages_in_other_shapes(read):
    parts = [{"type": "text", "text": "2+"}, {"type": "text", "text": "2?"}]
    [prompt] = read("p.jsonl", [{"prompt": [{"Role": "User", "content": parts, "name": None}]}])
    assert prompt.content == CHAT[1:]


SAVED_AS = {
    "clean": sheet(),
    "mark": sheet().encode("utf-8-sig"),
    "crlf": sheet().replace("\n", "\r\n"),
    "cr": sheet().replace("\n", "\r"),
    "semicolons": sheet(delimiter=";"),
    "sep line": "sep=;\n" + sheet(delimiter=";"),
    "utf-16 with tabs": sheet(delimiter="\t").encode("utf-16"),
    "all quoted": sheet(quoting=csv.QUOTE_ALL),
    "letter case": sheet((" QUESTION", "Ground Truth ")),
    "title": "Quiz, week 3\n\n" + sheet(delimiter=";"),
    "padded title": "Quiz,\n,\n" + sheet(),
    "title like a header": "Question, answer pairs\n" + sheet(),
    "title that is a name": "Question\n" + sheet(),
    "blank rows": "\n" + sheet(rows=[TABLE[0], (), ("", ""), *TABLE[1:], ()]),
    "header again": sheet(rows=TABLE[:1]) + "\ufeff" + sheet(rows=TABLE[1:]),
    "index column": sheet(("", "prompt", "answer"), [(n, *row) for n, row in enumerate(TABLE)]),
    "trailing delimiters": sheet(rows=[(*row, "") for row in TABLE]),
    "spaced": sheet(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "swapped": sheet(("answer", "prompt"), [row[::-1] for row in TABLE]),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_sheet_reads_the_same_however_it_was_saved(read, form):
    assert pairs(read("p.csv", SAVED_AS[form])) == TABLE


def test_any_cell_survives(read):
    rng = random.Random(0)
    for delimiter in ",;\t|":
        cells = ["x" + "".join(rng.choices(",;\t|\"' \n\\é0{", k=6)) for _ in range(400)]
        rows = list(zip(cells[::2], cells[1::2], strict=True))
        assert pairs(read("p.csv", sheet(rows=rows, delimiter=delimiter))) == rows


def test_western_windows_text_is_read_aloud(read, caplog):
    assert pairs(read("p.csv", sheet().encode("cp1252"))) == TABLE
    assert "p.csv:4: not UTF-8, so read as Windows-1252" in caplog.text


def test_sources_count_the_files_own_lines(read):
    prompts = read("p.csv", 'Title\n\nprompt,answer\n"a\nb",1\n\nc,\n')
    assert [(p.source, p.label) for p in prompts] == [("p.csv:4", "1"), ("p.csv:7", None)]


def test_keys_name_other_columns(read):
    rows = [{"Task": "a", "prompt": "b", "info": {"Gold": 0}, "label": 1}]
    assert pairs(read("p.jsonl", rows, prompt_key="task", label_key="info.gold")) == [("a", 0)]
    text = "Frage;Antwort\nWer?;Er\n"
    assert pairs(read("p.csv", text, prompt_key="frage", label_key="antwort")) == [("Wer?", "Er")]
    with pytest.raises(InputError, match=r"no column 'lable' for label_key \(did you mean 'label'"):
        read("p.jsonl", rows, label_key="lable")


def test_a_gap_never_falls_back_on_another_column(read):
    rows = [{"answer": "1"}, {}, {"answer": math.nan}]
    prompts = read("p.jsonl", [{"prompt": "a", "solution": "working", **row} for row in rows])
    assert [prompt.label for prompt in prompts] == ["1", None, None]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.jsonl", "\n", "no prompts"),
        ("p.csv", "prompt,answer\n", "no prompts"),
        ("p.jsonl", [{"text": "a"}], ":1: no prompt column; .*prompt_key.*'text'"),
        ("p.jsonl", [{"instruction": "Sum", "input": "1 2"}], ":1: .*could be the prompt"),
        ("p.jsonl", [{"prompt": "a", "label": 1, "answer": 2}], ":1: .*choose one with label_key"),
        ("p.jsonl", [{"prompt": "a", "Prompt": "b"}], ":1: .*the same column"),
        ("p.jsonl", [{"prompt": "a"}, {"prompt": " "}], ":2: the prompt .* is missing or empty"),
        ("p.parquet", [{"prompt": "a"}, {"prompt": None}], ":row 2: the prompt"),
        ("p.jsonl", [{"prompt": [1, 2]}], "message 1 must have a role"),
        ("p.jsonl", [{"prompt": 7}], "must be text or a list of messages"),
        ("p.jsonl", [{"prompt": [{"from": "human", "value": "a"}]}], "'role' and 'content'"),
        ("p.jsonl", [{"prompt": [{"role": "human", "content": "a"}]}], "the role 'human'"),
        ("p.jsonl", [{"prompt": [{"role": "user", "content": ""}]}], "all empty"),
        ("p.jsonl", [{"prompt": [*CHAT, {"role": "assistant", "content": "4"}]}], "assistant's"),
        ("p.jsonl", [{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}], "media"),
        ("p.parquet", [{"prompt": "<image>", "images": [{"bytes": b"1"}]}], "media"),
        ("p.jsonl", [{"prompt": "\ud83d"}], "half of a character"),
        ("p.csv", "2+2,4\n", "no header"),
        ("p.csv", "prompt,answer,Answer\na,1,2\n", ":1: .*the same column"),
        ("p.csv", "prompt,answer\nAdd 1, 2,3\n", ":2: the row has 3 cells"),
        ("p.csv", "prompt,answer,note\na,1,\nAdd 1, 2,3,\n", ":3: the row has 4 cells"),
        ("p.csv", "prompt,answer\na,1\nb;2\n", ":3: the row has one cell"),
        ("p.csv", 'prompt,answer\n"a,1\nb,2\n', ":2: a quoted cell is not closed"),
        ("p.csv", "prompt,answer\na,1\nb,2\nTotal,3\n", ":4: .*totals"),
        ("p.csv", b"prompt\n" + "Сколько".encode("cp1251"), ":2: the line is not UTF-8"),
        ("p.csv", "prompt\né\n".encode() + b"\xe9\n", ":3: the line is not UTF-8"),
        ("p.xlsx", b"PK\x03\x04", "save the sheet as CSV"),
        ("p.parquet", b"PAR1 and no more", "cannot read it as Parquet"),
    ],
)
def test_a_bad_file_is_refused(read, name, data, message):
    with pytest.raises(InputError, match=f"^{name}.*{message}"):
        read(name, data)


def test_the_limit_on_a_prompt(read):
    longest = "x" * MAX_PROMPT_CHARACTERS
    assert read("p.csv", f"prompt\n{longest}\n")[0].content == longest
    with pytest.raises(InputError, match=r"p\.csv:2: the prompt has 4,000,001 characters"):
        read("p.csv", f"prompt\n{longest}x\n")


@pytest.mark.parametrize("name", ["p.jsonl", "p.parquet", "p.csv"])
def test_the_limit_on_a_row(read, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_ROW_SIZE", 100)
    rows = [{"prompt": "a"}, {"prompt": "b\n" * 60}]
    data = sheet(["prompt"], [["b\n" * 60]]) if name == "p.csv" else rows
    with pytest.raises(InputError, match="2: the row is larger than the limit"):
        read(name, data)
