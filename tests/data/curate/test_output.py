import datetime
import json

import pyarrow
import pyarrow.dataset
import pyarrow.parquet
import pytest

import rayapp
from rayapp.data.curate import output
from rayapp.data.read import pieces
from tests.crawls import curated, page, pages, recipe_of, written


def test_records_keep_their_fields_and_only_their_text_is_rewritten(tmp_path):
    records = [
        {"id": 2**70, "page": {"body": "Mail a@example.com now", "tags": [None, "é"]}, "reason": "theirs"},
        {"id": 2, "page": {"body": "b@example.com"}, "reason": "theirs"},
    ]
    recipe = recipe_of(tmp_path, records, column="page.body", redact=True, keep={"words": {"min": 2}})
    del recipe["model"], recipe["tokenizer"]
    kept, dropped = curated(tmp_path, recipe)
    assert kept == [records[0] | {"page": {"body": "Mail <EMAIL> now", "tags": [None, "é"]}}]
    assert dropped == [{"id": 2, "page": {"body": "<EMAIL>"}, "reason": "words", "original_reason": "theirs"}]
    assert not list(tmp_path.glob("runs/tokens/*.shard"))


def test_parquet_files_have_one_schema_whatever_their_records(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 2000)
    records = [{"text": page(n), "score": n, "url": None, "mixed": n, "meta": {}} for n in range(8)]
    records += [
        {"text": page(n), "score": 0.5, "url": "u", "mixed": "m", "meta": {"a": 1}, "new": [1], "none": {}}
        for n in range(7, 12)
    ]
    recipe = recipe_of(tmp_path, records, {"deduplicate": "exact"})
    rayapp.curate(recipe, output=tmp_path / "out", format="parquet", local=True)
    files = sorted(tmp_path.glob("out/kept/web/*.parquet"))
    assert len(files) > 3 and len({str(pyarrow.parquet.read_schema(one)) for one in files}) == 1
    rows = pyarrow.dataset.dataset(files).to_table().to_pylist()
    assert [one["text"] for one in rows] == pages(12)
    assert rows[-1] == records[-1] | {"mixed": '"m"', "none": "{}"}
    assert pyarrow.parquet.read_table(tmp_path / "out/dropped/web")["reason"].to_pylist() == ["deduplicate"]


def test_parquet_and_plain_text_as_json_lines(tmp_path):
    table = pyarrow.table(
        {
            "text": ["a", None, "b"],
            "day": [datetime.date(2020, 1, 2)] * 3,
            "raw": [b"\xff"] * 3,
            "x": [float("nan")] * 3,
        }
    )
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    (tmp_path / "in.txt").write_text("c\n\na\n")
    recipe = recipe_of(tmp_path, [], {"deduplicate": "exact"}, path=str(tmp_path / "in.*"), documents="line")
    kept, dropped = curated(tmp_path, recipe)
    assert kept == [{"text": text, "day": "2020-01-02", "raw": "/w==", "x": None} for text in "ab"] + [
        {"text": "c"}
    ]
    assert dropped == [{"text": "a", "reason": "deduplicate"}]


def test_parquet_keeps_its_types(tmp_path):
    types = {
        "id": "uint64",
        "pairs": pyarrow.map_(pyarrow.string(), pyarrow.int8()),
        "time": pyarrow.timestamp("ns"),
    }
    values = {"id": [2**63 + 1, 1], "pairs": [[("a", 1)], []], "time": [1_600_000_000_123_456_789, 1]}
    table = pyarrow.table(
        {"text": ["a", "b"]} | {name: pyarrow.array(values[name], types[name]) for name in types}
    )
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    rayapp.curate(
        recipe_of(tmp_path, [], path=str(tmp_path / "in.parquet")),
        output=tmp_path / "out",
        format="parquet",
        local=True,
    )
    assert pyarrow.parquet.read_table(tmp_path / "out/kept/web") == pyarrow.parquet.read_table(
        tmp_path / "in.parquet"
    )


def test_a_killed_job_writes_only_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 2000)
    recipe, calls, write_lines = recipe_of(tmp_path, pages(12), filters=["gopher"]), [], output._write_lines

    def dying(file, records):
        calls.append(records)
        if len(calls) == 3:
            raise KeyboardInterrupt
        write_lines(file, records)

    monkeypatch.setattr(output, "_write_lines", dying)
    with pytest.raises(KeyboardInterrupt):
        rayapp.curate(recipe, output=tmp_path / "out", local=True)
    assert "sources" not in json.loads((tmp_path / "out/curation.json").read_text())
    assert rayapp.curate(recipe, output=tmp_path / "out", local=True)["web"].kept == 12
    assert [one["text"] for one in written(tmp_path / "out/kept/web")] == pages(12)
    assert len(calls) == len(list(tmp_path.glob("out/kept/web/*"))) + 1


def test_nothing_is_mixed_in_or_replaced_unasked(tmp_path):
    recipe = recipe_of(tmp_path, pages(3), keep={"words": {"min": 1}})
    recipe["data"]["sources"] = {"../up": recipe["data"]["sources"]["web"]}
    rayapp.curate(recipe, output=tmp_path / "out", local=True)
    assert [one.name for one in (tmp_path / "out/kept").iterdir()] == ["..%2Fup"]
    with pytest.raises(rayapp.UserError, match="by other rules"):
        rayapp.curate(recipe, ["data.deduplicate=near"], output=tmp_path / "out", local=True)
    (tmp_path / "mine/kept").mkdir(parents=True)
    (tmp_path / "mine/curation.json").write_text("{}")
    with pytest.raises(rayapp.UserError, match="rayapp did not write it"):
        rayapp.curate(recipe, output=tmp_path / "mine", overwrite=True, local=True)
    for path in (tmp_path, tmp_path / "out/kept", tmp_path / "out/kept/*/*.jsonl"):
        with pytest.raises(rayapp.UserError, match="overlaps the input"):
            rayapp.curate(
                recipe,
                {"data.sources": {"a": str(path)}},
                output=tmp_path / "out",
                overwrite=True,
                local=True,
            )
