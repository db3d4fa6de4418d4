import csv
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from rayapp import UserError
from rayapp.data.read import formats, pieces, reader
from rayapp.data.read.files import find_sources
from rayapp.data.read.formats import BadRecord
from rayapp.data.read.reader import ReadOptions, SpanReader
from rayapp.recipe import Data
from tests.helpers import jsonl, sentences

TEXTS = ["plain", 'with, "quotes"; and\ttabs', "two\nlines", "naïve 東京 \u2028 🙂", "  indented"]


def table(delimiter, texts=TEXTS):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter, lineterminator="\n").writerows(
        [("id", "text"), *enumerate(texts)]
    )
    return output.getvalue()


CLEAN = {
    "jsonl": jsonl(TEXTS),
    "json": json.dumps([{"text": text} for text in TEXTS], indent=1, ensure_ascii=False),
    "csv": table(","),
    "tsv": table("\t"),
}


def cut(path, **reading):
    files = find_sources(Data(sources={"s": str(path)}), ["s"], "/unused")["s"].train
    return pieces.cut_into_pieces(files, ["x"] * len(files), ReadOptions(**reading))


def read(path, **reading):
    """Records with their lines in the whole file."""
    found, lines_before = [], 0
    for piece in cut(path, **reading):
        reader = SpanReader(piece.spans[0], piece.reading)
        found += [record._replace(line=record.line + lines_before) for record in reader]
        lines_before += reader.lines
    return found


def texts(path, **reading):
    return [record.text for record in read(path, **reading)]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


SAVINGS = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: f"\n \n{text}\n\n",
    "no final newline": lambda text: text.rstrip("\n"),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("extension", CLEAN)
def test_the_way_a_file_was_saved_changes_nothing(save, extension, saving):
    assert texts(save(f"data.{extension.upper()}", SAVINGS[saving](CLEAN[extension]))) == TEXTS


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(
    ("documents", "expected"),
    [("file", ["  a\nb\n \n\nc"]), ("paragraph", ["  a\nb", "c"]), ("line", ["  a", "b", "c"])],
)
def test_plain_text(save, saving, documents, expected):
    assert texts(save("notes.TXT", SAVINGS[saving]("  a\nb\n \n\nc\n")), documents=documents) == expected


@pytest.mark.parametrize(("suffix", "codec"), [("GZ", "gzip"), ("zst", "zstd")])
@pytest.mark.parametrize("extension", CLEAN)
def test_compressed_files_with_several_members(save, extension, suffix, codec):
    content = CLEAN[extension].encode()
    members = b"".join(pyarrow.compress(part, codec, asbytes=True) for part in (content[:30], content[30:]))
    assert texts(save(f"data.{extension}.{suffix}", members)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("semicolons.csv", table(";")),
        ("capital.csv", table(",").replace("id,text", "ID,Text ")),
        ("empty-rows.csv", table(",") + ",\n,,\n"),
        ("lines.json", jsonl(TEXTS)),
        ("strings.json", json.dumps(TEXTS)),
        ("joined.jsonl", jsonl(TEXTS[:2]) + "\ufeff" + jsonl(TEXTS[2:])),
        ("nulls.jsonl", '{"text": null, "score": NaN}\n{"text": " "}\n' + jsonl(TEXTS)),
    ],
)
def test_other_habits(save, name, content):
    assert texts(save(name, content)) == TEXTS


def test_choice_of_column(save):
    assert texts(save("a.jsonl", jsonl(TEXTS, "body")), column="body") == TEXTS


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("name", "documents"), [("a.jsonl", "file"), ("a.txt", "line"), ("a.txt", "paragraph")]
)
def test_byte_ranges_give_the_records_and_lines_of_the_whole(save, monkeypatch, name, documents, seed):
    rng = random.Random(seed)
    lines = jsonl(sentences(60, seed)).splitlines()
    path = save(
        name, "\ufeff" + "".join(line + rng.choice(["\n", "\r\n", "\n\n", "\n \r\n"]) for line in lines)
    )
    whole = read(path, documents=documents)
    monkeypatch.setattr(pieces, "PIECE_BYTES", rng.choice([1, 7, 50, 333]))
    assert len(cut(path)) > 10
    assert read(path, documents=documents) == whole


