"""The lengths reader on what the standard library's writers make of random rows."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_dpsched._files import read_samples

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)

ROWS = st.lists(
    st.tuples(
        st.integers(1, 2**31 - 1),
        st.sampled_from(["a", "b", "é", "è", "7"]),
        st.text(' ,;|\t\n"#ñ€x1', max_size=6),
    ),
    min_size=1,
    max_size=6,
)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
NEWLINES = st.sampled_from(["\n", "\r\n", "\r"])
NAMES = st.sampled_from(["length", "Total Length", "numTokens", "TOTAL-LENGTH"])
SPELLINGS = st.sampled_from(["{}", "{:,}", "{:.1f}", "{:.18e}", " {} "])


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "samples"

    def read(data):
        path.write_bytes(data)
        return read_samples(path)

    return read


def check(found, rows):
    """An id matters only in which samples share it."""
    lengths, ids, _ = map(list, zip(*rows, strict=True))
    assert found[0] == lengths
    assert [found[1].index(one) for one in found[1]] == [ids.index(one) for one in ids]


@seeded
@given(ROWS, NAMES, SPELLINGS, st.sampled_from(",;\t|"), NEWLINES, ENCODINGS)
def test_any_table_reads_back(read, rows, name, spelling, delimiter, newline, encoding):
    text = io.StringIO()
    table = [["note", name, "rollout_id"], *([c, spelling.format(a), b] for a, b, c in rows)]
    csv.writer(text, delimiter=delimiter).writerows(table)
    check(read(text.getvalue().replace("\r\n", newline).encode(encoding)), rows)


@seeded
@given(ROWS, NAMES, st.sampled_from([None, 2]), st.booleans(), NEWLINES, ENCODINGS)
def test_any_json_reads_back(read, rows, name, indent, lines, newline, encoding):
    entries = [{name: a, "rollout_id": b, "note": c} for a, b, c in rows]
    documents = entries if lines else [{"samples": entries}]
    text = "\n".join(json.dumps(each, indent=indent, ensure_ascii=False) for each in documents)
    check(read(text.replace("\n", newline).encode(encoding)), rows)


@seeded
@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=4), st.sampled_from([", ", "; ", "\n"]))
def test_grouped_digits_in_a_list_are_never_read_as_more_samples(read, lengths, separator):
    assert read(separator.join(map(str, lengths)).encode())[0] == lengths
    if max(lengths) > 999:
        with pytest.raises(ValueError, match="comma"):
            read(separator.join(f"{length:,}" for length in lengths).encode())


PIECES = [b"length", b"samples", b"12", b"\xff\xfe", b"\xef\xbb\xbf", b"null", b"1e999", b"```"]


@seeded
@given(st.lists(st.sampled_from([*PIECES, *(bytes([c]) for c in b'[]{}",:\n #\0\x81')])))
def test_anything_else_gives_lengths_or_names_the_file(read, pieces):
    try:
        lengths, ids = read(b"".join(pieces))
    except ValueError as error:
        assert "samples" in str(error).split()[0]  # noqa: PT017
    else:
        assert len(lengths) == len(ids) > 0
        assert all(type(length) is int and length > 0 for length in lengths)
