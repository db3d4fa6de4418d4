"""Whole sweeps of a tiny model, without Ray."""

import os
import random
import shlex
import signal
import sys
from pathlib import Path

import pytest
import torch
import yaml
from matplotlib.figure import Figure

import rayapp
from benchmarks.paced import Pace
from rayapp import UserError
from rayapp.cli import main
from rayapp.objectives.next_token import NextToken
from rayapp.pipeline import inputs
from rayapp.training.saver import Saver
from rayapp.training.trainer import Trainer
from tests.helpers import curve, jsonl, make_project, metrics, rates, sentences, trial_rows, wait_for
from tests.processes import started

RATE = "train.learning_rate"
SHORTENED = [
    "train.steps=200",
    "train.warmup_steps=10",
    "data.sources.b.weight={0: 1, 100: 3}",
    "sweep.steps=20",
]
FIVE = [*SHORTENED, rates(1e-5, 1e-3, 1e-2, 3e-2, 1e30)]


@pytest.fixture(autouse=True)
def _charts_are_built_but_not_rendered(monkeypatch):
    """Rendering takes as long as a tiny sweep's trials. `swept` and the report's own tests do render."""
    monkeypatch.setattr(Figure, "savefig", lambda self, file, **_: file.write("<svg></svg>"))


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    return rayapp.sweep(make_project(tmp_path_factory.mktemp("swept")), FIVE, local=True)


def test_the_table_records_how_each_trial_ended(swept):
    rows = {float(row[RATE]): row for row in trial_rows(swept.folder)}
    assert list(rows[1e-2])[:5] == ["trial", "status", "steps", "score", RATE]
    assert {rate: (row["status"], int(row["steps"])) for rate, row in rows.items() if rate != 3e-2} == {
        1e-2: ("completed", 20),
        1e-5: ("stopped", 4),
        1e-3: ("stopped", 4),
        1e30: ("diverged", 1),
    }
    whole, stopped = (rows[rate] for rate in (1e-2, 1e-3))
    assert whole["parameters"] == stopped["parameters"] != ""
    assert [int(whole[key]) / int(stopped[key]) for key in ("tokens", "flops")] == [5, 5]
    assert (rows[1e30]["score"], "step 2" in rows[1e30]["reason"]) == ("", True)
    best = min(
        (row for row in rows.values() if row["status"] == "completed"), key=lambda row: float(row["score"])
    )
    assert (swept.best.name, swept.best.score) == (best["trial"], float(best["score"]))
    assert swept.best.score == metrics(swept.best.folder)[-1]["validation_loss"]


def test_trials_share_their_batches_and_keep_no_checkpoints(swept):
    hashes = metrics(swept.best.folder, "batch_hash")
    for trial in swept.trials:
        assert metrics(trial.folder, "batch_hash") == hashes[: trial.steps]
    assert len({metrics(trial.folder)[0]["loss"] for trial in swept.trials}) == 1
    assert not list(Path(swept.folder).glob("trials/*/checkpoints/*"))
    assert Path(swept.best.folder, "model/model.safetensors").exists()


def test_the_best_recipe_is_plain_and_repeats_the_winner_at_trial_length(swept):
    text = Path(swept.best_recipe).read_text()
    best = yaml.safe_load(text)
    assert (best["name"], "sweep" in best, best["data"]["sources"]["b"]["weight"]) == (
        "tiny-best",
        False,
        {0: 1, 100: 3},
    )
    assert [best["train"][key] for key in ("steps", "warmup_steps", "learning_rate")] == [
        200,
        10,
        swept.best.values[RATE],
    ]
    overrides = shlex.split(text.splitlines()[1].partition(": ")[2])
    assert curve(rayapp.train(swept.best_recipe, overrides, local=True).folder) == curve(swept.best.folder)


def test_a_finished_sweep_returns_without_ray_and_the_command_says_what_is_next(swept, monkeypatch, capsys):
    before = {file: file.stat().st_mtime_ns for file in Path(swept.folder).glob("trials/*/*")}
    monkeypatch.setenv("RAY_ADDRESS", "no-such-scheme://")
    recipe = Path(swept.folder).parent.parent / "tiny.yaml"
    monkeypatch.setattr(sys, "argv", ["rayapp", "sweep", str(recipe), *FIVE])
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    assert f"rayapp train {swept.best_recipe}" in capsys.readouterr().out
    assert before == {file: file.stat().st_mtime_ns for file in before}


