"""Dates, NA as a label, labels that training lacks, files without a header, and whatever `init_config` writes."""

import datetime
import json
import lzma
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from rayapp import UserError
from rayapp.tabular.config.schema import read_config
from rayapp.tabular.data.dates import date_formats, to_seconds
from rayapp.tabular.data.encoding import encode
from rayapp.tabular.data.preparation import Sources, prepare, table_to_predict
from rayapp.tabular.data.sheet import read_sheet
from tests.tables import config_of, ludwig, predictions, stored, trained, write_csv

DAYS = [datetime.date(2020, 12, 1) + datetime.timedelta(3 * number) for number in range(300)]
REGIONS = {"port": ["a", "b", "c"] * 20, "region": ["NA", "EU", "AS"] * 20}
BY_PORT = config_of(["port:category"], ["region:category"])
RUN = Path("results/experiment_run")


def prepared(path, content, notes=None, metadata=None):
    config = read_config({"preprocessing": {"split": {"probabilities": [1, 0, 0]}}} | content)
    note = print if notes is None else notes.append
    return prepare(config, Sources({"dataset": str(path)}), 0, metadata, map, note)


def saved(name, columns):
    frame = pd.DataFrame(columns)
    writers = {
        ".csv": lambda: frame.to_csv(name, index=False),
        ".parquet": lambda: frame.to_parquet(name),
        ".feather": lambda: frame.to_feather(name),
        ".jsonl": lambda: frame.to_json(name, orient="records", lines=True),
        ".xz": lambda: Path(name).write_bytes(lzma.compress(frame.to_csv(index=False).encode())),
    }
    writers[Path(name).suffix]()
    return name


def encoded_days(cells, name="t.csv", **preprocessing):
    config = config_of([{"name": "day", "type": "date", "preprocessing": preprocessing}], ["y:number"])
    return prepared(saved(name, {"day": cells, "y": 1}), config).splits["training"].columns["day"]


def test_a_model_learns_from_the_weekday_and_predicts_in_the_format_of_its_training(tmp_path):
    rows = [{"day": f"{day:%d/%m/%Y}", "weekend": day.weekday() > 4} for day in DAYS]
    config = config_of(["day:date"], ["weekend:binary"], trainer={"epochs": 8, "validation_metric": "loss"})
    run = trained(tmp_path, config, "-ssp", "-ssl", data=write_csv("t.csv", rows))
    assert stored(run, "test_statistics")["weekend"]["accuracy"] == 1
    # Saturday the 6th of March, Thursday the 3rd of June, and the former again.
    new = saved("new.csv", {"day": ["06/03/2021", "03/06/2021", "2021-03-06"]})
    ludwig("predict", "-m", run, "--dataset", new, "-od", "out")
    assert predictions(tmp_path / "out")["weekend_predictions"].tolist() == [True, False, True]


@pytest.mark.parametrize(
    "form",
    [
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d/%m/%y",
        "%Y/%m/%d",
        "%Y%m%d",
        "%B %d, %Y",
        "%d-%b-%y",
        "%Y-%m-%dT02:00+02:00",
    ],
)
def test_every_way_of_writing_dates_gives_the_same_numbers(form):
    days = DAYS[51:]  # The first is in May.
    assert np.array_equal(encoded_days([day.strftime(form) for day in days]), encoded_days(days, "t.parquet"))


def test_a_missing_date_is_marked_or_filled():
    cells = ["2021-03-04", "", "?", "2021-03-05"]
    assert encoded_days(cells)[1:3].tolist() == [[0] * 14 + [1]] * 2
    for filling in ({"missing_value_strategy": "ffill"}, {"fill_value": datetime.date(2021, 3, 4)}):
        first, second, *_ = encoded_days(cells, **filling).tolist()
        assert first == second


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (
            ["01/01/2021", "01/02/2021"],
            "t.csv:3: .* may come first in '01/02/2021'. Set its .*datetime_format",
        ),
        (["2021-01-01", "2021-02-30"], "t.csv:3: .* '2021-02-30' is not a date"),
        (["2021-01-01", "today"], "t.csv:3: .* 'today' is not a date"),
        (["31/01/2021", "30/01/2021", "01/31/2021"], "t.csv:4: .* '01/31/2021' is not a date"),
    ],
    ids=["ambiguous", "impossible", "word", "mixed"],
)
def test_a_doubtful_date_is_not_guessed(cells, message):
    with pytest.raises(UserError, match=message):
        encoded_days(cells)


