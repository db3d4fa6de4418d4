import io
import json
import math
import shutil
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import rayapp
from rayapp import UserError, storage
from rayapp.pipeline import status as reading
from rayapp.pipeline.inputs import Inputs
from rayapp.pipeline.recording import recording_run
from rayapp.pipeline.stages import Stages
from rayapp.reporting.progress import Progress
from rayapp.reporting.status_text import describe
from rayapp.runs import lease, status_tracker, status_writer
from rayapp.runs.events import Fault, Started, StepDone
from rayapp.runs.folder import RunFolder
from rayapp.runs.lease import Lease
from rayapp.runs.start import Start
from rayapp.runs.status import StatusRecord, write_record
from tests.helpers import ROOT, metrics, rates, wait_for
from tests.processes import started

STEADY = ["train.warmup_steps=0", "train.final_learning_rate_fraction=1"]
IDLE_DRIVER = """
import sys, time
from rayapp.pipeline.recording import Lease, Progress, Start, recording_run
from rayapp.runs.folder import RunFolder
run, progress = RunFolder(sys.argv[1]), Progress(sys.stdout)
with Lease(run, print) as lease, recording_run(Start(run, 8), lease, progress):
    progress.note("recording")
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(status_writer, "WRITE_SECONDS", 0.02)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.5)
    monkeypatch.setattr(reading, "FOLLOW_SECONDS", 0.02)


def step(number, loss=2.5):
    return StepDone(number, loss, 0.1, 4, 1234.0, "", 1.0, 0.0, 0, None, skipped=math.isnan(loss))


@contextmanager
def job(folder):
    """A driver without workers. The test gives its events."""
    run, progress = RunFolder(str(folder)), Progress(io.StringIO())
    with Lease(run, progress.note) as held, recording_run(Start(run), held, progress):
        yield progress


def status_when(folder, **wanted):
    def matches():
        found.append(rayapp.status(folder))
        return all(getattr(found[-1], key) == value for key, value in wanted.items())

    found = []
    wait_for(matches, 30)
    return found[-1]


def renew_from_afar(folder, clock_gap):
    held = {"format": 1, "id": "x", "host": "far", "pid": 1, "machine": "far"}
    storage.write_json(f"{folder}/lease/1.json", held | {"renewed": time.time() + clock_gap})


def signalling_at(monkeypatch, number):
    show = Progress.show

    def signalling(self, event):
        show(self, event)
        if isinstance(event, StepDone) and event.step == number:
            signal.raise_signal(signal.SIGTERM)
            wait_for(lambda: "Stopping" in (self.status.record.message or ""), 30)

    monkeypatch.setattr(Progress, "show", signalling)


@pytest.mark.parametrize("store", ["folder", "s3"])
def test_a_live_job_is_current_between_checkpoints(store, tmp_path, request):
    root = request.getfixturevalue("s3").new_bucket() if store == "s3" else tmp_path
    folder = f"{root}/run"
    with pytest.raises(UserError), job(folder) as progress:
        progress.begin("shard", 9)
        progress.advance(3)
        assert status_when(folder, message="shard 3/9").phase == "tokenizing"
        progress.status.enter("starting")
        progress.show("Waiting for 4 GPUs")
        assert status_when(folder, message="Waiting for 4 GPUs").state == "running"
        for event in (Started(0, 50, "a model", 1), step(1), Fault("Lost a node."), step(2, math.nan)):
            progress.show(event)
        now = status_when(folder, step=2)
        assert (now.state, now.phase, now.steps, now.loss, now.workers) == ("running", "training", 50, 2.5, 4)
        assert (now.last_fault.message, now.last_fault.step, now.last_checkpoint) == ("Lost a node.", 1, None)
        assert [one.step for one in rayapp.status(root)] == [2]
        with pytest.raises(UserError, match="another job"), job(folder):
            pass
        assert rayapp.status(folder).state == "running"
        raise UserError("No more.")
    ended = rayapp.status(folder)
    assert (ended.state, ended.step, ended.last_fault.message) == ("failed", 2, "No more.")


def test_the_time_left_follows_the_pace_since_the_workers_started(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(status_tracker, "time", clock)
    tracker = status_tracker.StatusTracker()
    for taken, seconds in ((0, 2), (10, 5)):
        clock.now += 1000
        tracker.add(Started(taken, 100, "", 1))
        for number in range(taken + 1, taken + 11):
            clock.now += seconds
            tracker.add(step(number))
        assert tracker.record.seconds_left == pytest.approx(seconds * (90 - taken))


@pytest.mark.parametrize("clock_gap", [-7200, -100, 100, 7200])
def test_a_job_on_another_clock_is_running_only_while_it_renews(tmp_path, monkeypatch, clock_gap):
    write_record(f"{tmp_path}/status.json", StatusRecord("x", phase="training", step=7))
    renew_from_afar(tmp_path, clock_gap)
    clock = SimpleNamespace(time=time.time, monotonic=time.monotonic)
    monkeypatch.setattr(lease, "time", clock)
    clock.sleep = lambda _: renew_from_afar(tmp_path, clock_gap)
    alive = rayapp.status(tmp_path)
    assert (alive.state, alive.host) == ("running", "far")
    clock.sleep = lambda _: None
    dead = rayapp.status(tmp_path)
    assert (dead.state, dead.step) == ("failed", 7)
    assert "fell silent" in dead.last_fault.message


def test_following_ends_when_a_machine_vanishes(tmp_path, monkeypatch):
    write_record(f"{tmp_path}/status.json", StatusRecord("x", phase="training"))
    renew_from_afar(tmp_path, 0)
    updates = reading.StatusReader(str(tmp_path)).follow()
    assert next(updates).state == "running"
    later = SimpleNamespace(time=lambda: time.time() + 31, monotonic=lambda: time.monotonic() + 31)
    monkeypatch.setattr(lease, "time", later)
    assert [one.state for one in updates] == ["failed"]


def test_a_job_that_ends_between_two_reads_is_not_taken_for_killed(tmp_path, monkeypatch):
    uri = f"{tmp_path}/status.json"
    write_record(uri, StatusRecord("x"))
    monkeypatch.setattr(
        lease.LeaseWatcher, "holder", lambda *_: write_record(uri, StatusRecord("x", "stopped"))
    )
    assert rayapp.status(tmp_path).state == "stopped"


def test_a_killed_job_has_failed_and_its_resumed_run_remembers(recipe, interrupted):
    assert rayapp.status(interrupted).state == "stopped"
    with started(sys.executable, "-c", IDLE_DRIVER, interrupted) as first:
        first.wait_for("recording")
        assert status_when(interrupted, message="recording").state == "running"
    killed = rayapp.status(interrupted)
    assert (killed.state, killed.step, killed.last_checkpoint) == ("failed", 12, 8)
    with pytest.raises(UserError, match="batch_size"):
        rayapp.train(recipe, ["train.batch_size=4"], local=True)
    assert rayapp.status(interrupted).state == "failed"
    rayapp.train(recipe, local=True)
    done = rayapp.status(interrupted)
    assert (done.state, done.step, done.steps, done.last_checkpoint) == ("finished", 12, 12, 12)
    assert done.loss == metrics(interrupted)[-1]["loss"]
    assert "fell silent" in done.last_fault.message


def test_the_log_of_a_stopped_job_says_where_it_resumes(recipe, tmp_path, monkeypatch, capsys):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # An earlier test's Ray node leaves its own handler.
    rarely = ["train.checkpoint_every=100"]
    with monkeypatch.context() as patch, pytest.raises(rayapp.Stopped):
        signalling_at(patch, 2)
        rayapp.train(recipe, rarely, local=True)
    shown = capsys.readouterr().out
    assert shown.index("Without it, the run starts afresh.") < shown.index("Saved the checkpoint of step 3.")
    stopped = rayapp.status(tmp_path / "runs/tiny")
    assert (stopped.state, stopped.step, stopped.last_checkpoint, stopped.last_fault) == (
        "stopped",
        3,
        3,
        None,
    )

    monkeypatch.setattr(Inputs, "corpus", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        rayapp.train(recipe, rarely, local=True)
    assert "the run resumes from step 3." in capsys.readouterr().out
    assert replace(rayapp.status(stopped.folder), updated=0) == replace(stopped, updated=0)


def test_a_finished_run_changes_its_state_only_when_it_is_extended(recipe, monkeypatch):
    run = rayapp.train(recipe, STEADY, local=True).folder
    before, corpus, seen = rayapp.status(run), Inputs.corpus, []
    for refused in ("seed=5", "evaluate.perplexity.path=nothing.txt"):
        with pytest.raises(UserError):
            rayapp.train(recipe, [*STEADY, "train.steps=14", refused], local=True)
        assert rayapp.status(run) == before

    def watched(*arguments):
        seen.append(status_when(run, state="running").step)
        return corpus(*arguments)

    def failing(*_):
        raise UserError("The evaluation failed.")

    monkeypatch.setattr(Inputs, "corpus", watched)
    monkeypatch.setattr(Stages, "complete", failing)
    with pytest.raises(UserError, match="evaluation"):
        rayapp.train(recipe, [*STEADY, "train.steps=14"], local=True)
    after = rayapp.status(run)
    assert (before.state, seen, after.state, after.step) == ("finished", [12], "failed", 14)


def test_a_failure_before_the_first_step(recipe, tmp_path):
    with pytest.raises(UserError):
        rayapp.train(recipe, ["data.sources.a.column=body"], local=True)
    (failed,) = rayapp.status(tmp_path / "runs")
    assert (failed.state, failed.step, failed.loss) == ("failed", 0, None)
    assert "no column 'body'" in describe(failed)


def test_a_status_that_cannot_be_written_does_not_hold_up_training(recipe, monkeypatch):
    blocked, trained, complete = threading.Event(), threading.Event(), Stages.complete

    def hanging(*_):
        blocked.set()
        trained.wait()
        raise OSError("No space left")

    monkeypatch.setattr(status_writer, "write_record", hanging)
    monkeypatch.setattr(Stages, "complete", lambda *arguments: trained.set() or complete(*arguments))
    run = rayapp.train(recipe, local=True).folder
    assert blocked.is_set()
    assert (rayapp.status(run).state, rayapp.status(run).step) == ("finished", 12)


def test_a_replaced_job_writes_no_status(tmp_path):
    with suppress(UserError), job(tmp_path):
        status_when(tmp_path, phase="preparing")
        (tmp_path / "lease/2.json").write_text("{}")
        write_record(f"{tmp_path}/status.json", StatusRecord("newer", "stopped", step=9))
        raise UserError("Taken over.")
    assert (rayapp.status(tmp_path).state, rayapp.status(tmp_path).step) == ("stopped", 9)


def test_a_sweep_and_a_run_of_the_same_name(recipe, tmp_path, monkeypatch):
    folder, seen = tmp_path / "runs/tiny", []
    overrides = [rates(0.01, 0.001), "train.steps=4", "sweep.scheduler=none"]

    def stopping(self, *_):
        if not seen:
            wait_for(lambda: [one.steps for one in rayapp.status(folder).trials] == [4], 30)
            seen.append(rayapp.status(folder))
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(rayapp.Stopped):
        patch.setattr(Progress, "show_live", stopping)
        rayapp.sweep(recipe, overrides, local=True)
    assert [(one.kind, one.state) for one in (*seen, *seen[0].trials)] == [
        ("sweep", "running"),
        ("trial", "running"),
    ]
    stopped, trial = rayapp.status(folder), rayapp.status(folder / "trials/trial-001")
    assert (stopped.state, stopped.trials) == ("stopped", [trial])
    assert (trial.state, trial.last_checkpoint) == ("stopped", trial.step)

    rayapp.sweep(recipe, overrides, local=True)
    with pytest.raises(UserError):
        rayapp.sweep(recipe, [*overrides, "train.batch_size=4"], local=True)
    done = rayapp.status(folder)
    assert [(one.state, one.step) for one in (done, *done.trials)] == [
        ("finished", 8),
        *[("finished", 4)] * 2,
    ]

    rayapp.train(recipe, ["train.steps=2"], local=True)
    assert [(one.kind, one.step) for one in rayapp.status(folder.parent)] == [("run", 2), ("sweep", 8)]
    assert (rayapp.status(folder).kind, rayapp.status(folder / "trials")) == ("run", done)


@pytest.mark.parametrize("runs", sorted(ROOT.glob("tests/stored/*/runs")), ids=lambda runs: runs.parent.name)
def test_runs_of_earlier_releases(runs):
    found = rayapp.status(runs)
    assert {one.name for one in found} == {one.name for one in runs.iterdir()} - {"tokens"}
    for one in (one for one in found if one.kind == "run"):
        last, finished = metrics(one.folder)[-1], Path(one.folder, "summary.json").exists()
        assert one.state == ("finished" if finished else "stopped")
        assert (one.step, one.loss, one.warnings) == (last["step"], last["loss"], [])
    for trial in (trial for one in found for trial in one.trials):
        stored = json.loads(Path(trial.folder, "trial.json").read_text("utf-8"))["status"]
        assert trial.state != "running" and (trial.state == "finished") == (stored == "completed")


def test_a_damaged_run_hides_no_other(unbroken, tmp_path, monkeypatch):
    for name in ("damaged", "forbidden", "good"):
        shutil.copytree(unbroken.folder, tmp_path / name)
    for file in ("status.json", "summary.json", "run.json", "recipe.yaml", "metrics.jsonl"):
        (tmp_path / "damaged" / file).write_bytes(b'{"step\0\xff')
    (tmp_path / "status.txt").touch()
    list_names = storage.list_names

    def refusing(uri):
        if uri.endswith("forbidden"):
            raise PermissionError("Access denied")
        return list_names(uri)

    monkeypatch.setattr(storage, "list_names", refusing)
    found = [(one.state, one.step, len(one.warnings)) for one in rayapp.status(tmp_path)]
    assert found == [("finished", 12, 2), ("unknown", 0, 1), ("finished", 12, 0)]
    assert "status.json is damaged" in " ".join(rayapp.verify(tmp_path / "damaged").problems)
