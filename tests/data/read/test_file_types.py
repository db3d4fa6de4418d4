"""Arrow, saved data sets, WET, compression, numbered parts, and files that are not what they are named."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import random
import shutil
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayapp import UserError
from rayapp.data.prepare.source_warnings import file_warnings
from rayapp.data.read import pieces
from rayapp.data.read.file_types import type_by_name
from rayapp.data.read.files import find_files, find_sources
from rayapp.data.read.formats import BadRecord
from rayapp.data.read.reader import ReadOptions, Span, SpanReader
from rayapp.recipe import Data
from tests.helpers import jsonl

TEXTS = ["plain", "two\nlines", "naïve 東京 🙂", "WARC/1.0\n\nContent-Length: 3"]
LINES = jsonl(TEXTS).encode()
PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def found(path, **source):
    data = Data(sources={"s": {"path": path, **source}})
    files = find_sources(data, ["s"], "/unused")
    return files["s"], file_warnings(data, files)


def values(files, **reading):
    return [
        record[1] for file in files for record in SpanReader(Span(file, file.size), ReadOptions(**reading))
    ]


def texts(path, **reading):
    return values(found(path)[0].train, **reading)


def arrow(form, table=None, **options):
    table, sink = table or pa.table({"id": range(len(TEXTS)), "text": TEXTS}), io.BytesIO()
    with form(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=3)
    return sink.getvalue()


def parquet(table=None):
    pq.write_table(table or pa.table({"text": TEXTS}), sink := io.BytesIO())
    return sink.getvalue()


def warc(kind, body):
    content = body if isinstance(body, bytes) else body.encode()
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: http://a.example/\r\nContent-Length: {len(content)}"
    return f"{head}\r\n\r\n".encode() + content + b"\r\n\r\n"


WET = [warc("warcinfo", "software: a crawler\r\n"), *(warc("conversion", f"{text}\n") for text in TEXTS)]
STREAM = arrow(pa.ipc.new_stream)
READABLE = {
    "a.arrow": STREAM,
    "file.arrow": arrow(pa.ipc.new_file),
    "a.feather": arrow(pa.ipc.new_file, compression="lz4"),
    "a.arrow.xz": lzma.compress(STREAM),
    "file.arrow.gz": gzip.compress(arrow(pa.ipc.new_file)),
    "joined.arrow": b"".join(arrow(pa.ipc.new_stream, pa.table({"text": [one]})) for one in TEXTS),
    "a.parquet.bz2": bz2.compress(parquet()),
    "a.parquet.gzip": parquet(),
    "a.wet": b"".join(WET),
    "a.warc.wet.gz": b"".join(map(gzip.compress, WET)),
    "a.JSONL.XZ": lzma.compress(LINES[:30]) + b"\0" * 8 + lzma.compress(LINES[30:]) + b"\0" * 4,
    "a.jsonl.bz2": bz2.compress(LINES[:30]) + bz2.compress(LINES[30:]),
    "misnamed.jsonl.gz": bz2.compress(LINES),
    "a.jsonl.00001": LINES,
    "a.jsonl.00001.gz": gzip.compress(LINES),
    "a.jsonl.xz.00001": lzma.compress(LINES),
    "a.jsonl.txt": LINES,
    "a.data": b"\xef\xbb\xbf\n" + LINES,
    "part-00000": LINES,
    "export": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "part-00001": gzip.compress(LINES),
    "records.xz": lzma.compress(LINES),
    "000000_0": parquet(),
    "a.ipc": STREAM,
    "crawl": b"".join(WET),
}


@pytest.mark.parametrize("name", READABLE)
def test_each_form_gives_the_same_documents(name):
    assert texts(save(name, READABLE[name])) == TEXTS
    assert values(find_files([name])) == TEXTS


@pytest.mark.parametrize(
    "number", [".00001", ".1", "-00001-of-00064", "_07", "07", ".part3", ".part-0003", ".aa", ".shard_2.5"]
)
def test_spellings_of_a_part_s_number(number):
    assert type_by_name(f"d/a.b.csv{number}")[:2] == ("csv", None)
    assert (
        type_by_name(f"a.json.gz{number}")[:2] == type_by_name(f"a.json{number}.gz")[:2] == ("json", "gzip")
    )


@pytest.mark.parametrize("name", ["a.jsonl.md5", "a.csv.sha256", "a.json5", "a.json.py", "a.bin.1", "ls.1"])
def test_other_endings_are_no_numbers(name):
    assert type_by_name(name).format == "text"


def test_a_comment_above_json_lines_does_not_make_them_plain_text():
    with pytest.raises(UserError, match=r"a\.out:1: not valid JSON"):
        texts(save("a.out", b"// exported today\n" + LINES))


def test_a_long_first_record_does_not_hide_json_lines():
    long = ["word " * 50_000, "short"]
    assert texts(save("a.out", jsonl(long))) == long


@pytest.mark.parametrize(
    "content", ['{"cells": []}\n', "{braces}\n{in prose}\n", "BZh is a prefix\n", "RIFF raff"]
)
def test_text_that_only_resembles_something_else_stays_text(content):
    assert texts(save("a.other", content)) == [content.strip()]


def test_a_stated_format_overrules_the_content():
    assert values(found(save("a.jsonl.00001", LINES), format="text")[0].train) == [LINES.decode().strip()]


@pytest.mark.parametrize("codec", PACKERS)
def test_no_damage_to_a_compressed_file_loses_records_in_silence(codec):
    first, second = PACKERS[codec](LINES), PACKERS[codec](LINES)
    cuts = [first + second[:end] for end in range(1, len(second), 7)]
    for content in [*cuts, first[:-1], first + b"?" + second[1:], LINES]:
        with pytest.raises(UserError, match=rf"Cannot read a\.jsonl\.{codec}: "):
            texts(save(f"a.jsonl.{codec}", content), skip_bad_records=True)


@pytest.mark.parametrize("name", ["a.arrow", "file.arrow"])
def test_an_arrow_file_that_is_cut_anywhere_is_refused(name):
    for end in range(4, len(READABLE[name]), 4):
        with pytest.raises(UserError, match="Cannot read"):
            texts(save(name, READABLE[name][:end]))


def test_parts_that_were_cut_by_size_are_to_be_joined():
    packed = gzip.compress(LINES)
    for name, content in {
        "a.jsonl.00": LINES[:30],
        "a.jsonl.01": LINES[30:],
        "a.jsonl.gz.00": packed[:40],
        "a.jsonl.gz.01": packed[40:],
    }.items():
        with pytest.raises(UserError, match="join the parts with `cat`"):
            texts(save(name, content))


def test_a_wet_record_has_its_line_and_its_address():
    file = find_files([save("a.wet", b"".join(WET))])[0]
    lines = [record.line for record in SpanReader(Span(file, file.size), ReadOptions())]
    assert [b"".join(WET).split(b"\n")[line - 1] for line in lines] == [b"WARC/1.0\r"] * 4
    assert values([file], column="url") == ["http://a.example/"] * 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WET[0] + WET[1][:-6], "a.wet:9: the file ends within this record"),
        (WET[0] + WET[1][:30], "a.wet:9: this record's headers do not end"),
        (WET[1].replace(b"plain", b"plainer and longer") + WET[2], "by the Content-Length of the one before"),
        (WET[0] + warc("response", "HTTP/1.1 200 OK\r\n\r\n<html>"), "Use the crawl's WET files"),
        (warc("conversion", "é".encode("cp1252")), "a.wet:1: this page is not UTF-8"),
    ],
    ids=["body", "headers", "length", "responses", "encoding"],
)
def test_a_bad_wet_file(content, message):
    with pytest.raises(UserError, match=message):
        texts(save("a.wet", content))


def archive(kind):
    sink = io.BytesIO()
    if kind == "tar":
        with tarfile.open(fileobj=sink, mode="w") as file:
            file.add(save("inner.jsonl", LINES))
    else:
        with zipfile.ZipFile(sink, "w") as file:
            file.writestr(kind, LINES)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "make", "said"),
    [
        ("a.zip", lambda: archive("a.jsonl"), "a zip archive"),
        ("a.xlsx", lambda: archive("[Content_Types].xml"), "an office document"),
        ("excel.csv", lambda: archive("[Content_Types].xml"), "an office document"),
        ("a.tar.gz", lambda: gzip.compress(archive("tar")), "a tar archive"),
        ("a.pkl", lambda: pickle.dumps(TEXTS), "a Python pickle"),
        ("a.pdf", lambda: b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n1 0 obj\n", "a PDF document"),
        ("picture.txt", lambda: b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a PNG image"),
        ("a.dat", lambda: random.Random(0).randbytes(2000), "a binary file"),
        ("packed.jsonl", lambda: gzip.compress(LINES), "compressed with gzip"),
        ("columns.json", parquet, "Parquet"),
        (
            "a.parquet",
            lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "a Git LFS pointer",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_text_is_named_for_what_it_is(name, make, said):
    with pytest.raises(UserError, match=f"{name}: this is {said}") as caught:
        texts(save(name, make()))
    assert "UTF-8" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-32"])
def test_text_in_another_encoding_is_to_be_saved_again(encoding):
    with pytest.raises(UserError, match="Save the file as UTF-8"):
        texts(save("notes", "Un café, s'il vous plaît.\n".encode(encoding)))


def test_no_line_of_a_skipped_binary_file_is_a_document():
    (file,) = found(save("a.tar", archive("tar")))[0].train
    (record,) = SpanReader(Span(file, file.size), ReadOptions(documents="line", skip_bad_records=True))
    assert isinstance(record, BadRecord) and "tar archive" in record.cause


def test_files_that_are_read_as_before_keep_their_pieces_names():
    for name, content in {
        "a.jsonl": LINES,
        "b.csv": "text\na\n",
        "c": "words",
        "d.png": b"\x89PNG\0",
    }.items():
        save(f"d/{name}", content)
    (piece,) = pieces.cut_into_pieces(found("d")[0].train, list("abcd"), ReadOptions())
    assert piece.fingerprint == "bed1eb115b2584c0ae1c365e70242dea"


@pytest.fixture(scope="module")
def saved_dict(tmp_path_factory):
    import datasets

    folder = tmp_path_factory.mktemp("saved") / "dict"
    splits = {"train": TEXTS, "validation": ["to validate"], "test": ["to test"]}
    made = {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in splits.items()}
    datasets.DatasetDict(made).save_to_disk(folder, num_shards={"train": 2})
    datasets.load_from_disk(folder)["train"].map(lambda row: {"text": "cached"})
    assert list(folder.glob("train/cache-*.arrow"))
    return folder


@pytest.fixture
def saved(saved_dict):
    return shutil.copytree(saved_dict, "data/saved")


@pytest.mark.parametrize("path", ["data", "data/saved", "data/saved/", "data/saved/**", "data/saved/*"])
def test_a_dataset_dict_gives_its_training_split_and_says_so(saved, path):
    files, (warning,) = found(path)
    assert values(files.train) == TEXTS
    assert "left out: data/saved/test, data/saved/validation." in warning


def test_splits_are_named_by_their_folders(saved):
    files, warnings = found(f"{saved}/train", validation=f"{saved}/test")
    assert (values(files.train), values(files.validation), warnings) == (TEXTS, ["to test"], [])
    files, (warning,) = found(saved, validation=saved)
    assert values(files.validation) == ["to validate"] and "left out: data/saved/test." in warning
    with pytest.raises(UserError, match="DatasetDict with the splits test, train, validation"):
        find_files([saved])


def test_a_file_that_someone_added_to_a_saved_data_set_is_named(saved):
    save(f"{saved}/train/more.jsonl", LINES)
    files, (warning,) = found(f"{saved}/train")
    assert values(files.train) == TEXTS and "left out: data/saved/train/more.jsonl." in warning


def test_a_glob_of_arrow_files_warns_of_caches_and_of_held_out_splits(saved):
    strays, held_out = found(f"{saved}/*/*.arrow")[1]
    assert "train/cache-" in strays and "saved/test/data-00000" in held_out


def test_an_incomplete_saved_data_set_is_refused(saved):
    Path(saved, "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"lists data-00001-of-00002\.arrow, which is missing"):
        found(saved)
    shutil.rmtree(f"{saved}/train")
    with pytest.raises(UserError, match="lists train, which is missing"):
        found(saved)


def test_values_that_are_stored_as_json_text_are_objects_again():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": [{"text": "Hello"}]}]
    stored = pa.ListArray.from_arrays([0, 2], pa.array(map(json.dumps, turns), pa.json_()))
    name = save("a.arrow", arrow(pa.ipc.new_stream, pa.table({"messages": stored})))
    assert texts(name, fields=True) == [{"messages": turns}]


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ("a.jsonl b.jsonl MD5SUMS", "do not look like data, but are trained on: d/MD5SUMS."),
        ("a.txt b.txt a.txt.sha256 LICENSE", "trained on: d/LICENSE, d/a.txt.sha256."),
        ("a.jsonl b.jsonl urls.txt", "trained on: d/urls.txt."),
        ("train.jsonl test.jsonl", "held-out data, but are trained on: d/test.jsonl."),
        ("a.txt a.txt.gz", "both are trained on: d/a.txt.gz."),
        ("records.txt", "look like JSON, but are read as plain text: d/records.txt."),
        ("a.jsonl.00001 a.jsonl.00002 README.md", None),
        ("train.py test_it.py lib/LICENSE", None),
    ],
)
def test_warnings_of_files(names, said):
    for name in names.split():
        content = LINES if ".jsonl" in name or "records" in name else b"a few words\n"
        save(f"d/{name}", gzip.compress(content) if name.endswith(".gz") else content)
    assert [said in warning for warning in found("d")[1]] == [True] * bool(said)


@pytest.mark.parametrize(
    ("content", "warned"),
    [
        ("id,text\n" + '1,"a, b"\n' * 5, True),
        ("id\ttext\n" + "1\ta\n" * 5, True),
        ("Well, then\n" + "a, b\n" * 5, False),
        ("one,two\n" + "a, b\nc\n" * 5, False),
    ],
    ids=["commas", "tabs", "prose", "uneven"],
)
def test_a_table_that_is_read_as_text_is_named(content, warned):
    save("d/part-00000", content.encode())
    assert ["look like tables" in warning for warning in found("d")[1]] == [True] * warned


def test_arrows_maps_are_objects():
    column = pa.array([[("city", "Lima")]], pa.map_(pa.string(), pa.string()))
    name = save("a.parquet", parquet(pa.table({"arguments": column})))
    assert texts(name, fields=True) == [{"arguments": {"city": "Lima"}}]


NESTED = [{"meta": {"body": text, "n": 1}, "a.b": "dotted", "a": {"b": "nested"}} for text in [*TEXTS, None]]
WITH_PATHS = {
    "a.jsonl": "".join(json.dumps(record) + "\n" for record in NESTED),
    "a.json": json.dumps(NESTED),
    "a.parquet": parquet(pa.Table.from_pylist(NESTED)),
    "a.arrow": arrow(pa.ipc.new_stream, pa.Table.from_pylist(NESTED)),
    "a.csv": "meta,a.b\n"
    + "".join('"{}",dotted\n'.format(json.dumps(one["meta"]).replace('"', '""')) for one in NESTED),
}


@pytest.mark.parametrize("name", WITH_PATHS)
def test_a_column_may_be_a_dotted_path(name):
    assert texts(save(name, WITH_PATHS[name]), column="meta.body") == TEXTS
    assert texts(name, column="a.b") == ["dotted"] * 5
    with pytest.raises(UserError, match=r"no column 'meta.text' \(found: 'meta.body', 'meta.n'\)"):
        texts(name, column="meta.text")
