import csv
import datetime
import importlib.util
import re
import wave

import pandas as pd
import pytest
import safetensors.numpy
import yaml
from PIL import Image

from rayapp import UserError
from rayapp.compat.ludwig import plots
from rayapp.tabular.data import preparation
from rayapp.tabular.synthesis import TYPES
from tests.helpers import hub_model
from tests.tables import SIMPLE, config_of, ludwig, rows_of, stored, trained, write_csv


def synthesized(features, size=200):
    ludwig("synthesize_dataset", "-od", "new/out.csv", "-d", size, *(["-f", features] if features else []))
    with open("new/out.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: [row[name] for row in rows] for name in rows[0]}


def lengths(cells):
    return {len(cell.split()) for cell in cells}


def test_all_thirteen_types_are_synthesized_as_specified(tmp_path):
    cells = synthesized(yaml.safe_dump([{"name": kind, "type": kind} for kind in TYPES]))
    assert list(cells) == TYPES and len(TYPES) == 13 and len(cells["number"]) == 200
    assert all(0 <= float(one) <= 1 for one in cells["number"]) and set(cells["binary"]) == {"True", "False"}
    assert len(set(cells["category"])) == 10 and all(
        re.fullmatch("[a-zA-Z]{2,10}", one) for one in cells["category"]
    )
    assert lengths(cells["sequence"]) == lengths(cells["vector"]) == {10}
    assert lengths(cells["text"]) == lengths(cells["timeseries"]) == {8, 9, 10}
    assert lengths(cells["set"]) == lengths(cells["bag"]) == {0, 1, 2, 3}
    assert all(len(set(one.split())) == len(one.split()) for one in cells["set"])
    assert all(
        len(one) == 10 and datetime.datetime.strptime(one, "%m-%d-%Y").day <= 28 for one in cells["date"]
    )
    for index in map(int, cells["h3"]):
        digits = [index >> 3 * (14 - level) & 7 for level in range(15)]
        assert index >> 56 == 8 and index >> 45 & 127 <= 121 and digits.count(7) == 15 - (index >> 52 & 15)
        assert sorted(digits, key=(7).__eq__) == digits
    assert len(set(cells["audio"] + cells["image"])) == 400 and cells["image"][0].startswith(
        f"{tmp_path}/new/"
    )
    with wave.open(cells["audio"][0]) as sound, Image.open(cells["image"][0]) as image:
        assert (sound.getnchannels(), sound.getframerate(), sound.getnframes()) == (1, 16_000, 16_000)
        assert (image.format, image.size, image.mode) == ("PNG", (28, 28), "L")


def test_options_are_read_wherever_they_sit_and_however_they_are_spaced():
    features = """[{name:a,type:category,decoder: {vocab_size: 3},cycle: true},\t{name: b, type: number, preprocessing: {min: 5, max: 6}}, \\
      {name: c, type: sequence, encoder: {min_len: 1, max_len: 2}}, {name: d, type: image, height: 2, width: 3, num_channels: 3, destination_folder: pics}]"""
    cells = synthesized(features, 60)
    assert cells["a"] == cells["a"][:3] * 20 and all(5 <= float(one) <= 6 for one in cells["b"])
    assert lengths(cells["c"]) == {1, 2} and "/pics/" in cells["d"][0]
    with Image.open(cells["d"][0]) as image:
        assert (image.size, image.mode) == ((3, 2), "RGB")
    first, second = synthesized(None, 5), synthesized(None, 5)
    assert len(first) == 22 and list(first)[:2] == ["number_1", "number_2"] and first != second


def test_init_config_infers_each_type_and_leaves_out_what_teaches_nothing(tmp_path, capsys):
    columns = {
        "my index": lambda n: n * 3,
        "row_id": lambda n: n,
        "width": lambda n: n * 1.5,
        "constant": lambda n: "same",
        "flag": lambda n: "Yes" if n % 2 else "no",
        "gappy": lambda n: ["yes", "no", ""][n % 3],
        "pair": lambda n: "ab"[n % 2],
        "grade": lambda n: n % 4 + 1,
        "sparse": lambda n: n % 4 * 10,
        "year": lambda n: 1990 + n,
        "day": lambda n: f"03-{n % 28 + 1:02d}-2021",
        "photo": lambda n: f"a/{n}.PNG",
        "short": lambda n: f"word{n} more",
        "long": lambda n: f"this is sentence number {n}, friend",
    }
    data = write_csv(
        tmp_path / "d.csv", [{name: cell(n) for name, cell in columns.items()} for n in range(40)]
    )
    ludwig("init_config", "-d", data, "-t", "short", "-t", "flag")
    found = {
        key: [(one["name"], one["type"]) for one in listed]
        for key, listed in yaml.safe_load(capsys.readouterr().out).items()
    }
    assert found == {
        "input_features": [
            *[("width", "number"), ("gappy", "category"), ("pair", "category"), ("grade", "category")],
            *[
                ("sparse", "number"),
                ("year", "number"),
                ("day", "date"),
                ("photo", "image"),
                ("long", "text"),
            ],
        ],
        "output_features": [("flag", "binary"), ("short", "text")],
    }


def test_an_inferred_config_renders_and_trains(tmp_path):
    rows = [{key: row[key] for key in ("x", "colour", "flag", "label")} for row in rows_of(600)]
    data = write_csv(tmp_path / "d.csv", rows)
    ludwig("init_config", "-d", data, "-t", "label", "-o", "new/inferred.yaml")
    ludwig("render_config", "-c", "new/inferred.yaml", "-o", "full.yaml")
    ludwig("experiment", "--config", "full.yaml", "--dataset", data)
    assert stored(tmp_path / "results/experiment_run", "test_statistics")["label"]["accuracy"] == 1


def rendered(config, capsys):
    ludwig("render_config", "-cs", yaml.safe_dump(config))
    return yaml.safe_load(capsys.readouterr().out)


def test_render_config_fills_defaults_and_keeps_what_was_set(capsys):
    x = {"name": "x", "type": "number", "preprocessing": {"normalization": None}, "proc_column": "x_ab"}
    note = {"name": "on", "type": "text", "encoder": {"type": "embed", "state_size": 3}}
    defaults = {"text": {"preprocessing": {"lowercase": True}, "encoder": {"type": "rnn", "dropout": 0.5}}}
    full = rendered(config_of([x, note, "t:text", "d:date"], ["y:number"], defaults=defaults, mine=1), capsys)
    x, note, text, _ = full["input_features"]
    assert (
        x["preprocessing"]["normalization"] is None
        and x["encoder"] == {"type": "passthrough"}
        and x["column"] == "x"
    )
    assert note["encoder"] == {
        "type": "embed",
        "embedding_size": 256,
        "reduce_output": "sum",
        "dropout": 0,
        "state_size": 3,
    }
    assert text["encoder"]["dropout"] == 0.5 and note["preprocessing"]["lowercase"] and note["name"] == "on"
    assert full["output_features"][0]["preprocessing"]["missing_value_strategy"] == "drop_row"
    assert full["trainer"]["validation_metric"] == "mean_squared_error" and full["trainer"]["early_stop"] == 5
    assert full["preprocessing"]["split"] == {"type": "random", "probabilities": [0.7, 0.1, 0.2]}
    assert full["combiner"]["type"] == "concat" and rendered(full, capsys) == full


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"combiner": {"type": "tabnet"}}, "combiner.type: 'tabnet' is not supported"),
        ({"model_type": "gbm"}, "'gbm' is not supported"),
        (
            {"input_features": [{"name": "x", "type": "image"}]},
            "x: training on the type image is not supported",
        ),
        (
            {"input_features": [{"name": "x", "type": "text", "encoder": {"type": "mamba"}}]},
            "x.encoder.type: 'mamba'",
        ),
        ({"input_features": [{"name": "label", "type": "text"}]}, "Two features are named 'label'"),
        ({"output_features": [{"name": "y", "type": "bag"}]}, "the type of y: 'bag'"),
        ({"output_features": None}, "needs 'output_features'"),
        ({"trainer": {"optimizer": {"type": "sgd"}}}, "not 'sgd'"),
        ({"trainer": {"validation_metric": "r2"}}, "'r2' is not supported. Choose from accuracy"),
        ({"preprocessing": {"split": {"probabilities": [1, 1, 1]}}}, "add up to 1"),
        (
            config_of(["x:text"], ["y:text"], model_type="llm", base_model="m", quantization={"bits": 4}),
            "'quantization'",
        ),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        trained(tmp_path, SIMPLE | change)


