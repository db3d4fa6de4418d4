import gzip
import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from rayapp import UserError
from rayapp.tabular.config.schema import read_config
from rayapp.tabular.data import preparation, sheet
from rayapp.tabular.data.batches import training_batches
from rayapp.tabular.data.encoding import encode, original_units
from rayapp.tabular.data.preparation import Sources, prepare, table_to_predict
from rayapp.tabular.data.rows import to_arrow
from rayapp.tabular.data.splitting import split_sizes
from tests.tables import EVERY_TYPE, config_of, rows_of, write_csv

CLEAN = 'n,kind,text,y\n1.5,a,"one, two",yes\n,b,"three\nfour",no\n1200.25,,five,yes\n'
CONFIG = config_of(["n:number", "kind:category", "text:text"], ["y:binary"])
ALL_FOR_TRAINING = {"split": {"probabilities": [1, 0, 0]}}


def prepared(path, config=CONFIG, seed=0, map=map):
    config = read_config({"preprocessing": ALL_FOR_TRAINING} | config)
    return prepare(config, Sources({"dataset": str(path)}), seed, None, map, print)


def contents(found):
    splits = {
        name: {key: to_arrow(one).to_pylist() for key, one in rows.columns.items()}
        for name, rows in found.splits.items()
    }
    return found.metadata, splits


def saved(folder, content, name="t.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def column(folder, cells, kind, **preprocessing):
    """Its metadata and its encoded values."""
    feature = {"name": "c", "type": kind, "preprocessing": preprocessing}
    path = write_csv(folder / "c.csv", [{"c": cell, "y": 1} for cell in cells])
    metadata, splits = contents(prepared(path, config_of([feature], ["y:number"])))
    return metadata["c"], splits["training"]["c"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("t.csv", 'n;kind;text;y\n1,5;a;one, two;yes\nNA;b;"three\nfour";no\n1.200,25;#N/A;five;yes\n;;;\n'),
        (
            "t.csv",
            'n, kind, text, y\n1.5, a, "one, two", yes\n\n?, b, "three\nfour", no\n"1,200.25", NA, five , yes',
        ),
        (
            "t.csv",
            '\n,N,Kind ,text,y,\n0,1.5,a,"one, two",yes,\n,,,,,\n1,nan,b,"three\nfour",no,\n2,1.20025e3,,five,yes,\n',
        ),
        ("t.tsv", 'n\tkind\ttext\ty\n1.5\ta\tone, two\tyes\n\tb\t"three\nfour"\tno\n1200.25\t\tfive\tyes\n'),
        ("t.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
    ],
)
def test_a_table_as_people_save_it_is_the_clean_one(tmp_path, name, content):
    assert contents(prepared(saved(tmp_path, content, name))) == contents(
        prepared(saved(tmp_path, CLEAN, "clean.csv"))
    )


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.parquet", lambda frame, path: frame.set_index(frame.index[::-1]).to_parquet(path)),
        ("t.json", lambda frame, path: frame.to_json(path)),
        ("t.json", lambda frame, path: frame.to_json(path, orient="records", indent=2)),
        ("t.jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
    ],
)
def test_what_pandas_writes_is_the_same_table(tmp_path, name, write):
    rows = rows_of(30)
    rows[0] |= {"x": "", "colour": "", "point": ""}
    path = write_csv(tmp_path / "t.csv", rows)
    frame = pd.read_csv(path)
    frame["point"] = [
        list(map(float, cell.split())) if isinstance(cell, str) else None for cell in frame["point"]
    ]
    write(frame, tmp_path / name)
    assert contents(prepared(tmp_path / name, EVERY_TYPE)) == contents(prepared(path, EVERY_TYPE))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.partition("\n")[2], "has no column 'n' .* first line must name the columns"),
        ("0,0,a,b\n1,2,a,b\n", "names '0' twice. The first line must name"),
        ("Sales in 2024,,,\n" + CLEAN, r"t.csv:2: this row has 4 fields .* no title above it"),
        ("n,kind,text,y\n", "has no rows"),
        ("", "has no rows"),
        (CLEAN.replace("1200.25", "12 kg"), r"t.csv:5: in the column 'n', '12 kg' is not a number"),
        (CLEAN.replace("1200.25", "inf"), "t.csv:5: .* not a finite number"),
        ('n,kind,text,y\n"1,200",a,b,yes\n', "'1,200' may mean 1200 or 1.2"),
        (CLEAN.replace("yes", "maybe", 1), "'y' has 3 values"),
        (CLEAN.encode("utf-16"), "not UTF-8 text"),
        (CLEAN.replace("five", "café").encode("cp1252"), "t.csv:5: this is not UTF-8 text"),
        ("n,kind,text,y\n1,a,b,\n", "No row is left to train on: 1 of 1 rows have no cell in 'y'"),
        (CLEAN.replace("five", '"five'), "t.csv:5: a quotation mark is out of place.$"),
    ],
)
def test_an_ambiguous_or_bad_table_names_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        prepared(saved(tmp_path, content))


