import json
import threading
from pathlib import Path

import pytest

import rayapp
from rayapp.cluster.local import LocalCluster
from rayapp.models.child_process import Cancelled, call_in_child
from rayapp.pipeline import checkpoint_scorer
from rayapp.reporting import tracking
from rayapp.runs.events import Scored
from rayapp.runs.folder import RunFolder
from rayapp.runs.step_scores import latest_scores
from tests.helpers import curve, rates, wait_for
from tests.tasks import write_tasks

BITS = "arc_easy/answer_bits_per_byte"


@pytest.fixture
def tasks(tmp_path):
    return {"evaluate.tasks": {"names": "arc_easy", "data": write_tasks(tmp_path / "tasks"), "items": 4}}


@pytest.fixture
def no_spare(monkeypatch):
    """As for a large model, which waits for the end of training."""
    monkeypatch.setattr(checkpoint_scorer, "_MOST_PARAMETERS_ON_THE_DRIVER", 0)


def bits_of(model, tasks):
    settings = dict(tasks["evaluate.tasks"])
    (result,) = rayapp.eval_tasks(model, settings.pop("names"), local=True, **settings)
    return result.scores["arc_easy"]["answer_bits_per_byte"]


def bits_by_step(folder):
    return {one.step: one.scores.get(BITS) for one in latest_scores(RunFolder.at(folder))}


def test_scores_come_while_the_run_goes_on_and_reach_everything(
    recipe, tasks, unbroken, tmp_path, monkeypatch
):
    from rayapp.training.trainer import Trainer

    run, step, tracked = str(tmp_path / "runs/tiny"), Trainer.step, []

    def step_once_scored(self, number, *arguments):
        if number == 9:
            wait_for(lambda: rayapp.status(run).scores_step == 7)
        return step(self, number, *arguments)

    monkeypatch.setattr(Trainer, "step", step_once_scored)
    monkeypatch.setattr(
        tracking.TrackedRun, "add", lambda _, event: isinstance(event, Scored) and tracked.append(event.step)
    )
    result = rayapp.train(recipe, tasks | {"evaluate.every": 7, "train.keep_checkpoints": "all"}, local=True)
    assert curve(run) == curve(unbroken.folder) and tracked == [7, 12]
    assert bits_by_step(run) == pytest.approx({7: bits_of(f"{run}@7", tasks), 12: bits_of(run, tasks)})
    assert (
        result.scores["tasks"][0].scores["arc_easy"]["answer_bits_per_byte"]
        == rayapp.status(run).scores[BITS]
    )
    assert f"<figcaption>{BITS}" in Path(rayapp.report(run)).read_text()
    for at in 7, 12:
        card = Path(rayapp.export(run, tmp_path / f"model-{at}", step=at), "README.md").read_text()
        assert f"| {BITS} | {bits_by_step(run)[at]:.4f} |" in card
    assert rayapp.verify(run).ok


def test_checkpoints_are_kept_until_they_are_scored(recipe, tasks, no_spare):
    run = rayapp.train(recipe, tasks | {"evaluate.every": 3, "train.keep_checkpoints": 1}, local=True).folder
    assert list(bits_by_step(run)) == [3, 6, 9, 12] and all(bits_by_step(run).values())
    assert RunFolder.at(run).checkpoints().steps() == [12]


def test_keep_best_by_a_task(recipe, tasks, no_spare):
    # The tasks' words are not the run's, so the model gets worse at them.
    overrides = tasks | {"evaluate.every": 5, "train.keep_best": "arc_easy", "train.learning_rate": 0.03}
    result = rayapp.train(recipe, overrides, local=True)
    bits = bits_by_step(result.folder)
    assert list(bits) == [5, 10, 12] and result.best_step == min(bits, key=bits.get) != 12
    assert bits_of(f"{result.folder}/model", tasks) == pytest.approx(bits[result.best_step])
    assert [one[0] for one in curve(result.folder)] == list(range(1, 13))
    assert len(Path(result.folder, "starts.jsonl").read_text().splitlines()) == 1
    for name, message in (
        ("arc_easy/ac", "Did you mean 'acc'"),
        ("piqa", "'piqa' is no source, and none of the tasks"),
    ):
        with pytest.raises(rayapp.UserError, match=message):
            rayapp.train(recipe, overrides | {"name": "wrong", "train.keep_best": name}, local=True)


def test_a_failure_to_score_does_not_stop_training(recipe, tasks, monkeypatch, capsys):
    from rayapp.training.trainer import Trainer

    def failing(*_):
        raise RuntimeError("The node is gone.")

    def step_after_failures(self, number, *arguments, step=Trainer.step):
        if number == 12:
            wait_for(lambda: bits_by_step(str(recipe.parent / "runs/tiny")))
        return step(self, number, *arguments)

    monkeypatch.setattr(LocalCluster, "run_on_spare", failing)
    monkeypatch.setattr(Trainer, "step", step_after_failures)
    bits = bits_by_step(rayapp.train(recipe, tasks | {"evaluate.every": 7}, local=True).folder)
    assert bits[7] is None and bits[12]
    assert "step 7 could not be scored. The node is gone." in capsys.readouterr().out


def test_a_child_can_be_cancelled():
    import functools
    import time

    (cancel := threading.Event()).set()
    with pytest.raises(Cancelled):
        call_in_child(functools.partial(time.sleep, 600), "Sleeping", cancel)


@pytest.mark.parametrize(
    ("rank_by", "metric", "sign"), [("arc_easy", "answer_bits_per_byte", 1), ("arc_easy/acc", "acc", -1)]
)
def test_a_sweep_ranks_by_a_task(recipe, tasks, rank_by, metric, sign):
    overrides = [
        rates(0.001, 0.03),
        f"sweep.rank_by={rank_by}",
        "data.split=1,0,0",
        f"evaluate.tasks={json.dumps(tasks['evaluate.tasks'])}",
    ]
    result = rayapp.sweep(recipe, overrides, local=True)
    settings = {key: tasks["evaluate.tasks"][key] for key in ("data", "items")}
    expected = rayapp.eval_tasks([one.folder for one in result.trials], "arc_easy", local=True, **settings)
    assert [one.score for one in result.trials] == pytest.approx(
        [sign * one.scores["arc_easy"][metric] for one in expected]
    )
    assert result.best.score == min(one.score for one in result.trials)


def test_a_stored_recipe_runs_no_task_file_unasked(recipe, tasks, tmp_path):
    stock = Path(pytest.importorskip("lm_eval.tasks").__file__).with_name("arc")
    (tmp_path / "own.yaml").write_text(f"include: {stock}/arc_easy.yaml")
    tasks["evaluate.tasks"]["names"] = str(tmp_path / "own.yaml")
    run = rayapp.train(recipe, tasks | {"train.steps": 1}, local=True).folder
    with pytest.raises(rayapp.UserError, match="would run code"):
        rayapp.train(run, local=True)