@pytest.mark.parametrize(
    "arguments",
    [
        "experiment -kf 5",
        "init_config -d x --suggested",
        "export_mlflow -m x -rmn a",
        "visualize -v confusion_matrix",
        "serve",
    ],
)
def test_what_may_come_later_says_so(arguments):
    with pytest.raises(UserError, match="not supported"):
        ludwig(*arguments.split())


def test_unknown_keys_draw_one_warning_and_leftovers_none(tmp_path, capsys):
    note = {
        "name": "note",
        "type": "sequence",
        "proc_column": "absent",
        "encoder": {"vocab_size": 2, "max_len": 1, "norm": "batch"},
    }
    run = trained(tmp_path, config_of([note], ["label:category"], trainer={"decay": True}))
    assert (
        capsys.readouterr().err
        == "warning: These keys are not supported, and have no effect: note.encoder.norm, trainer.decay.\n"
    )
    assert stored(run / "model", "training_set_metadata")["note"]["max_sequence_length"] == 7


def test_preprocess_writes_the_splits_that_train_then_reuses(tmp_path, monkeypatch):
    data = write_csv(tmp_path / "x.csv", rows_of(100))
    before = data.read_bytes()
    ludwig("preprocess", "-pcs", yaml.safe_dump(SIMPLE | {"combiner": "tabnet"}), "--dataset", "x.csv")
    assert data.read_bytes() == before and len(list(tmp_path.iterdir())) == 5
    splits = [pd.read_parquet(f"x.{name}.parquet") for name in ("training", "validation", "test")]
    assert list(map(len, splits)) == [70, 10, 20] and pd.concat(splits)["x"].std() == pytest.approx(1)
    tokens, row = stored(tmp_path, "x.meta")["note"]["idx2str"], splits[2].iloc[0]
    assert (
        " ".join(tokens[one] for one in row["note"]) == f"<SOS> {rows_of(100)[row['__row__']]['note']} <EOS>"
    )

    with pytest.raises(UserError, match="holds encoded rows"):
        trained(tmp_path, SIMPLE, data="x.training.parquet")

    reads, read = [], preparation.read_sheet
    monkeypatch.setattr(preparation, "read_sheet", lambda *given: reads.append(1) or read(*given))

    def is_reused(config=SIMPLE, *flags):
        reads.clear()
        trained(tmp_path, config, *flags, verb="train", data=data)
        return not reads

    assert is_reused(SIMPLE | {"combiner": {"num_fc_layers": 1}})
    assert not is_reused(SIMPLE, "-rs", 1) and not is_reused() and is_reused()
    assert (
        not is_reused(SIMPLE | {"defaults": {"number": {"preprocessing": {"normalization": "iq"}}}})
        and not is_reused()
    )
    data.write_bytes(before.replace(b"RED", b"TAN"))
    assert not is_reused()
    (tmp_path / "x.test.parquet").unlink()
    assert not is_reused()


