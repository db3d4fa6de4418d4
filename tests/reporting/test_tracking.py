"""The real clients: MLflow on a SQLite file, and Weights & Biases offline."""

import importlib.util
import shutil
from pathlib import Path

import pytest

import rayapp
from rayapp import UserError, storage
from rayapp.runs.folder import RunFolder
from tests.helpers import metrics, rates


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    variables = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name in ("MLFLOW_TRACKING_URI", "WANDB_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


def mlflow_runs(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("rayapp").experiment_id])


def test_a_resumed_run_continues_its_mlflow_run(recipe, tmp_path):
    overrides = ["tracking.mlflow=true", f"data.sources.odd (name)={{validation: {tmp_path}/c.txt}}"]
    (tmp_path / "c.txt").write_text("the cat sees the dog")
    folder = Path(rayapp.train(recipe, overrides, local=True).folder)
    shutil.rmtree(next(folder.glob("checkpoints/step-00000012-*")))
    (folder / "summary.json").unlink()
    result = rayapp.train(recipe, overrides, local=True)

    client, (run,) = mlflow_runs(tmp_path)
    assert (run.info.run_name, run.info.status, run.data.params["train.steps"]) == ("tiny", "FINISHED", "12")
    logged = {(one.step, one.value) for one in client.get_metric_history(run.info.run_id, "train/loss")}
    assert sorted(logged) == metrics(folder, "step", "loss")
    assert (
        run.data.metrics["validation_by_source/odd _name_"] == result.validation_loss_by_source["odd (name)"]
    )


def test_each_trial_is_a_run_in_both(recipe, tmp_path, capsys):
    import wandb

    try:
        rayapp.sweep(recipe, [rates(1e-2, 1e30), "tracking={mlflow: true, wandb: {project: p}}"], local=True)
    finally:
        wandb.teardown()  # Ends its service process.
    assert "tracking." not in capsys.readouterr().out
    _, runs = mlflow_runs(tmp_path)
    assert {(run.info.run_name, run.info.status, run.data.tags["rayapp.sweep"]) for run in runs} == {
        ("tiny-trial-001", "FINISHED", "tiny"),
        ("tiny-trial-002", "FAILED", "tiny"),
    }
    trial = tmp_path / "runs/tiny/trials/trial-001"
    (file,) = trial.glob("logs/wandb/offline-run-*/*.wandb")
    logged = file.read_bytes()
    assert b"tiny-trial-001" in logged
    assert sum(repr(loss).encode() in logged for (loss,) in metrics(trial, "loss")) == 12


def test_a_tracker_that_fails_costs_one_warning(recipe, capsys):
    result = rayapp.train(recipe, ["tracking.mlflow.uri=no-such-scheme://somewhere"], local=True)
    assert (result.steps, capsys.readouterr().out.count("Warning: tracking.mlflow failed")) == (12, 1)
    assert "somewhere" not in Path(rayapp.report(result.folder)).read_text("utf-8")


def test_a_missing_client_is_named_at_once(recipe, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"install rayapp with its \[wandb\] extra"):
        rayapp.train(recipe, ["tracking.wandb=true"])


def test_the_tracking_id_is_checked_and_an_old_one_is_kept(recipe):
    run = RunFolder(rayapp.train(recipe, ["train.steps=1"], local=True).folder)
    first, file = run.tracking_id(), Path(run.path("tracking-id"))
    whole = file.read_bytes()
    for damaged in (b"", whole[:-1], (b"1" if whole[0] == ord("0") else b"0") + whole[1:]):
        file.write_bytes(damaged)
        with pytest.raises(UserError, match=r"tracking-id.*Delete it"):
            run.tracking_id()
        assert "tracking-id" in rayapp.verify(run.uri).problems[0]
    file.write_bytes(whole[:32])
    assert run.tracking_id() == first == storage.digest(whole[:32].hex())
