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

from rl_envs import InputError, Prompt, Task, read_prompts
from rl_envs._files import reading, shapes
from rl_envs._prompts import table as prompt_table
from rl_envs._prompts.layouts import MAX_PROMPT_CHARACTERS
from rl_envs.support import checked_messages, to_check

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


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "Où"), ("cp1251", "Вопрос"), ("gbk", "问题"), ("shift_jis", "質問")],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_code_page_is_never_guessed(read, encoding, word, ending):
    rows = [("a", "1"), (word, "2")]
    data = sheet(rows=rows, lineterminator=ending).encode(encoding)
    with pytest.raises(InputError, match=r"^p\.csv:3: the line is not UTF-8.*data\.encoding"):
        read("p.csv", data)
    assert pairs(read("p.csv", data, encoding=encoding)) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_stray_byte_is_refused_at_its_line(read, encoding):
    data = sheet(rows=[("é", "1")] * 50).encode(encoding) + b"\xe9,2\n"
    with pytest.raises(InputError, match=r"^p\.csv:52: the line is not UTF-8"):
        read("p.csv", data)


@pytest.mark.parametrize(
    "text",
    [
        "text,type\nHello,greeting\nWhy?,question\nSo.,statement\n",
        "text,type\n\nWhy?,question\n\nSo.,statement\n",
        'text,type\n"One\nquestion\nmore",poem\n',
        ",text,type\n0,Why?,question\n1,So.,statement\n",
        "text\nquestion\nmore\n",
    ],
)
def test_a_row_is_not_taken_for_the_header(read, text):
    with pytest.raises(InputError, match="no header"):
        read("p.csv", text)
    assert read("p.csv", text, prompt_key="text")[0].line <= 3


@pytest.mark.parametrize("name", ["p.jsonl", "p.parquet"])
def test_sharegpt(read, name):
    call = {"name": "add", "arguments": {"a": 2}}
    said = {"human": "2+2?", "function_call": json.dumps(call), "observation": "4", "gpt": "Four"}
    turns = [{"from": who, "value": text} for who, text in said.items()]
    rows = [{"conversations": turns, "system": "Be brief."}]
    whole = [
        *CHAT,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "content": "4"},
        {"role": "assistant", "content": "Four"},
    ]
    assert pairs(read(name, rows, whole=True)) == [(whole, None)]
    assert pairs(read(name, rows)) == [(whole[:-1], "Four")]


def test_alpaca(read):
    header, rows = ("instruction", "input", "output"), [("Sum", "1 2", "3"), ("2+2?", "", "4")]
    objects = [dict(zip(header, row, strict=True)) for row in rows]
    for name, data in ("p.json", objects), ("p.parquet", objects), ("p.csv", sheet(header, rows)):
        assert pairs(read(name, data)) == [("Sum\n\n1 2", "3"), ("2+2?", "4")]
    [prompt] = read("p.json", [{**objects[1], "system": "Be brief.", "history": [["a", "b"]]}])
    assert [message["content"] for message in prompt.content] == ["Be brief.", "a", "b", "2+2?"]


def test_a_question_that_the_prompt_holds_is_no_rival(read):
    assert read("p.jsonl", [{"prompt": "Solve: 2 +\n2", "question": "2 + 2"}])[0].label is None