def test_other_formats_and_oversized_tables_are_refused(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="xlsx: this format is not supported"):
        prepared(saved(tmp_path, CLEAN, "t.xlsx"))
    monkeypatch.setattr(sheet, "MAX_TABLE_BYTES", 10)
    with pytest.raises(UserError, match="over the limit"):
        prepared(saved(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("fill_with_const", [7, 7]),
        ("fill_with_mean", [3, 3]),
        ("fill_with_mode", [4, 4]),
        ("ffill", [1, 1]),
        ("bfill", [1, 4]),
        ("drop_row", None),
    ],
)
def test_missing_cells_are_filled_as_asked(tmp_path, strategy, expected):
    _, values = column(
        tmp_path,
        ["", 1, "", 4, 4],
        "number",
        normalization=None,
        missing_value_strategy=strategy,
        fill_value=7,
    )
    assert values == ([expected[0], 1, expected[1], 4, 4] if expected else [1, 4, 4])


@pytest.mark.parametrize(
    ("name", "expected"),
    [("zscore", [-1, 0, 1]), ("minmax", [0, 0.5, 1]), ("iq", [-1, 0, 1]), ("log1p", np.log([2, 4, 6]))],
)
def test_normalization_and_its_inverse(tmp_path, name, expected):
    metadata, values = column(tmp_path, [1, 3, 5], "number", normalization=name)
    assert values == pytest.approx(expected)
    feature = read_config(
        config_of([{"name": "c", "type": "number", "preprocessing": {"normalization": name}}], ["y:number"])
    ).features[0]
    assert original_units(np.array(values), feature, metadata) == pytest.approx([1, 3, 5])
    assert np.isfinite(column(tmp_path, [0.1] * 3, "number", normalization=name)[1]).all()


def test_vocabularies_and_ids(tmp_path):
    metadata, ids = column(
        tmp_path, ["b a", "a <EOS> c", "", "a b c d"], "sequence", most_common=2, max_sequence_length=5
    )
    assert (
        metadata["idx2str"] == ["<EOS>", "<SOS>", "<PAD>", "<UNK>", "a", "b"]
        and metadata["max_sequence_length"] == 5
    )
    assert ids == [[1, 5, 4, 0], [1, 4, 3, 3, 0], [1, 3, 0], [1, 4, 5, 3, 0]]
    assert column(tmp_path, ["Hi, you!"], "text")[0]["idx2str"][4:] == ["!", ",", "Hi", "you"]
    assert column(tmp_path, ["b", " a", "a", "None"], "category")[0]["idx2str"] == ["a", "None", "b"]
    metadata, ids = column(tmp_path, ["b", "a", "a", "c"], "category", most_common=1)
    assert (metadata["idx2str"], ids) == (["<UNK>", "a"], [0, 1, 1, 0])
    assert column(tmp_path, ["a b a"], "set")[1] == [[1, 2]] and column(tmp_path, ["a b a"], "bag")[1] == [
        [1, 2, 1]
    ]
    assert column(tmp_path, ["1 2", ""], "vector")[1] == [[1, 2], [0, 0]]
    with pytest.raises(UserError, match=r"c.csv:3: .* should hold 2 numbers"):
        column(tmp_path, ["1 2", "3"], "vector")
    with pytest.raises(UserError, match="'y' needs two labels or more"):
        prepared(tmp_path / "c.csv", config_of(["c:text"], ["y:category"]))


