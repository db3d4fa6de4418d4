import csv
import math
import shutil

import numpy as np
import pandas as pd
import pytest

from rayapp import UserError
from rayapp.compat.ludwig.outputs import file_names
from tests.helpers import python
from tests.tables import (
    config_of,
    ludwig,
    numbers_in,
    predictions,
    rows_of,
    stored,
    trained,
    write_csv,
)


def run_on(verb, run, rows, folder, *flags):
    folder.mkdir(exist_ok=True)
    ludwig(
        verb, "--model", run / "model", "--dataset", write_csv(folder / "in.csv", rows), "-od", folder, *flags
    )
    return predictions(folder)


def csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_predict_answers_every_row_in_order_without_targets(every_type, tmp_path):
    rows = rows_of(300, seed=5)
    inputs = [{key: row[key] for key in ("point", "words", "note", "colour", "flag", "x")} for row in rows]
    found = run_on("predict", every_type, inputs, tmp_path)
    assert found["price_predictions"].tolist() == pytest.approx([row["price"] for row in rows], abs=2)
    assert found["label_predictions"].tolist() == [row["label"] for row in rows]
    assert found["phrase_response"].tolist() == [row["phrase"] for row in rows]
    assert [" ".join(one) for one in found["tokens_predictions"]] == [row["colour"] for row in rows]
    assert set(found["sign_predictions"]) == {"up", "down"}

    labels = stored(every_type / "model", "training_set_metadata")["label"]["idx2str"]
    probabilities = np.stack(found["label_probabilities"])
    assert probabilities.sum(1) == pytest.approx(1, abs=1e-5)
    assert (found[[f"label_probabilities_{label}" for label in labels]].to_numpy() == probabilities).all()
    assert (found["label_probability"] == probabilities.max(1)).all()
    assert (np.stack(found["sign_probabilities"])[:, 1] == found["sign_probabilities_down"]).all()
    assert (
        found["phrase_probability"] <= [np.log(one).sum() + 1e-6 for one in found["phrase_probabilities"]]
    ).all()

    assert len(list(tmp_path.glob("*.npy"))) == len(list(tmp_path.glob("*_*.csv"))) == len(found.columns)
    assert (
        np.array(csv_rows(tmp_path / "label_probabilities.csv"), np.float32).tolist()
        == probabilities.tolist()
    )
    assert csv_rows(tmp_path / "animals_predictions.csv") == list(map(list, found["animals_predictions"]))
    assert (
        np.load(tmp_path / "label_probabilities_DARK_BLUE.npy") == found["label_probabilities_DARK BLUE"]
    ).all()
    assert np.load(tmp_path / "tokens_predictions.npy")[:3].tolist() == [
        ["red", ""],
        ["green", ""],
        ["dark", "blue"],
    ]


def test_a_rows_answer_does_not_depend_on_its_batch(every_type, tmp_path):
    rows = rows_of(40, seed=6)
    one, many = (run_on("predict", every_type, rows, tmp_path / size, "-bs", size) for size in ("1", "128"))
    pd.testing.assert_frame_equal(one, many, atol=1e-4)