ODD = {
    "day": lambda n: DAYS[n],
    "either way": lambda n: f"{n % 12 + 1:02d}/{n % 11 + 1:02d}/2021",
    "stamp": lambda n: datetime.datetime(2021, 1, 1, n % 24, tzinfo=datetime.UTC) if n % 5 else None,
    "never": lambda n: "9999-12-31" if n % 2 else f"{1000 + n}-01-01",
    "clock": lambda n: datetime.time(n % 3),
    "lasts": lambda n: datetime.timedelta(n % 3),
    "photo": lambda n: f"{n}.png",
    "sound": lambda n: f"{n}.wav",
    "huge": lambda n: 1e30 * n,
    "endless": lambda n: [1.5, float("inf")][n % 2],
    "combined": lambda n: "ab"[n % 2],
    "__row__": lambda n: n / 7,
    "a/b.c": lambda n: ["NA", "EU"][n % 2],
    "no": lambda n: n % 2 == 0,
    "list": lambda n: [n, n + 1, 2, 3, 4],
    "object": lambda n: {"a": n % 2},
    "bytes": lambda n: bytes([200 + n % 2]),
    "empty": lambda n: None,
}


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize("odd_targets", [False, True])
def test_whatever_init_config_writes_trains(name, odd_targets):
    columns = {key: [cell(n) for n in range(40)] for key, cell in ODD.items()}
    data = saved(name, columns | {"x": np.arange(40) / 3, "y": ["u", "v"] * 20})
    targets = [one for one in ODD if one != "empty"] if odd_targets else ["y"]
    ludwig("init_config", "-d", data, *(f"--target={one}" for one in targets), "-o", "c.yaml")
    config = yaml.safe_load(Path("c.yaml").read_text()) | {"trainer": {"epochs": 1}}
    ludwig("experiment", "-cs", yaml.safe_dump(config), "--dataset", data, "-ssp", "-ssl")
    metrics = stored(RUN, "test_statistics")
    assert len(metrics) == len(targets) + 1 and np.isfinite(metrics["combined"]["loss"])


def test_init_config_keeps_short_texts_if_nothing_else_is_left_and_writes_nothing_hopeless(capsys):
    data = saved("t.csv", {"id": range(9), "name": list("abcdefghi"), "same": 1, "y": list("uvw") * 3})
    ludwig("init_config", "-d", data, "-t", "y")
    assert yaml.safe_load(capsys.readouterr().out)["input_features"] == [{"name": "name", "type": "text"}]
    with pytest.raises(UserError, match="'same' has no two different values"):
        ludwig("init_config", "-d", data, "-t", "same")
    with pytest.raises(UserError, match="no column that a model could take"):
        ludwig("init_config", "-d", data, "-t", "y", "-t", "name")


@pytest.mark.parametrize("name", ["t.parquet", "t.feather", "t.jsonl"])
def test_na_is_a_label_in_a_format_with_nulls(name):
    columns = {"port": [*REGIONS["port"], "a"], "region": [*REGIONS["region"], None]}
    found = prepared(saved(name, columns), BY_PORT, notes := [])
    assert found.metadata["region"]["idx2str"] == ["AS", "EU", "NA"] and len(found.splits["training"]) == 60
    assert "'NA' is not taken for a missing cell" in notes[0] and "1 of 61 rows" in notes[1]
    config, later = read_config(BY_PORT), read_sheet(saved("later.csv", REGIONS))
    table = table_to_predict(later, config, found.metadata, True, "full", 0)
    assert encode(config, found.metadata, (0, table)).scored.all()


@pytest.mark.parametrize("name", ["t.csv", "t.csv.xz"])
def test_in_csv_na_is_missing_until_the_config_says_otherwise(name):
    assert prepared(saved(name, REGIONS), BY_PORT, notes := []).metadata["region"]["idx2str"] == ["AS", "EU"]
    assert "'NA' counts as missing. If it is a label, set its preprocessing.missing_values to []" in notes[0]
    region = {"name": "region", "type": "category", "preprocessing": {"missing_values": []}}
    assert prepared(name, config_of(["port:category"], [region])).metadata["region"]["vocab_size"] == 3


def test_na_stays_missing_among_numbers_and_truth_values_and_nan_among_labels():
    columns = {"n": ["1", "NA", "3"], "b": ["yes", "N/A", "no"], "c": [1.0, np.nan, 2.0], "y": 1}
    pq.write_table(pa.table(columns | {"y": [1] * 3}), "t.parquet")
    found = prepared(
        "t.parquet", config_of(["n:number", "b:binary", "c:category"], ["y:number"]), notes := []
    )
    assert found.splits["training"].columns["b"].tolist() == [True, False, False]
    assert found.metadata["c"]["idx2str"] == ["1.0", "2.0", "<UNK>"] and not notes


def test_a_model_from_before_na_could_be_a_label_reads_it_as_missing_still():
    content = config_of(["region:category"], ["port:category"])
    metadata = prepared(saved("t.csv", REGIONS), content).metadata
    for feature in metadata.values():
        del feature["preprocessing"]["missing_values"]
    sheet = read_sheet(saved("t.parquet", REGIONS))
    assert (
        table_to_predict(sheet, read_config(content), metadata, False, "full", 0)["region"][0].as_py()
        == "<UNK>"
    )
    assert prepared("t.parquet", content, metadata=metadata).metadata["region"]["str2freq"]["<UNK>"] == 20