@pytest.mark.parametrize("name", ["x.test.parquet", "x.meta.json"])
def test_a_users_own_file_is_never_taken_for_a_cache(tmp_path, capsys, name):
    data = write_csv(tmp_path / "x.csv", rows_of(30))
    (tmp_path / name).write_text('{"mine": 1}')
    trained(tmp_path, SIMPLE, data=data)
    assert "is not kept" in capsys.readouterr().err
    with pytest.raises(UserError, match=f"{name} exists"):
        ludwig("preprocess", "-pcs", yaml.safe_dump(SIMPLE), "--dataset", data)
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_given_metadata_is_used_as_it_is(tmp_path, simple):
    given = simple / "model" / "training_set_metadata.json"
    run = trained(
        tmp_path,
        SIMPLE,
        "--training_set_metadata",
        given,
        data=write_csv(tmp_path / "d.csv", rows_of(20, seed=4)),
    )
    assert (run / "model" / given.name).read_text() == given.read_text()
    with pytest.raises(UserError, match="does not describe the feature 'flag'"):
        trained(tmp_path, config_of(["flag:binary"], ["label:category"]), "--training_set_metadata", given)


def test_visualize_draws_each_runs_curves(tmp_path, simple, every_type):
    files = [run / "training_statistics.json" for run in (simple, every_type)]
    ludwig("visualize", "-v", "learning_curves", "-trs", files[0], "-od", "a")
    names = ["combined_loss", "label_accuracy", "label_hits_at_k", "label_loss"]
    assert sorted(one.name for one in (tmp_path / "a").iterdir()) == [
        f"learning_curves_{name}.pdf" for name in names
    ]
    assert (tmp_path / "a/learning_curves_label_loss.pdf").read_bytes().startswith(b"%PDF")
    ludwig(
        "visualize",
        "-v",
        "learning_curves",
        "-trs",
        *files,
        "-mn",
        r"$\bad$",
        "b",
        "-ofn",
        "price",
        "-ff",
        "png",
        "-od",
        "b",
    )
    with Image.open(*(tmp_path / "b").iterdir()) as image:
        assert image.format == "PNG"

    curves = stored(simple, "training_statistics")
    (axes,) = plots.learning_curves([("_first", curves)], "label", "loss").axes
    assert [list(line.get_ydata()) for line in axes.get_lines()] == [
        curves[one]["label"]["loss"] for one in ("training", "validation")
    ]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [
        "_first training",
        "_first validation",
    ]
    with pytest.raises(UserError, match="is not a run's training_statistics"):
        ludwig("visualize", "-v", "learning_curves", "-trs", simple / "test_statistics.json")


def test_collect_summary_spells_names_as_the_weights_do(every_type, capsys):
    ludwig("collect_summary", "--model", every_type / "model")
    structure, names = capsys.readouterr().out.split("\n\n")
    assert "Conv1d(8, 4" in structure
    assert sorted(names.splitlines()) == sorted(
        safetensors.numpy.load_file(every_type / "model/model_weights.safetensors")
    )


def test_collect_summary_builds_an_architecture_without_its_weights(capsys):
    ludwig("collect_summary", "-pm", hub_model("openai-community/gpt2"))
    names = capsys.readouterr().out.splitlines()
    assert len(names) == 148 and names[2] == "h.0.ln_1.weight"


def test_torchvisions_names_work_or_name_the_extra(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if importlib.util.find_spec("torchvision"):
        ludwig("collect_summary", "-pm", "alexnet")
        assert capsys.readouterr().out.startswith("features.0.weight\n")
    else:
        with pytest.raises(UserError, match=r"\[vision\] extra"):
            ludwig("collect_summary", "-pm", "alexnet")
    with pytest.raises(UserError, match="Cannot load the model no_such_net"):
        ludwig("collect_summary", "-pm", "no_such_net")