def test_statistics_agree_with_the_predictions_that_were_written(every_type, tmp_path):
    """The targets are of other rows, so that no metric is perfect."""
    rows, others = rows_of(90, seed=7), rows_of(200, seed=8)
    targets = ("price", "sign", "label", "animals", "swapped", "phrase")
    rows = [
        row | {key: others[number * number % 200][key] for key in targets} for number, row in enumerate(rows)
    ]
    found, truth = run_on("evaluate", every_type, rows, tmp_path), pd.DataFrame(rows)
    metrics, approx = stored(tmp_path, "test_statistics"), pytest.approx

    errors = found["price_predictions"] - truth["price"]
    assert metrics["price"]["root_mean_squared_error"] == approx((errors**2).mean() ** 0.5)
    assert metrics["price"]["mean_absolute_percentage_error"] == approx(
        (errors.abs() / truth["price"]).mean()
    )
    assert metrics["price"]["r2"] == approx(1 - (errors**2).mean() / truth["price"].var(ddof=0))
    vectors = np.array([cell.split() for cell in truth["swapped"]], float)
    assert metrics["swapped"]["mean_absolute_error"] == approx(
        abs(np.stack(found["swapped_predictions"]) - vectors).mean()
    )

    down, scores = truth["sign"] == "down", found["sign_probabilities_down"]
    pairs = np.sign(scores[down].to_numpy()[:, None] - scores[~down].to_numpy())
    assert metrics["sign"]["roc_auc"] == approx((pairs.mean() + 1) / 2)
    assert metrics["sign"]["precision"] == approx(down[found["sign_predictions"] == "down"].mean())
    assert metrics["sign"]["specificity"] == approx((found["sign_predictions"][~down] == "up").mean())

    labels, right = (
        stored(every_type / "model", "training_set_metadata")["label"]["idx2str"],
        found["label_predictions"] == truth["label"],
    )
    matrix = pd.crosstab(truth["label"], found["label_predictions"]).reindex(
        index=labels, columns=labels, fill_value=0
    )
    assert metrics["label"]["confusion_matrix"] == matrix.to_numpy().tolist()
    assert metrics["label"]["accuracy_micro"] == approx(right.mean()) and 0.1 < right.mean() < 0.9
    assert metrics["label"]["accuracy"] == approx(right.groupby(truth["label"]).mean().mean())
    own = [math.log(found[f"label_probabilities_{label}"][row]) for row, label in enumerate(truth["label"])]
    assert metrics["label"]["loss"] == approx(-np.mean(own), rel=1e-4)
    red = metrics["label"]["per_class_stats"]["RED"]
    assert red["false_negatives"] == ((truth["label"] == "RED") & ~right).sum()
    assert red["precision"] == approx(right[found["label_predictions"] == "RED"].mean())

    sets = [
        (set(said), set(cell.split()))
        for said, cell in zip(found["animals_predictions"], truth["animals"], strict=True)
    ]
    assert metrics["animals"]["jaccard"] == approx(np.mean([len(a & b) / len(a | b) for a, b in sets]))
    assert metrics["phrase"]["sequence_accuracy"] == approx(
        (found["phrase_response"] == truth["phrase"]).mean()
    )


def test_evaluate_finds_the_test_split_that_training_had(tmp_path):
    rows = [row | {"price": ""} if number % 7 == 0 else row for number, row in enumerate(rows_of(90))]
    run = trained(
        tmp_path,
        config_of(["x:number"], ["price:number"]),
        "-rs",
        5,
        data=write_csv(tmp_path / "d.csv", rows),
    )
    for verb in ("predict", "evaluate"):
        pd.testing.assert_frame_equal(
            run_on(verb, run, rows, tmp_path / verb, "-s", "test"), predictions(run)
        )
    assert numbers_in(stored(tmp_path / "evaluate", "test_statistics")) == pytest.approx(
        numbers_in(stored(run, "test_statistics"))
    )


def test_rows_that_cannot_be_scored_are_still_predicted_and_are_counted(simple, tmp_path, capsys):
    rows = rows_of(6)
    rows[0]["label"], rows[1]["label"], rows[2] = (
        "",
        "PINK",
        rows[2] | {"x": "NA", "note": "never <PAD> seen"},
    )
    assert len(run_on("evaluate", simple, rows, tmp_path)) == 6
    assert np.sum(stored(tmp_path, "test_statistics")["label"]["confusion_matrix"]) == 4
    assert "2 rows are not scored" in capsys.readouterr().err
    with pytest.raises(UserError, match="No row can be scored"):
        run_on("evaluate", simple, rows[:2], tmp_path)
    with pytest.raises(UserError, match="no column 'label'"):
        run_on("evaluate", simple, [{"x": 1, "note": "a"}], tmp_path)