@pytest.mark.parametrize(
    "change", ["sweep.steps=30", "train.batch_size=4", "sweep.rank_by=a", "sweep.parameters.seed={grid: [1]}"]
)
def test_a_change_that_would_make_trials_incomparable_is_refused(swept, change):
    with pytest.raises(UserError, match="incomparable"):
        rayapp.sweep(Path(swept.folder).parent.parent / "tiny.yaml", [*FIVE, change], local=True)


def test_a_range_is_extended_after_a_warning_on_the_same_data(recipe, tmp_path, capsys):
    first = rayapp.sweep(recipe, [rates(1e-5, 1e-4)], local=True)
    assert "Warning: The best train.learning_rate, 0.0001, is at the upper edge" in capsys.readouterr().out
    (tmp_path / "a.jsonl").write_text(jsonl(sentences(300, seed=9)), "utf-8")
    second = rayapp.sweep(recipe, [rates(1e-5, 1e-4, 1e-2, 1e30), "train.learning_rate=1"], local=True)
    assert (second.trials[:2], second.best.values, second.warnings) == (first.trials, {RATE: 1e-2}, [])
    assert metrics(second.best.folder, "batch_hash") == metrics(first.best.folder, "batch_hash")


def kill_in_the_third_trial(recipe, folder, *_):
    Pace(pace := recipe.parent / "pace").set(0.1)
    with started(
        sys.executable, "-m", "benchmarks.paced", pace, "sweep", recipe, *FIVE, "--local"
    ) as process:
        process.wait_for("trial-003 started")
        wait_for(lambda: any(folder.glob("trials/trial-003/checkpoints/*/checkpoint.json")))
        os.kill(process.pid, signal.SIGKILL)
        assert process.wait(60) == -signal.SIGKILL
        assert "Run the same command again" not in process.output()


def press_ctrl_c_in_the_third_trial(recipe, folder, monkeypatch, capsys):
    step = Trainer.step

    def interrupted_step(self, number, *rest):
        if number == 5 and (folder / "trials/trial-003").exists():
            signal.raise_signal(signal.SIGINT)
        return step(self, number, *rest)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Trainer, "step", interrupted_step)
        patch.setattr(sys, "argv", ["rayapp", "sweep", str(recipe), *FIVE, "--local"])
        main()
    assert "Run the same command again" in capsys.readouterr().err


@pytest.mark.parametrize("interrupt", [kill_in_the_third_trial, press_ctrl_c_in_the_third_trial])
def test_an_interrupted_sweep_ends_as_an_unbroken_one(
    recipe, tmp_path, swept, monkeypatch, capsys, interrupt
):
    interrupt(recipe, folder := tmp_path / "runs/tiny", monkeypatch, capsys)
    done = (folder / "trials/trial-001/metrics.jsonl").read_bytes()

    resumed = rayapp.sweep(recipe, FIVE, local=True)
    assert "trial-003 started: train.learning_rate=0.03, from step" in capsys.readouterr().out
    assert trial_rows(folder) == trial_rows(swept.folder)
    assert [curve(one.folder) for one in resumed.trials] == [curve(one.folder) for one in swept.trials]
    assert (folder / "trials/trial-001/metrics.jsonl").read_bytes() == done


def test_a_trial_that_runs_out_of_memory_does_not_end_the_others(recipe, monkeypatch):
    forward = NextToken.forward

    def hungry(self, batch):
        if batch.input_ids_BT.shape[1] == 64:
            raise torch.OutOfMemoryError
        return forward(self, batch)

    monkeypatch.setattr(NextToken, "forward", hungry)
    result = rayapp.sweep(
        recipe, ["sweep.parameters.data.sequence_length={grid: [64, 32]}", "train.steps=2"], local=True
    )
    assert [trial.status for trial in result.trials] == ["out_of_memory", "completed"]


