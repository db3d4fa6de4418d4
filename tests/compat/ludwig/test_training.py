import json
import math
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest
import safetensors.numpy
import torch
import yaml

from rayapp import UserError, storage
from rayapp.cli import main
from rayapp.training.trainer import Trainer
from tests.helpers import cli, python
from tests.tables import (
    EVERY_TYPE,
    SIMPLE,
    config_of,
    ludwig,
    predictions,
    rows_of,
    statistics,
    stored,
    trained,
    write_csv,
)


def with_trainer(config, **keys):
    return config | {"trainer": config["trainer"] | keys}


def weights(run):
    return safetensors.numpy.load_file(run / "model" / "model_weights.safetensors")


def test_every_type_of_output_is_learnt_at_once(every_type):
    test = stored(every_type, "test_statistics")
    assert test["price"]["r2"] > 0.99 and test["swapped"]["r2"] > 0.9
    assert test["sign"]["roc_auc"] > 0.98 and test["label"]["accuracy"] == 1
    assert test["animals"]["jaccard"] > 0.95
    assert test["phrase"]["sequence_accuracy"] == test["tokens"]["sequence_accuracy"] == 1
    losses = {name: metrics["loss"] for name, metrics in test.items()}
    assert losses.pop("combined") == pytest.approx(sum(losses.values()) + losses["price"])


@pytest.mark.parametrize(
    "feature",
    [
        {"name": "colour", "type": "category", "encoder": "onehot"},
        {"name": "note", "type": "set"},
        {"name": "note", "type": "bag", "encoder": {"num_fc_layers": 1}},
        {"name": "note", "type": "text", "encoder": {"embedding_size": 16, "num_filters": 8}},
        {
            "name": "note",
            "type": "text",
            "encoder": {"type": "rnn", "state_size": 8, "cell_type": "gru", "bidirectional": True},
        },
        *(
            {"name": "note", "type": "sequence", "encoder": {"reduce_output": one}}
            for one in ("mean", "max", "concat")
        ),
    ],
    ids=str,
)
def test_each_encoder_alone_carries_the_answer(tmp_path, feature):
    run = trained(
        tmp_path, config_of([feature], ["label:category"], trainer={"epochs": 12, "early_stop": -1})
    )
    assert stored(run, "test_statistics")["label"]["accuracy"] == 1


def test_a_run_folder_has_ludwigs_files_and_shapes(every_type):
    curves, test = statistics(every_type)
    assert curves.pop("evaluation_frequency") == {"frequency": 1, "period": "epoch"}
    assert list(curves) == ["training", "validation", "test"]
    for outputs in curves.values():
        assert list(outputs) == list(test)
        assert set(outputs["label"]) == {"loss", "accuracy", "accuracy_micro", "hits_at_k", "roc_auc"}
        for curve in (curve for metrics in outputs.values() for curve in metrics.values()):
            assert len(curve) == 40 and all(map(math.isfinite, curve))

    description, config = (
        stored(every_type, "description"),
        stored(every_type / "model", "model_hyperparameters"),
    )
    assert description["random_seed"] == 42 and description["data_format"] == "csv"
    assert description["dataset"].endswith("data.csv") and description["command"].startswith(
        "rayapp ludwig exp"
    )
    assert description["config"]["trainer"]["optimizer"]["betas"] == [0.9, 0.999]
    assert [one["name"] for one in config["input_features"]] == [
        one["name"] for one in EVERY_TYPE["input_features"]
    ]
    metadata = stored(every_type / "model", "training_set_metadata")
    assert metadata["note"]["idx2str"][:4] == ["<EOS>", "<SOS>", "<PAD>", "<UNK>"]
    assert metadata["colour"]["str2freq"] == {"red": 134, "dark blue": 133, "green": 133}
    assert list((every_type / "model" / "logs").glob("events.out.tfevents.*"))


def test_the_saved_weights_are_those_of_the_best_epoch(tmp_path):
    noise = config_of(
        ["words:sequence", "x:number"],
        ["label:category"],
        trainer={"epochs": 50, "learning_rate": 0.1, "validation_metric": "loss"},
    )
    curves, test = statistics(trained(tmp_path, noise))
    validation = curves["validation"]["label"]["loss"]
    best = validation.index(min(validation))
    assert len(validation) == best + 6 < 50
    assert test["label"]["loss"] == pytest.approx(curves["test"]["label"]["loss"][best], rel=1e-5)
    assert test["label"]["loss"] != pytest.approx(curves["test"]["label"]["loss"][-1], rel=1e-3)


