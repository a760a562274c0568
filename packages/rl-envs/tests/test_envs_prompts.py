import csv
import gzip
import io
import json
import math
import pickle
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_envs import InputError, Prompt, read_prompts
from rl_envs._files import reading
from rl_envs._prompts import file as prompt_file
from rl_envs._prompts.prompt import MAX_PROMPT_CHARACTERS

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
    for column in ("messages", "prompt"):
        assert pairs(read("p.jsonl", [{column: whole}], whole=True)) == [(whole, None)]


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
        ("p.csv", b"prompt\n" + "ťava".encode("cp1250"), ":2: the line is not UTF-8.*encoding"),
        ("p.jsonl", b'{"prompt": "a"}\n{"prompt": "\xe9"}', ":2: the line is not UTF-8"),
        ("p.jsonl", '{"prompt": "a"}'.encode("utf-16-le"), ":1: the line holds NUL bytes"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": "b"', ":2: not valid JSON: the row is cut short"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', ":1: the key 'prompt' is given twice"),
        ("p.jsonl", '{"a": ' + "[" * 100_000, ":1: the row is nested too deeply"),
        ("p.csv", sheet(["prompt"], [[repr(CHAT)]]), ":2: prompt holds chat messages as .*JSON"),
        ("p.jsonl", [{"prompt": "a", "tools": '[{"name"'}], ":1: tools is text that is not valid"),
        ("p.jsonl", [{"prompt": "a", "chat_template_kwargs": 1}], ":1: .*must be a JSON object"),
        ("p.xlsx", b"PK\x03\x04", "save the sheet as CSV"),
        ("p.parquet", b"PAR1 and no more", "cannot read it as Parquet"),
    ],
    ids=lambda value: str(value)[:30],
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
    monkeypatch.setattr(reading, "MAX_ROW_SIZE", 100)
    rows = [{"prompt": "a"}, {"prompt": "b\n" * 60}]
    data = sheet(["prompt"], [["b\n" * 60]]) if name == "p.csv" else rows
    with pytest.raises(InputError, match="2: the row is larger than the limit"):
        read(name, data)


def test_the_limit_on_a_row_is_inclusive(read, monkeypatch):
    line = '{"prompt": "a"}'
    monkeypatch.setattr(reading, "MAX_ROW_SIZE", len(line))
    assert len(read("p.jsonl", line + "\n")) == 1
    with pytest.raises(InputError, match=":2: the row is larger than the limit"):
        read("p.jsonl", f"{line}\n{line} \n")


def test_the_limits_on_a_file(read, monkeypatch):
    rows = '{"prompt": "aaaaaaaa"}\n' * 10_000
    monkeypatch.setattr(reading, "PACKING_FREE_SIZE", len(rows))
    assert len(read("p.jsonl.gz", gzip.compress(rows.encode()))) == 10_000
    with pytest.raises(InputError, match="it unpacks to more than"):
        read("p.jsonl.gz", gzip.compress(rows.encode() + b"\n"))
    monkeypatch.setattr(reading, "MAX_FILE_SIZE", 5000)
    for name, data in ("p.jsonl", rows), ("p.parquet", [{"prompt": "a" * 100}] * 100):
        with pytest.raises(InputError, match="holds more than the limit"):
            read(name, data)


def test_a_named_encoding(read):
    data = sheet(rows=[("Łódka", "żółć")]).encode("cp1250")
    assert pairs(read("p.csv", data, encoding="cp1250")) == [("Łódka", "żółć")]
    with pytest.raises(InputError, match="no text encoding 'cp9'"):
        read("p.csv", data, encoding="cp9")


def test_text_is_never_taken_for_another_encoding(read):
    rng = random.Random(0)
    western = "aeno ñéÃ©½×€“"
    for encoding in ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"] * 20:
        letters = western if encoding == "cp1252" else western + "Łж語🙂\x1b\x85\u2028"
        rows = [("señor " + "".join(rng.choices(letters, k=rng.choice([1, 9, 3000]))), "1")]
        assert pairs(read("p.csv", sheet(rows=rows).encode(encoding))) == rows