def test_without_any_score_there_is_no_best_recipe(recipe, tmp_path):
    with pytest.raises(UserError, match=r"No trial has a score.*1e\+30: The .* is NaN"):
        rayapp.sweep(recipe, [rates(1e30)], local=True)
    assert sorted(file.name for file in tmp_path.glob("runs/tiny/*.*")) == [
        "report.html",
        "sweep.json",
        "trials.csv",
    ]


def test_the_time_limit_pauses_a_trial_that_more_time_finishes(recipe, unbroken, monkeypatch):
    step, late = Trainer.step, []
    monkeypatch.setattr(
        Trainer, "step", lambda self, number, *rest: late.append(number) or step(self, number, *rest)
    )
    monkeypatch.setattr("rayapp.sweeps.scheduler.Scheduler.seconds", property(lambda _: 10.0 * len(late)))
    # The news of a save in the background could bring the stop a step forward.
    settings = [rates(3e-3, 1e-4), "train.checkpoint_every=null"]
    paused = rayapp.sweep(recipe, [*settings, "sweep.minutes=1"], local=True)
    assert [(trial.status, trial.steps) for trial in paused.trials] == [("paused", 7)]
    assert paused.warnings[0].startswith("The time is up")
    finished = rayapp.sweep(recipe, [*settings, "sweep.minutes=9"], local=True)
    assert (curve(finished.best.folder), late[:12]) == (curve(unbroken.folder), list(range(1, 13)))


@pytest.fixture
def two_languages(recipe, tmp_path):
    """Source b is digits, which share nothing with the words of a."""
    rng = random.Random(0)
    for name, lines in (("b.txt", 300), ("more.txt", 40)):
        (tmp_path / name).write_text("\n".join("-".join(rng.choices("123", k=20)) for _ in range(lines)))
    return [
        f"data.sources.digits={{validation: {tmp_path}/more.txt}}",
        "data.sources.b.weight=1",
        "train.steps=16",
        "train.checkpoint_every=null",
        "train.learning_rate=1e-2",
    ]


@pytest.mark.parametrize(("target", "weight"), [("a", 8), ("digits", 0.125), ("null", 1)])
def test_a_blend_moves_towards_the_source_that_it_is_ranked_by(recipe, two_languages, target, weight):
    weights = ["sweep.parameters.data.sources.a.weight={grid: [0.125, 1, 8]}", "sweep.scheduler=none"]
    result = rayapp.sweep(recipe, [*two_languages, *weights, f"sweep.rank_by={target}"], local=True)
    assert result.best.values == {"data.sources.a.weight": weight}
    last = metrics(result.best.folder)[-1]
    assert result.best.score == last["validation_loss_by_source"].get(target, last["validation_loss"])


def test_a_source_for_validation_only_changes_no_batch(recipe, tmp_path, unbroken):
    (tmp_path / "c.txt").write_text("\n".join(sentences(20, seed=5)), "utf-8")
    only = [f"data.sources.c={{validation: {tmp_path}/c.txt}}"]
    result = rayapp.train(recipe, only, local=True)
    assert curve(result.folder) == curve(unbroken.folder)
    assert result.validation_loss_by_source.keys() == {"a", "b", "c"}
    planned = rayapp.plan(recipe, only).sources["c"]
    assert (planned.tokens, planned.share, planned.repeats, planned.validation_tokens > 0) == (0, 0, 0, True)
    with pytest.raises(UserError, match="takes no weight"):
        rayapp.sweep(recipe, [*only, "sweep.parameters.data.sources.c.weight={grid: [1]}"])


def test_the_cap_on_repeats_is_for_the_full_run(recipe):
    overrides = ["train.steps=120", "sweep.steps=4", "data.sources.b.weight=1", "sweep.rank_by=b"]
    key = "sweep.parameters.data.sources.b.weight"
    free = rayapp.sweep(recipe, [*overrides, f"{key}={{grid: [50]}}", "name=free"], local=True)
    assert "may memorise it" in free.warnings[0]
    capped = rayapp.sweep(recipe, [*overrides, f"{key}={{grid: [2, 50]}}", "sweep.max_repeats=4"], local=True)
    assert [(trial.status, trial.steps) for trial in capped.trials] == [("completed", 4), ("skipped", 0)]
    drawn = [
        f"{key}={{loguniform: [0.01, 100]}}",
        "sweep.max_repeats=4",
        "sweep.trials=5",
        "sweep.search=optuna",
    ]
    for trial in rayapp.sweep(recipe, [*overrides, *drawn, "name=drawn"], local=True).trials:
        sources = rayapp.plan(recipe, {"train.steps": 120, **trial.values}).sources
        assert trial.steps and max(source.repeats for source in sources.values()) <= 4