def test_training_metrics_are_means_over_the_epochs_rows(tmp_path):
    """With a rate of 0, they are the saved model's. The best epoch is then the first, which gives six."""
    run = trained(tmp_path, with_trainer(EVERY_TYPE, learning_rate=0, early_stop=5), "-es", "training")
    curves, scored = statistics(run)
    for output in scored:
        assert curves["training"][output]["loss"] == pytest.approx([scored[output]["loss"]] * 6, rel=1e-5)


def test_the_loop_descends_the_loss_that_is_reported(tmp_path, monkeypatch):
    losses, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: losses.append(totals := step(*given)) or totals)
    curves, _ = statistics(trained(tmp_path, with_trainer(EVERY_TYPE, epochs=3, batch_size=128)))
    assert [one.loss for one in losses] == pytest.approx(curves["training"]["combined"]["loss"], rel=1e-5)


def test_a_seed_decides_everything_and_a_name_nothing(tmp_path):
    config = with_trainer(EVERY_TYPE, epochs=2) | {"combiner": {"num_fc_layers": 1, "dropout": 0.3}}
    first = statistics(trained(tmp_path, config, name="a"))
    torch.manual_seed(1)
    assert statistics(trained(tmp_path, config, name="from_the_cache")) == first
    assert statistics(trained(tmp_path, config, "-sspi", "-ssp", name="b")) == first
    assert statistics(trained(tmp_path, config, "-rs", 7, name="c"))[1] != first[1]


def test_another_process_gives_the_same_statistics_without_heavy_imports(simple):
    script = (
        "import sys; from rayapp.compat.ludwig.arguments import main; main(sys.argv[1:]); "
        "print({'ray', 'transformers', 'torch._dynamo', 'torch.distributed.checkpoint'} & set(sys.modules))"
    )
    flags = ["-cs", json.dumps(SIMPLE), "--dataset", simple.parent / "data.csv", "-sspi", "-l", "warning"]
    done = python("-c", script, "experiment", *flags, PYTHONHASHSEED="5")
    assert (done.stdout, done.stderr) == ("set()\n", "")

    assert statistics(Path("results/experiment_run")) == statistics(simple)


def test_nothing_that_is_stored_is_a_pickle(every_type):
    for file in (one for one in every_type.parent.rglob("*") if one.is_file()):
        assert not zipfile.is_zipfile(file) and b"'descr': '|O'" not in file.read_bytes()[:100]
        assert file.suffix in (".json", ".csv", ".npy", ".parquet", ".safetensors") or "tfevents" in file.name


def test_later_runs_take_the_first_free_name(tmp_path):
    run = trained(tmp_path, SIMPLE, verb="train")
    before = (run / "description.json").stat().st_mtime_ns
    with pytest.raises(UserError, match="no column 'absent'"):
        trained(tmp_path, config_of(["absent:number"], ["label:category"]))
    trained(tmp_path, SIMPLE, verb="train")
    assert sorted(one.name for one in tmp_path.glob("one*")) == ["one_run", "one_run_0"]
    assert (run / "description.json").stat().st_mtime_ns == before
    assert sorted(one.name for one in run.iterdir()) == [
        "description.json",
        "model",
        "training_statistics.json",
    ]


def test_each_switch_leaves_out_its_files(tmp_path):
    run = trained(tmp_path, SIMPLE, "-sspi", "-sstd", "-ssts", "-ssm", "-ssp", "-ssl", "-ssuo", "-sstp")
    assert sorted(one.name for one in tmp_path.rglob("*")) == ["data.csv", "one_run", "test_statistics.json"]
    assert stored(run, "test_statistics")["label"]["accuracy"] > 0.5
    run = trained(tmp_path, SIMPLE, "-sstes", "-ssp", "-ssuo", name="two")
    assert {one.suffix for one in run.glob("label_*")} == {".csv"} and not list(run.glob("test_*"))
    assert len(list((run / "model").iterdir())) == 5


def test_given_splits_stay_as_they_are(tmp_path):
    rows = rows_of(60)
    files = [write_csv(tmp_path / f"{name}.csv", some) for name, some in (("a", rows[:25]), ("b", rows[25:]))]
    config = with_trainer(SIMPLE, batch_size=128, epochs=20, early_stop=2)
    ludwig("experiment", "-cs", yaml.safe_dump(config), "--training_set", files[0], "--test_set", files[1])
    run = tmp_path / "results" / "experiment_run"
    curves = stored(run, "training_statistics")
    assert curves["validation"] == {} and len(curves["training"]["label"]["loss"]) == 20
    assert predictions(run)["label_predictions"].tolist() == [row["label"] for row in rows[25:]]