def test_calls_are_the_same_from_every_format(read):
    def turn(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    every = [{"x": 1}, {"y": "é"}]
    rows = [{"prompt": "a", "completion": [turn(arguments)]} for arguments in every]
    cells = sheet(rows[0], [["a", json.dumps(row["completion"])] for row in rows])
    as_text = [{"prompt": "a", "completion": [turn(json.dumps(one))]} for one in every]
    for name, data in ("p.parquet", rows), ("p.csv", cells), ("p.jsonl", as_text):
        found = [checked_messages(p.extra["completion"]) for p in read(name, data, whole=True)]
        assert found == [[turn(arguments) | {"content": ""}] for arguments in every]


def test_a_float32_is_the_number_that_was_typed(read, tmp_path):
    numbers = pa.array([0.1, 1234.56, None], pa.float32())
    nested = pa.StructArray.from_arrays([numbers], ["ground_truth"])
    for column in {"label": numbers}, {"reward_model": nested}:
        pq.write_table(pa.table({"prompt": ["a"] * 3, **column}), tmp_path / "p.parquet")
        prompts = read_prompts("p.parquet")
        assert [prompt.label for prompt in prompts] == [0.1, 1234.56, None]
        assert Task("exact").score(prompts[0], ["0.1", "0.2"]) == [1, 0]


def test_a_prompt_gives_its_file_and_line(read):
    [text], [table] = (read(name, [{"prompt": "a"}]) for name in ("a:1.jsonl", "p.parquet"))
    places = [(prompt.file, prompt.line) for prompt in (text, table, Prompt("a"))]
    assert places == [("a:1.jsonl", 1), ("p.parquet", 1), (None, None)]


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
        ("p.jsonl", [{"instruction": "Sum", "question": "1 2"}], ":1: .*could be the prompt"),
        ("p.jsonl", [{"problem": "Sum", "input": "1 2"}], ":1: .*could be the prompt"),
        ("p.jsonl", [{"prompt": "Sum", "input": "1 2"}], ":1: .*could be the prompt"),
        ("p.jsonl", [{"prompt": "a", "label": 1, "answer": 2}], ":1: .*choose one with label_key"),
        ("p.jsonl", [{"prompt": "a", "Prompt": "b"}], ":1: .*the same column"),
        ("p.jsonl", [{"prompt": "a"}, {"prompt": " "}], ":2: the prompt .* is missing or empty"),
        ("p.parquet", [{"prompt": "a"}, {"prompt": None}], ":row 2: the prompt"),
        ("p.jsonl", [{"prompt": [1, 2]}], "message 1 must have a role"),
        ("p.jsonl", [{"prompt": 7}], "must be text or a list of messages"),
        ("p.jsonl", [{"prompt": [{"from": "human", "text": "a"}]}], "'role' and 'content'"),
        ("p.jsonl", [{"prompt": [{"role": "man", "content": "a"}]}], "the role 'man'"),
        ("p.jsonl", [{"prompt": [{"role": "user", "content": ""}]}], "all empty"),
        ("p.jsonl", [{"prompt": [*CHAT, {"role": "assistant", "content": "4"}]}], "assistant's"),
        ("p.jsonl", [{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}], "no image"),
        ("p.parquet", [{"prompt": "<video>", "videos": [{"bytes": b"1"}]}], "media"),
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
        ("p.jsonl", '{"prompt": "a"}\n\0\0', ":2: the line holds NUL bytes"),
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
    letters = "aeno ñéÃ©½×€“Łж語🙂\x1b\x85\u2028"
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-32"] * 20:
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
    [alone] = read("p.jsonl", [{"prompt": "a", "tools": tool("f", "x")}])
    assert alone.chat_template_kwargs == {"tools": [tool("f", "x")]}
    assert read("p.jsonl", [{"prompt": "a", "tools": ["saw"]}])[0].chat_template_kwargs == {}


GOOD = {"prompt": CHAT, "label": "4", "answer": None}
ODD_ROWS = {
    "no label": {**GOOD, "label": None},
    "blank label": {**GOOD, "label": " "},
    "no prompt": {**GOOD, "prompt": None},
    "role": {**GOOD, "prompt": [CHAT[0], {"role": "man", "content": "a"}]},
    "order": {**GOOD, "prompt": [CHAT[1], {"role": "assistant", "content": "a"}]},
    "empty": {**GOOD, "prompt": [{**message, "content": ""} for message in CHAT]},
    "two labels": {**GOOD, "answer": "5"},
}


def as_file(name, rows):
    if name != "p.csv":
        return rows
    cells = [[json.dumps(v) if isinstance(v, list) else v for v in row.values()] for row in rows]
    return sheet(rows[0], cells)


@pytest.mark.parametrize("name", ["p.jsonl", "p.parquet", "p.csv"])
@pytest.mark.parametrize("odd", ODD_ROWS)
def test_a_large_file_is_refused_as_a_small_one_is(read, monkeypatch, name, odd):
    def refusal():
        with pytest.raises(InputError) as error:
            Task("regex", pattern=".").check(read(name, as_file(name, rows)))
        return str(error.value)

    # Rows that are longer, so that no spot check falls on the odd one.
    rows = [{**GOOD, "prompt": [CHAT[0], {**CHAT[1], "content": "a" * 99}]}] * 300
    rows[172] = ODD_ROWS[odd]
    if odd == "two labels":
        rows[0] = {**rows[0], "answer": "4"}
    small = refusal()
    monkeypatch.setattr(prompt_table, "CHECKED_WHOLE", 200)
    monkeypatch.setattr(prompt_table, "_SPOT_CHECKS", 3)
    monkeypatch.setattr(shapes, "_BATCH", 100)
    assert refusal() == small


@pytest.mark.parametrize(
    "odd",
    ['"label": [1]', '"label": "1", "label": "2"', '"label": "1",', '"a": ' + "[" * 10**6],
    ids=["type", "key twice", "not JSON", "nested"],
)
def test_a_large_file_that_arrow_cannot_read_is_checked_too(read, monkeypatch, odd):
    lines = [json.dumps({"prompt": "a" * 99, "label": "1"})] * 300
    lines[172] = '{"prompt": "a", ' + odd + "}"
    monkeypatch.setattr(prompt_table, "CHECKED_WHOLE", 200)
    monkeypatch.setattr(prompt_table, "_SPOT_CHECKS", 3)
    with pytest.raises(InputError, match=r"^p\.jsonl:173: "):
        Task().check(read("p.jsonl", "\n".join(lines)))


@pytest.mark.parametrize("name", ["p.jsonl", "p.parquet", "p.csv"])
def test_a_large_file_is_decoded_only_where_it_must_be(read, monkeypatch, name):
    rows = [{"prompt": f"q{n}", "label": str(n)} for n in range(100_001)]
    decoded, shape = [], shapes._shape
    monkeypatch.setattr(shapes, "_shape", lambda *given: decoded.append(1) or shape(*given))
    prompts = pickle.loads(pickle.dumps(read(name, as_file(name, rows))))
    assert (len(to_check(prompts)) <= 1001, len(decoded) < 100) == (True, True)
    assert pairs([prompts[-1], *prompts[5:7]]) == [(f"q{n}", str(n)) for n in (100_000, 5, 6)]
    rows[501]["label"] = None
    with pytest.raises(InputError, match=r"50[23]: this prompt has no label"):
        Task("regex", pattern=".").check(read(name, as_file(name, rows)))


def test_text_files_load_no_heavy_library(tmp_path):
    (tmp_path / "p.csv").write_text(sheet(), encoding="utf-8")
    script = """
import sys, rl_envs
rl_envs.Task("exact").check(rl_envs.read_prompts("p.csv"))
print(sorted({"torch", "transformers", "pyarrow", "numpy", "sympy"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"[]\n"