def test_each_tokenizer_is_run_once_and_scored_for_the_same_text(recipe, monkeypatch):
    written, write = [], inputs.write_shard
    monkeypatch.setattr(inputs, "write_shard", lambda task: written.append(task.shard_id) or write(task))
    sizes = ["sweep.parameters.tokenizer.train.vocab_size={grid: [257, 330]}", "sweep.scheduler=none"]
    result = rayapp.sweep(recipe, [*sizes, rates(1e-9, 1e-8), "train.steps=2"], local=True)
    assert len(written) == len(set(written)) == 4
    # Untrained, the larger vocabulary has the higher loss for a token, but far fewer tokens.
    small, large = (
        next(t for t in result.trials if t.values["tokenizer.train.vocab_size"] == n) for n in (257, 330)
    )
    assert metrics(large.folder)[-1]["validation_loss"] > small.score > 1.5 * large.score


def test_values_that_do_not_go_together_cost_only_their_own_trial(recipe):
    shapes = {
        "model.architecture.hidden_size": {"grid": [24, 32]},
        "model.architecture.num_attention_heads": {"grid": [3, 2]},
    }
    result = rayapp.sweep(
        recipe, {"sweep.parameters": shapes, "sweep.scheduler": "none", "sweep.steps": 2}, local=True
    )
    assert [tuple(trial.values.values()) for trial in result.trials if trial.status == "failed"] == [(32, 3)]
    assert sum(trial.status == "completed" for trial in result.trials) == 3


def test_a_sweep_beside_a_run_of_its_name_and_from_its_checkpoint(recipe, unbroken):
    run = rayapp.train(recipe, local=True)
    rayapp.sweep(recipe, [rates(1e-3)], local=True)
    assert rayapp.train(recipe, local=True) == run
    branch = [
        "name=on",
        "train.init_from=tiny@8",
        "train.steps=100",
        "sweep.steps=18",
        "train.schedule=constant_then_decay",
        rates(1e-2, 1e-6),
    ]
    result = rayapp.sweep(recipe, branch, local=True)
    assert [(trial.status, trial.steps) for trial in result.trials] == [("completed", 18), ("stopped", 11)]
    assert curve(result.best.folder)[:8] == curve(unbroken.folder)[:8]
    bias = "sweep.parameters.model.architecture.attention_bias={grid: [true]}"
    with pytest.raises(UserError, match=r"True is impossible\. model\.architecture\.attention_bias"):
        rayapp.sweep(recipe, [*branch, bias, "name=other"], local=True)


def test_a_stopped_trial_writes_no_checkpoint_unless_all_are_kept(recipe, monkeypatch):
    saved, save = [], Saver.save
    monkeypatch.setattr(Saver, "save", lambda self, at, wait: saved.append(at.step) or save(self, at, wait))
    overrides = [rates(1e-2, 1e-6), "train.checkpoint_every=null"]
    rayapp.sweep(recipe, overrides, local=True)
    kept = rayapp.sweep(recipe, [*overrides, "name=kept", "train.keep_checkpoints=all"], local=True)
    assert saved == [12, 12, 3]
    assert len(list(Path(kept.folder).glob("trials/*/checkpoints/*"))) == 2


def test_a_sweep_of_epochs_on_an_object_store(recipe, s3):
    bucket = s3.new_bucket()
    overrides = {
        "storage": bucket,
        "train.steps": None,
        "train.epochs": 2,
        "sweep.steps": 10,
        "sweep.trials": 3,
        "train.checkpoint_every": None,
    }
    overrides |= {f"data.sources.{name}.weight": None for name in "ab"}
    result = rayapp.sweep(recipe, overrides, local=True)
    assert (result.best.steps, result.best_recipe) == (10, f"{bucket}/tiny/best.yaml")
    assert rayapp.sweep(recipe, overrides, local=True) == result
    assert rayapp.plan(result.best_recipe).steps == rayapp.plan(recipe, overrides).steps > 10