def test_test_labels_that_training_never_saw_get_a_warning_also_from_the_cache_and_later(capsys):
    saved("train.csv", {"size": range(10), "band": ["low"] * 5 + ["high"] * 5})
    saved("test.csv", {"size": [2, 9, 1, 3], "band": ["low.", "high.", "low.", "low"]})
    config = yaml.safe_dump(config_of(["size:number"], ["band:category"], trainer={"epochs": 1}))
    for _ in range(2):
        ludwig("train", "-cs", config, "--training_set", "train.csv", "--test_set", "test.csv")
        said = capsys.readouterr()
        assert "3 of 4 test rows have labels in 'band' that no training row has: 'low.', 'high.'." in said.err
    assert "from the cache" in said.out
    ludwig("evaluate", "-m", RUN, "--dataset", saved("new.csv", {"size": 1, "band": ["low", "low.", "mid"]}))
    assert (
        "2 of 3 rows have labels in 'band' that no training row has: 'low.', 'mid'."
        in capsys.readouterr().err
    )


def test_texts_that_repeat_are_labels_too(capsys):
    saved("train.csv", {"size": [1, 9, 2, 8], "band": ["low", "high"] * 2, "free": list("abcd")})
    saved("test.csv", {"size": [2, 9, 1], "band": ["low.", "high.", "low."], "free": list("efg")})
    config = yaml.safe_dump(config_of(["size:number"], ["band:text", "free:text"]))
    ludwig("preprocess", "-pcs", config, "--training_set", "train.csv", "--test_set", "test.csv")
    (warning,) = capsys.readouterr().err.splitlines()
    assert "3 of 3 test rows have labels in 'band' that no training row has: 'low.', 'high.'." in warning


def test_a_flag_names_the_columns_of_files_without_a_header():
    Path("t.csv").write_text("".join(f"{n}.5, {n % 3}, {['low.', 'high.'][n % 2]}\n" for n in range(20)))
    with pytest.raises(UserError, match=r"looks like data\. .* or else --header must"):
        ludwig("init_config", "-d", "t.csv")
    ludwig("init_config", "-d", "t.csv", "--header", "a,b,band", "-t", "band", "-o", "c.yaml")
    ludwig("preprocess", "-pc", "c.yaml", "--dataset", "t.csv", "--header", "a", "b", "band")
    assert json.loads(Path("t.meta.json").read_text())["band"]["str2freq"] == {"high.": 10, "low.": 10}
    ludwig("train", "-c", "c.yaml", "--dataset", "t.csv", "--header", "b,a,band")
    assert stored(RUN / "model", "training_set_metadata")["a"]["mean"] == pytest.approx(0.95)
    ludwig("predict", "-m", RUN, "--dataset", "t.csv", "--header", "b,a,band", "-od", "out")
    assert len(predictions(Path("out"))) == 20


def test_parts_of_a_table_that_lack_its_header():
    Path("d").mkdir()
    Path("d/t.csv.aa").write_text("a,b\n1,2\n")
    Path("d/t.csv.ab").write_text("3,4\n5,6\n")
    with pytest.raises(UserError, match=r"t\.csv\.ab has none of the columns .* --header"):
        read_sheet("d")
    assert read_sheet("d", names=["a", "b"]).column("a").to_pylist() == ["1", "3", "5"]


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_a_column_may_be_a_dotted_path(name):
    saved(name, {"meta": [{"tags": ["x", "y"]}, None], "meta.own": ["a", "b"]})
    sheet = read_sheet(name, columns=["meta.tags.1", "meta.own", "meta.lacking"])
    assert [sheet.column(one).to_pylist() for one in ("meta.tags.1", "meta.own")] == [["y", None], ["a", "b"]]
    assert sheet.find("meta.lacking") is None


@pytest.mark.parametrize(
    ("cell", "iso"),
    [
        ("31-OCT-2023", "2023-10-31"),
        ("1/13/2024 3:00:01 PM", "2024-01-13T15:00:01"),
        ("Mar 1, 2024 12:30 am", "2024-03-01T00:30"),
        ("2024-01-13 03:00 PM", "2024-01-13T15:00"),
        ("1/13/24 9:05", "2024-01-13T09:05"),
        ("2024年1月13日", "2024-01-13"),
        ("Feb 2024", "2024-02-01"),
    ],
    ids=range(7),
)
def test_dates_as_databases_and_spreadsheets_write_them(cell, iso):
    (form,) = date_formats([cell])
    assert to_seconds([cell], form)[0] == np.datetime64(iso, "s").astype(int)