def test_a_long_text_is_cut_at_line_ends_and_loses_nothing(save, monkeypatch):
    lines = sentences(200)
    monkeypatch.setattr(formats, "MAX_DOCUMENT_CHARS", 300)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 2000)
    documents = read(save("a.txt", "\n".join(lines)))
    assert len(documents) > 20
    assert "\n".join(document.text for document in documents).split("\n") == lines
    assert all(document.text.startswith(lines[document.line - 1]) for document in documents)


def test_parquet_is_shared_by_row_groups(tmp_path, monkeypatch):
    rows = sentences(100)
    pyarrow.parquet.write_table(
        pyarrow.table({"id": range(100), "text": rows}), tmp_path / "a.parquet", row_group_size=10
    )
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1500)
    assert len(cut(tmp_path / "a.parquet")) > 2
    assert read(tmp_path / "a.parquet") == list(enumerate(rows, 1))


def test_a_json_array_is_streamed(save, monkeypatch):
    monkeypatch.setattr(formats._JsonWindow, "_READ_CHARS", 5)
    assert read(save("a.json", CLEAN["json"])) == [(2 + 3 * n, text) for n, text in enumerate(TEXTS)]


def test_a_long_string_with_escapes_is_read_across_windows(save, monkeypatch):
    monkeypatch.setattr(formats._JsonWindow, "_READ_CHARS", 5)
    long = ['say "so" \\ é' * count for count in range(1, 30)]
    assert texts(save("a.json", json.dumps([{"text": text} for text in long]))) == long


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", '{"body": "a"}', "a.jsonl:1: there is no column 'text' (found: 'body')"),
        ("a.jsonl", '{"text": 5}', "a.jsonl:1: 'text' should hold text, not 5"),
        ("a.jsonl", "[1, 2]", "a.jsonl:1: a record should be an object"),
        ("a.jsonl", '{"text": "\\ud800"}', "a.jsonl:1: not valid JSON"),
        ("a.jsonl", "[" * 100_000, "a.jsonl:1: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "a.jsonl:2: this is not UTF-8"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "a.json:3: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n', "a.json:3: not valid JSON"),
        ("a.json", '[{"text": "a"}]'.encode("utf-16"), "a.json:1: this is not UTF-8"),
        ("a.json", "[" * 100_000, "a.json:1: not usable JSON"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "a.csv:4: this row has 3 fields and the header has 2"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "a.csv:2: a quotation mark is out of place"),
        ("a.csv", "My table\nid,text\n1,a\n", "The first line must be the header"),
        ("a.txt", "a\nb\né".encode("cp1252"), "a.txt:3: this is not UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), "a.txt:1: this is not UTF-8"),
        ("a.parquet", "no parquet", "Cannot read"),
        ("a.txt.gz", pyarrow.compress(b"text " * 999, "gzip", asbytes=True)[:-9], "Cannot read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named_by_file_and_line(save, name, content, message):
    with pytest.raises(UserError) as caught:
        read(save(name, content))
    assert message in str(caught.value)


def test_a_bad_line_in_a_later_piece_has_its_line_in_the_file(save, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 500)
    with pytest.raises(UserError, match=r"a\.jsonl:51: "):
        read(save("a.jsonl", jsonl(sentences(50)) + "oops\n"))


@pytest.mark.parametrize("piece_bytes", [64, 1 << 20])
def test_records_past_the_limit_are_refused_or_skipped(save, monkeypatch, piece_bytes):
    monkeypatch.setattr(formats, "MAX_RECORD_CHARS", 100)
    monkeypatch.setattr(reader, "_SEARCH_BYTES", 404)
    monkeypatch.setattr(pieces, "PIECE_BYTES", piece_bytes)
    path = save("a.jsonl", jsonl(["before", "東" * 900, "after"]))
    with pytest.raises(UserError, match=r"a\.jsonl:2: this record is longer than the limit"):
        read(path)
    assert read(path, skip_bad_records=True) == [(1, "before"), BadRecord(2, formats.TOO_LONG), (3, "after")]


def test_a_table_that_never_quotes(save):
    path = save("a.tsv", 'text\tlabel\n"Hello," she said\t1\n')
    with pytest.raises(UserError, match="set the source's 'quotes' to false"):
        read(path)
    assert texts(path, quotes=False) == ['"Hello," she said']