def test_any_json_survives_any_layout(read):
    rng = random.Random(0)

    def text():
        return "x" + "".join(rng.choices(['}{"', *'{}[]",\\\n é\u2028'], k=5))

    for _ in range(60):
        rows = [{"prompt": text(), "label": [{text(): text()}, {}]} for _ in range(4)]
        each = [json.dumps(row, ensure_ascii=False) for row in rows]
        layouts = [
            *(joint.join(each) for joint in ("\n", "\r\n\n", "", " ", ",\n", " \n ")),
            *(json.dumps(rows, indent=indent) for indent in (None, 2)),
        ]
        assert pairs(read("p.json", rng.choice(layouts))) == [tuple(r.values()) for r in rows]


@pytest.mark.parametrize("name", ["p.jsonl", "p.csv", "p.parquet"])
def test_a_damaged_file_reads_or_is_refused(read, tmp_path, name):
    rng, refused = random.Random(0), 0
    read(name, sheet() if name == "p.csv" else [{"prompt": CHAT, "label": "é"}] * 2)
    whole = (tmp_path / name).read_bytes()
    for _ in range(150):
        at = rng.randrange(len(whole))
        try:
            read(name, whole[:at] + rng.choice([b"", b'"', b"\x81", b"{", b"\n"]) + whole[at + 1 :])
        except InputError as error:
            refused += str(error).startswith(name)
    assert refused > 30


def test_messages_in_a_cell(read):
    cells = [[json.dumps(CHAT, indent=1)], ['[{"a": 1}] is JSON?']]
    assert [p.content for p in read("p.csv", sheet(["prompt"], cells))] == [CHAT, cells[1][0]]


def test_template_columns_are_the_same_from_every_format(read):
    def tool(name, argument):
        parameters = {"type": "object", "properties": {argument: {"type": "integer"}}}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    rows = [
        {
            "prompt": "a",
            "tools": [tool("f", "x"), tool("g", "y")],
            "chat_template_kwargs": {"b": 0},
        },
        {"prompt": "b", "tools": None, "chat_template_kwargs": {"enable_thinking": False}},
    ]
    cells = [[r["prompt"], *(json.dumps(v) if v else "" for v in [*r.values()][1:])] for r in rows]
    for name, data in ("p.jsonl", rows), ("p.parquet", rows), ("p.csv", sheet(rows[0], cells)):
        assert [prompt.chat_template_kwargs for prompt in read(name, data)] == [
            {"b": 0, "tools": rows[0]["tools"]},
            {"enable_thinking": False},
        ]
    assert read("p.jsonl", [{"prompt": "a", "tools": ["saw"]}])[0].chat_template_kwargs == {}


@pytest.mark.parametrize("name", ["p.jsonl", "p.parquet", "p.csv"])
def test_a_large_file_is_spot_checked_and_read_lazily(read, monkeypatch, caplog, name):
    def with_faults(*faults):
        texts = [f"q{n}" + "!" * 99 * (n == 77) for n in range(300)]
        chats = [
            [{"role": "man" if n in faults else "user", "content": text}]
            for n, text in enumerate(texts)
        ]
        if name == "p.csv":
            return read(name, sheet(["prompt"], [[json.dumps(chat)] for chat in chats]))
        return read(name, [{"prompt": chat} for chat in chats])

    whole = with_faults()
    monkeypatch.setattr(prompt_file, "CHECKED_WHOLE", 200)
    monkeypatch.setattr(prompt_file, "_SPOT_CHECKS", 3)
    lazy = pickle.loads(pickle.dumps(with_faults()))
    assert (list(lazy), lazy[-1], lazy[5:8]) == (whole, whole[-1], whole[5:8])
    assert "of its 300 rows are checked now" in caplog.text
    for first_last_or_longest in 0, 299, 77:
        with pytest.raises(InputError, match="the role 'man'"):
            with_faults(first_last_or_longest)
    unchecked = with_faults(42)
    with pytest.raises(InputError, match=f"^{whole[42].source}: .*the role 'man'"):
        unchecked[42]


def test_text_files_load_no_heavy_library(tmp_path):
    (tmp_path / "p.csv").write_text(sheet(), encoding="utf-8")
    script = """
import sys, rl_envs
rl_envs.Task("exact").check(rl_envs.read_prompts("p.csv"))
print(sorted({"torch", "transformers", "pyarrow", "numpy", "sympy"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"[]\n"