def test_the_switches_of_evaluate(simple, tmp_path):
    data = ["-m", simple / "model", "--dataset", simple.parent / "data.csv"]
    ludwig("evaluate", *data, "-scp", "-scos", "-od", "a/b")
    assert [one.name for one in (tmp_path / "a/b").iterdir()] == ["test_statistics.json"]
    assert "confusion_matrix" not in stored(tmp_path / "a/b", "test_statistics")["label"]
    ludwig("evaluate", *data, "-sses", "-ssuo", "-g", "0", "-gml", "0.5")
    assert {one.suffix for one in (tmp_path / "results").iterdir()} == {".csv", ".parquet"}


def test_labels_and_names_stay_text_in_files(tmp_path):
    labels = ["=SUM(A1)", "-1 (bad)", "../up", "a b", "a-b"]
    rows = [{"in.put": labels[number % 5], "../type": labels[number % 5]} for number in range(60)]
    config = config_of(
        ["in.put:category"], ["../type:category"], trainer={"epochs": 10, "validation_metric": "loss"}
    )
    run = trained(tmp_path, config, "-es", "full", "-ssp", "-ssl", data=write_csv(tmp_path / "d.csv", rows))
    assert predictions(run)["../type_predictions"][:5].tolist() == labels
    assert csv_rows(run / ".._type_predictions.csv")[:3] == [["'=SUM(A1)"], ["-1 (bad)"], ["../up"]]
    assert len(list(run.glob("*probabilities_*.csv"))) == 5
    assert file_names(["y_probabilities_a b?", "y_probabilities_a-b"]) == [
        "y_probabilities_a_b",
        "y_probabilities_a_b_1",
    ]


def test_a_damaged_or_foreign_model_is_named(simple, tmp_path):
    run = tmp_path / "run"
    shutil.copytree(simple / "model", run / "model")
    (run / "model" / "model_weights.safetensors").write_bytes(b"\x80\x04 not weights")
    with pytest.raises(UserError, match=r"model_weights\.safetensors is damaged"):
        run_on("predict", run, rows_of(2), tmp_path)
    (run / "model" / "rayapp_checksums.json").unlink()
    with pytest.raises(UserError, match="Cannot read the weights"):
        run_on("predict", run, rows_of(2), tmp_path)
    config = run / "model" / "model_hyperparameters.json"
    config.write_text(config.read_text().replace('"format": ', '"format": 9'))
    with pytest.raises(UserError, match="Upgrade rayapp"):
        run_on("predict", run, rows_of(2), tmp_path)
    config.write_text('{"ludwig_version": "0.17"}')
    with pytest.raises(UserError, match="not trained by rayapp"):
        run_on("predict", run, rows_of(2), tmp_path)


def test_mlflow_loads_the_export_with_its_own_code_and_predicts_the_same(every_type, tmp_path):
    rows = rows_of(20, seed=3)
    rows[0] |= {"x": "", "colour": "", "point": ""}
    expected = run_on("predict", every_type, rows, tmp_path)
    ludwig("export_mlflow", "--model", every_type / "model")
    script = (
        "import mlflow.pyfunc, pandas; model = mlflow.pyfunc.load_model('mlflow'); import rayapp; "
        "model.predict(pandas.read_csv('in.csv')).to_parquet('served.parquet'); print(rayapp.__file__)"
    )
    done = python("-c", script, MLFLOW_DISABLE_TELEMETRY="true")
    assert "mlflow/code/rayapp" in done.stdout, done.stderr
    pd.testing.assert_frame_equal(pd.read_parquet("served.parquet"), expected)
    pd.testing.assert_frame_equal(run_on("predict", tmp_path / "mlflow", rows, tmp_path / "copy"), expected)
    with pytest.raises(UserError, match="mlflow exists"):
        ludwig("export_mlflow", "-m", every_type / "model")
