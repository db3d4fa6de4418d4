import json
from collections import Counter

import pytest

from rayapp import UserError, storage
from rayapp.tabular.config.schema import read_config
from rayapp.tabular.data.cache import encoding_settings
from rayapp.tabular.data.preparation import Sources, prepare
from tests.tables import config_of, predictions, statistics, stored, trained, write_csv

# The training split has 60 rows, of which 6 are rare. The others have 20 rows each.
ROWS = [{"n": n, "rare": n % 10 == 0, "split": max(0, n // 20 - 2)} for n in range(100)]


def config(ratio, outputs=("rare:binary",), **trainer):
    preprocessing = {"split": "fixed", "oversample_minority": ratio}
    return config_of(["n:number"], outputs, preprocessing=preprocessing, trainer=trainer)


def row_numbers(folder, ratio, seed=0, rows=ROWS, note=print):
    sources = Sources({"dataset": str(write_csv(folder / "t.csv", rows))})
    splits = prepare(read_config(config(ratio)), sources, seed, None, map, note).splits
    return [split.numbers.tolist() for split in splits.values()]


@pytest.mark.parametrize("rare_value", [True, False])
def test_only_the_minoritys_training_rows_are_repeated_and_evenly(tmp_path, rare_value):
    rows = [row | {"rare": row["rare"] == rare_value} for row in ROWS]
    training, validation, test = row_numbers(tmp_path, 0.5, rows=rows)
    copies = Counter(training)
    assert sorted(copies.pop(n) for n in range(0, 60, 10)) == [4, 4, 4, 5, 5, 5]
    assert list(copies.values()) == [1] * 54 and validation + test == list(range(60, 100))


def test_the_seed_picks_the_extra_copies(tmp_path):
    assert row_numbers(tmp_path, 0.5) == row_numbers(tmp_path, 0.5) != row_numbers(tmp_path, 0.5, seed=1)


def test_a_ratio_that_is_reached_already_keeps_every_row_and_warns(tmp_path):
    notes = []
    assert row_numbers(tmp_path, 0.05, note=notes.append) == row_numbers(tmp_path, None, note=notes.append)
    assert len(notes) == 1 and "of 0.05 adds no row" in notes[0]


def test_the_cache_and_a_resumed_run_have_the_same_copies(tmp_path, capsys):
    data = write_csv(tmp_path / "t.csv", ROWS)
    trained(tmp_path, config(None, epochs=1), data=data, name="plain", verb="train")
    whole = trained(tmp_path, config(0.5), "-es", "full", data=data, name="whole")
    said = capsys.readouterr()
    assert "Rows: 81 training, 20 validation" in said.out and "from the cache" not in said.out
    assert "no effect" not in said.err and len(predictions(whole)) == len(ROWS)
    assert stored(whole / "model", "training_set_metadata")["n"]["mean"] == 49.5

    run = trained(tmp_path, config(0.5, epochs=1), data=data, verb="train")
    assert "81 training, 20 validation, 20 test, from the cache" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"cannot change preprocessing.oversample_minority from 0.5 to 1"):
        trained(tmp_path, config(1), "-mrp", run, data=data)
    assert statistics(trained(tmp_path, config(0.5), "-es", "full", "-mrp", run, data=data)) == statistics(
        whole
    )


@pytest.mark.parametrize(
    ("content", "rows", "message"),
    [
        (config(0.5), [row | {"rare": row["n"] > 70} for row in ROWS], "all 60 training rows have the same"),
        (config(-1), ROWS, "preprocessing: oversample_minority: .* 0"),
        (config(50), ROWS, "preprocessing: oversample_minority: .* 10"),
    ],
    ids=["one class", "negative", "percent"],
)
def test_what_cannot_be_oversampled_is_named(tmp_path, content, rows, message):
    with pytest.raises(UserError, match=message):
        trained(tmp_path, content, data=write_csv(tmp_path / "t.csv", rows))


@pytest.mark.parametrize("outputs", [["rare:category"], ["rare:binary", "split:number"]])
def test_other_outputs_train_with_a_warning(tmp_path, capsys, outputs):
    trained(tmp_path, config(0.5, outputs, epochs=1), data=write_csv(tmp_path / "t.csv", ROWS), verb="train")
    said = capsys.readouterr()
    assert "needs exactly one output, of the type binary" in said.err and "Rows: 60 training" in said.out


def test_a_run_of_a_release_that_ignored_the_key_resumes_without_it(tmp_path, capsys):
    data = write_csv(tmp_path / "t.csv", ROWS)
    whole = trained(tmp_path, config(None), data=data, name="whole")
    run = trained(tmp_path, config(None, epochs=1), data=data, verb="train")
    content = stored(run / "model", "model_hyperparameters")
    content["preprocessing"]["oversample_minority"] = 0.5
    del content["rayapp"]["oversamples"]
    (run / "model/model_hyperparameters.json").write_text(json.dumps(content))
    storage.add_to_manifest(str(run / "model"), "model_hyperparameters.json")
    assert statistics(trained(tmp_path, config(0.5), "-mrp", run, data=data)) == statistics(whole)
    assert "since this run began without it" in capsys.readouterr().err


def test_a_cache_of_a_release_that_ignored_the_key_is_not_used():
    parsed = read_config(config(0.5))
    assert encoding_settings(parsed)[3] != parsed.plain()["preprocessing"]