def test_truth_values(tmp_path):
    assert column(tmp_path, ["YES", "t", "1.0", "-1", "No", ""], "binary")[1] == [True] * 3 + [False] * 3
    assert "bool2str" not in column(tmp_path, ["0", "1"], "binary")[0]
    metadata, values = column(tmp_path, ["cat", "dog"], "binary", fallback_true_label="dog")
    assert (metadata["bool2str"], values) == (["cat", "dog"], [False, True])
    assert column(tmp_path, ["yes", "maybe"], "binary")[1] == [True, False]
    assert column(tmp_path, ["no", "perhaps"], "binary")[1] == [False, True]
    cells = ["yes", "no", "maybe"]
    assert column(tmp_path, cells, "binary", fallback_true_label=True)[1] == [True, False, False]
    assert column(tmp_path, cells, "binary", fallback_true_label="maybe")[1] == [True, False, True]


def test_a_fill_value_is_read_as_its_writer_meant_it(tmp_path):
    assert column(tmp_path, ["yes", "no", ""], "category", fill_value=False)[0]["idx2str"] == ["no", "yes"]
    assert column(tmp_path, ["a", ""], "category", fill_value=None)[0]["idx2str"] == ["<UNK>", "a"]


def test_an_accent_is_part_of_its_word_however_it_is_stored(tmp_path):
    assert column(tmp_path, ["caf\u00e9", "cafe\u0301"], "text")[0]["idx2str"][4:] == ["caf\u00e9"]


def test_a_column_is_found_under_ludwigs_spelling_and_a_lone_missing_cell_is_a_row(tmp_path):
    found = sheet.read_sheet(str(saved(tmp_path, 'Sepal.Length\n1\n""\n\n2\n')), columns=["Sepal_Length"])
    assert found.column("Sepal_Length").to_pylist() == ["1", None, "2"]


def test_defaults_reach_every_encoder_of_their_type_and_no_targets_cells():
    shared = {"encoder": {"dropout": 0.5}, "preprocessing": {"missing_value_strategy": "fill_with_mean"}}
    inputs = [{"name": "x", "type": "number", "encoder": "dense"}]
    config = read_config(
        config_of(inputs, ["y:number"], defaults={"number": shared}, trainer={"learning_rate": "0.1"})
    )
    assert (config.input_features[0].encoder.dropout, config.trainer.learning_rate) == (0.5, 0.1)
    assert [one.preprocessing.missing_value_strategy for one in config.features] == [
        "fill_with_mean",
        "drop_row",
    ]


def test_a_label_is_found_again_after_pandas_or_a_spreadsheet_has_respelt_it(tmp_path):
    content = config_of(["c:category"], ["y:number"])
    metadata = prepared(saved(tmp_path, "c,y\n1,0\n2,0\nTrue,0\n"), content).metadata
    config, cells = read_config(content), sheet.sheet_of("new", {"c": [2.0, "TRUE", "other"]}, 3)
    table = table_to_predict(cells, config, metadata, False, "full", 0)
    assert encode(config, metadata, (0, table)).columns["c"].tolist() == [1, 2, 0]


def test_the_sizes_of_a_random_split_are_exact():
    assert [split_sizes(rows, [0.7, 0.1, 0.2]) for rows in (600, 100, 25, 30)] == [
        [420, 60, 120],
        [70, 10, 20],
        [17, 3, 5],
        [21, 3, 6],
    ]
    assert split_sizes(10, [0.8, 0, 0.2]) == [7, 0, 3]
    with pytest.raises(UserError, match="too few"):
        split_sizes(4, [0.5, 0.25, 0.25])