def test_train_steps_override_epochs_and_auto_is_recorded(tmp_path):
    run = trained(tmp_path, with_trainer(SIMPLE, train_steps=14, batch_size="auto"))
    assert stored(run / "model", "model_hyperparameters")["trainer"]["batch_size"] == 16
    assert [one["step"] for one in stored(run / "model", "training_progress")["rounds"]] == [6, 12, 14]


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    config = with_trainer(EVERY_TYPE, epochs=5) | {"combiner": {"num_fc_layers": 1, "dropout": 0.2}}
    whole = trained(tmp_path, config, "-rs", 3, name="whole")
    run = trained(tmp_path, with_trainer(config, epochs=2), "-rs", 3)
    trained(tmp_path, config, "-mrp", run)
    assert statistics(run) == statistics(whole) and not (tmp_path / "one_run_0").exists()
    with pytest.raises(UserError, match="trained on other batches"):
        trained(tmp_path, with_trainer(config, batch_size=8), "-mrp", run)
    with pytest.raises(UserError, match=r"cannot change combiner.num_fc_layers from 1 to 0"):
        trained(tmp_path, config | {"combiner": {}}, "-mrp", run)
    trained(tmp_path, config, "-mrp", run)
    assert statistics(run) == statistics(whole)


def test_a_resume_that_would_lose_or_falsify_a_run_is_refused(tmp_path):
    run = trained(tmp_path, SIMPLE)
    before = weights(run)
    for config, flags, message in (
        (with_trainer(SIMPLE, validation_metric="loss"), [], "cannot change trainer.validation_metric"),
        (SIMPLE | {"input_features": SIMPLE["input_features"][:1]}, [], r"from \['x', 'note'\] to \['x'\]"),
        (SIMPLE, ["-ssm"], "would remove"),
        (SIMPLE, ["-mrp", shutil.copytree(run / "model", tmp_path / "copy")], "outside its run's folder"),
        (SIMPLE | {"combiner": {"num_fc_layers": 1}}, ["-mrp", "new", "-mlp", run], "of another model"),
    ):
        with pytest.raises(UserError, match=message):
            trained(tmp_path, config, "-mrp", run, *flags)
    shutil.rmtree(run / "model" / "training_checkpoints")
    with pytest.raises(UserError, match="no progress to resume from"):
        trained(tmp_path, with_trainer(SIMPLE, epochs=1), "-mrp", run)
    assert all((weights(run)[name] == weight).all() for name, weight in before.items())


def test_a_run_that_fails_leaves_its_best_weights(tmp_path, monkeypatch):
    short, step = trained(tmp_path, with_trainer(SIMPLE, epochs=2), name="short"), Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, at, *rest: step(self, at, *rest) if at < 8 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trained(tmp_path, SIMPLE)
    assert all((weights(tmp_path / "one_run")[name] == one).all() for name, one in weights(short).items())


def test_of_many_probabilities_only_an_epochs_roc_auc_is_sampled(tmp_path, monkeypatch):
    config = config_of(["x:number"], ["label:category"])
    curves, test = statistics(trained(tmp_path, config, name="whole"))
    monkeypatch.setattr("rayapp.tabular.evaluation.outputs._MOST_PROBABILITIES", 150)
    sampled, same = statistics(trained(tmp_path, config))
    exact, rough = (one["training"]["label"].pop("roc_auc") for one in (curves, sampled))
    assert (sampled, same) == (curves, test) and exact != rough == pytest.approx(exact, abs=0.15)


def test_ctrl_c_saves_the_best_weights_and_says_how_to_go_on(tmp_path, monkeypatch, capsys):
    config = with_trainer(SIMPLE, epochs=100_000, early_stop=-1, learning_rate=1e-4)
    flags = ["--dataset", write_csv(tmp_path / "data.csv", rows_of(120)), "--experiment_name", "one"]
    command = ["rayapp", "ludwig", "train", "-cs", json.dumps(config), "--output_directory", tmp_path, *flags]
    step = Trainer.step

    def interrupted_step(self, number, *rest):
        if number == 10:  # In the fourth epoch.
            signal.raise_signal(signal.SIGINT)
        return step(self, number, *rest)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Trainer, "step", interrupted_step)
        patch.setattr(sys, "argv", list(map(str, command)))
        main()
    said = capsys.readouterr().err
    assert "Stopped after epoch 3," in said and f"--model_resume_path {tmp_path}/one_run" in said
    run = tmp_path / "one_run"
    config = with_trainer(config, epochs=len(stored(run, "training_statistics")["test"]["label"]["loss"]) + 2)
    assert weights(run)
    assert statistics(trained(tmp_path, config, "-mrp", run)) == statistics(
        trained(tmp_path, config, name="whole")
    )