def places(path, seed=0, **split):
    found = prepared(path, config_of(["n:number"], ["y:number"], preprocessing={"split": split}), seed)
    return [rows.numbers.tolist() for rows in found.splits.values()]


def test_each_kind_of_split(tmp_path):
    rows = [
        {
            "n": n,
            "y": n,
            "split": n % 3,
            "rare": n % 10 == 0,
            "user": f"user {n // 4}",
            "day": f"{28 - n % 25}.{12 - n // 25}.2020",
        }
        for n in range(200)
    ]
    path = write_csv(tmp_path / "t.csv", rows)
    assert places(path) == places(path) != places(path, seed=1) and sorted(
        itertools.chain(*places(path))
    ) == list(range(200))
    assert places(path, type="fixed")[1] == list(range(1, 200, 3))
    assert [sum(n % 10 == 0 for n in one) for one in places(path, type="stratify", column="rare")] == [
        14,
        2,
        4,
    ]
    by_user = places(path, type="hash", column="user")
    assert all(one and set(Counter(n // 4 for n in one).values()) == {4} for one in by_user)
    assert by_user == places(path, seed=1, type="hash", column="user")
    assert places(path, type="datetime", column="day")[2] == list(range(40))
    with pytest.raises(UserError, match=r"t.csv:5: .* needs 0, 1 or 2, not '3'"):
        places(path, type="fixed", column="n")
    with pytest.raises(UserError, match="the day or the month may come first"):
        places(saved(tmp_path, "n,y,day\n1,1,01/02/2020\n2,2,02/01/2020\n"), type="datetime", column="day")


def test_the_result_does_not_depend_on_the_tasks_or_their_order(tmp_path, monkeypatch):
    path = write_csv(tmp_path / "t.csv", rows_of(50))
    whole = contents(prepared(path, EVERY_TYPE))
    monkeypatch.setattr(preparation, "ROWS_PER_TASK", 7)
    assert contents(prepared(path, EVERY_TYPE, map=lambda work, items: map(work, items[::-1]))) == whole


def test_a_steps_rows_are_the_same_on_any_number_of_workers_and_from_any_step(tmp_path):
    rows = prepared(write_csv(tmp_path / "t.csv", rows_of(25)), EVERY_TYPE).splits["training"]

    def steps(first, workers):
        shares = zip(
            *(training_batches(rows, 8, 3, first, rank, workers) for rank in range(workers)), strict=True
        )
        return [
            ([n for one in step for n in one.rows], sum(one.row_hash_sum() for one in step) % 2**64)
            for step in itertools.islice(shares, 9 - first)
        ]

    alone = steps(1, 1)
    epochs = [[n for taken, _ in alone[start : start + 4] for n in taken] for start in (0, 4)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(25)) and epochs[0] != epochs[1]
    assert steps(1, 3) == alone and steps(6, 11) == alone[5:]


@pytest.mark.parametrize(
    ("name", "content", "header", "remedy"),
    [
        ("t.csv", b"a,a\n1,2\n", (), r"twice\. The first line must name the columns, .* --header must\.$"),
        ("t.csv", b"1,2\n1,2,3\n", ("a", "b"), "this row has 3 fields and --header names 2"),
        ("t.csv", b"a,b\n1,caf\xe9\n", (), r"Save the file as UTF-8\.$"),
        ("t.jsonl", b'{\n"a": 1\n}\n', (), r"spread over lines, give --data_format json\.$"),
    ],
)
def test_the_readers_remedies_name_flags_instead_of_recipe_keys(tmp_path, name, content, header, remedy):
    with pytest.raises(UserError, match=remedy):
        sheet.read_sheet(str(saved(tmp_path, content, name)), name.partition(".")[2], None, header)