def test_a_run_starts_from_saved_weights_with_their_vocabulary(tmp_path, simple):
    data = write_csv(tmp_path / "other.csv", rows_of(50, seed=9)[:40:3] + rows_of(30, seed=8))
    run = trained(tmp_path, with_trainer(SIMPLE, learning_rate=0), "-mlp", simple / "model", data=data)
    assert all((weights(run)[name] == weight).all() for name, weight in weights(simple).items())
    assert stored(run / "model", "training_set_metadata") == stored(simple / "model", "training_set_metadata")


def test_data_and_runs_may_lie_in_a_bucket(tmp_path, s3, simple):
    bucket = s3.new_bucket()
    storage.write_bytes(data := f"{bucket}/data.csv", (simple.parent / "data.csv").read_bytes())
    flags, run = ["--dataset", data, "--output_directory", bucket], f"{bucket}/experiment_run"
    ludwig("train", "-cs", json.dumps(with_trainer(SIMPLE, epochs=1)), *flags)
    ludwig("experiment", "-cs", json.dumps(SIMPLE), *flags, "-mrp", run)
    found = [storage.read_json(f"{run}/{split}_statistics.json") for split in ("training", "test")]
    assert tuple(found) == statistics(simple) and storage.exists(f"{bucket}/data.test.parquet")
    ludwig("predict", "-m", f"{run}/model", "--dataset", data, "-s", "test")
    assert predictions(tmp_path / "results")["label_predictions"].equals(
        predictions(simple)["label_predictions"]
    )


def test_a_guess_at_the_true_label_is_told(tmp_path, capsys):
    trained(tmp_path, config_of(["x:number"], ["sign:binary"]))
    assert "sign: 'down' counts as true" in capsys.readouterr().err


def test_divergence_is_explained_in_the_configs_terms(tmp_path):
    config = config_of(
        ["x:number"], ["price:number"], combiner={"num_fc_layers": 3}, trainer={"learning_rate": 1e20}
    )
    with pytest.raises(UserError, match=r"diverged. Lower trainer.learning_rate"):
        trained(tmp_path, config)


def test_a_pretrained_encoder_is_saved_inside_the_model(tmp_path, chat_model):
    source = shutil.copytree(chat_model, tmp_path / "source")
    original = safetensors.numpy.load_file(source / "model.safetensors")["model.norm.weight"]
    for trainable in (False, True):
        encoder = {
            "type": "auto_transformer",
            "pretrained_model_name_or_path": "source",
            "trainable": trainable,
        }
        config = config_of(
            [{"name": "colour", "type": "text", "encoder": encoder}],
            ["label:category"],
            trainer={"validation_metric": "loss", "epochs": 6},
        )
        run = trained(tmp_path, config, name=str(trainable))
        assert stored(run, "test_statistics")["label"]["accuracy"] == 1
        assert (
            weights(run)["input_features.0_colour.transformer.norm.weight"] != original
        ).any() == trainable
    tuned, encoder["trainable"] = weights(run), False
    frozen = trained(tmp_path, config, "-mlp", run, name="frozen")
    trained(tmp_path, with_trainer(config, epochs=8, early_stop=-1), "-mrp", frozen)
    assert all((weights(frozen)[name] == tuned[name]).all() for name in tuned if "transformer" in name)
    shutil.rmtree(source)
    ludwig(
        "predict", "-m", shutil.move(run / "model", tmp_path / "moved"), "--dataset", tmp_path / "data.csv"
    )
    assert predictions(tmp_path / "results")["label_predictions"].tolist() == [
        row["label"] for row in rows_of(120)
    ]


def test_the_program_names_a_missing_column_and_exits_2(tmp_path):
    config = config_of(["colur:category"], ["label:category"])
    done = cli(
        "ludwig",
        "train",
        "--config_s",
        json.dumps(config),
        "--datas",
        write_csv(tmp_path / "d.csv", rows_of(9)),
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "has no column 'colur'" in done.stderr and "Did you mean 'colour'?" in done.stderr
