"""The decisions of a sweep, with made-up losses in place of training."""

import csv
from types import SimpleNamespace

import pytest

from rayapp.cluster import Failure
from rayapp.data.shards.corpus import Corpus, Shard, SourceShards
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import Diverged, OutOfMemory, UserError
from rayapp.recipe import Draft
from rayapp.recipe.schedule import learning_rate
from rayapp.recipe.sweep import Range, Sweep
from rayapp.runs.events import Saved, StepDone
from rayapp.runs.folder import RunFolder
from rayapp.runs.results import RunResult
from rayapp.sweeps import results
from rayapp.sweeps import scheduler as module
from rayapp.sweeps.asha import rung_steps
from rayapp.sweeps.folder import SweepFolder, Trial
from rayapp.sweeps.plans import TrialPlanner
from rayapp.sweeps.recipe_scheduler import RecipeScheduler
from rayapp.sweeps.space import Space

SHARDS = SourceShards([Shard("0" * 32, 1_000_000, 1, 0, ["file"], [True], 0)], [])
CORPUS = Corpus(StoredTokenizer("t", "f", 300, (), 0, 0, True), {"a": SHARDS, "b": SHARDS})


@pytest.fixture
def make_scheduler(recipe, tmp_path):
    def make(*overrides, trials=6):
        grid = f"sweep.parameters.seed={{grid: {list(range(trials))}}}"
        space = Space(Draft.read(recipe).overridden([grid, "train.steps=100", *overrides]))
        return RecipeScheduler(
            SweepFolder(RunFolder(str(tmp_path / "sweep"))),
            TrialPlanner(space, {"{}": CORPUS}),
            lambda _: None,
        )

    return make


def start(scheduler):
    scheduler.mark_running(name := scheduler.next())
    return scheduler.in_flight[name]


def validate(scheduler, trial, step, loss):
    scheduler.handle_event(
        trial.name, StepDone(step, 5.0, 0.1, 1, 1.0, "", 1.0, 0.0, 0, None, {"a": loss, "b": loss})
    )


def play(scheduler, loss, error=None):
    """The next trial, with the same loss at each rung, until it is told to stop or meets its error."""
    trial = start(scheduler)
    for step in scheduler.plans[trial.name].rungs:
        validate(scheduler, trial, step, loss)
        if scheduler.must_stop(trial.name):
            scheduler.end(trial.name, None, None)
            return trial
    result = None if error else RunResult("", 100, 0, loss, {"a": loss, "b": loss})
    scheduler.end(trial.name, result, error and Failure(error, False))
    return trial


@pytest.mark.parametrize(
    ("first", "warmup", "last", "expected"),
    [
        (0, 10, 100, {15: 0, 30: 1, 60: 2}),
        (0, 30, 100, {60: 2}),
        (0, 100, 100, {}),
        (800, 100, 900, {815: 0, 830: 1, 860: 2}),
        (0, 0, 1, {}),
    ],
)
def test_rungs_lie_after_the_warm_up_and_before_the_end(first, warmup, last, expected):
    assert rung_steps(Sweep(), first, warmup, last) == expected


def test_only_the_best_third_so_far_goes_on(make_scheduler):
    scheduler = make_scheduler(trials=7)
    steps = [play(scheduler, loss).steps for loss in (3, 4, 2, 2.5, 3.5, 2.2, 2)]
    # The sixth is second of six at the first rung, but only second of three at the next.
    assert steps == [100, 15, 100, 15, 15, 30, 100]
    assert scheduler.next() is None
    assert make_scheduler("sweep.scheduler=none", trials=7).left == 4


def test_without_a_scheduler_or_during_the_warm_up_none_is_stopped(make_scheduler):
    assert {
        play(scheduler, loss).status
        for scheduler in [make_scheduler("sweep.scheduler=none")]
        for loss in (1, 2)
    } == {"completed"}
    assert play(make_scheduler("train.warmup_steps=60"), 9).status == "completed"


def test_a_new_scheduler_remembers_the_rungs_and_continues_what_was_running(make_scheduler):
    first = make_scheduler()
    play(first, 3)
    running = start(first)
    validate(first, running, 15, 2)

    second = make_scheduler()
    assert second.left == 5
    resumed = second.in_flight[second.next()]
    assert (resumed.name, resumed.values) == (running.name, running.values)
    assert play(second, 1).status == "completed"
    second.mark_running(resumed.name)
    validate(second, resumed, 15, 2)  # Again, from an earlier checkpoint: the verdict stands.
    assert not second.must_stop(resumed.name)
    assert play(second, 2.5).status == "stopped"


def test_a_trial_that_lost_only_to_one_that_diverged_is_taken_up_again(make_scheduler):
    scheduler = make_scheduler(trials=2)
    leader = start(scheduler)
    validate(scheduler, leader, 15, 2)
    loser = play(scheduler, 3)
    assert (loser.status, scheduler.left) == ("stopped", 0)
    scheduler.end(leader.name, None, Failure(Diverged("The loss at step 30 is NaN", "Advice."), False))
    assert (leader.status, leader.score, leader.reason) == ("diverged", None, "The loss at step 30 is NaN.")
    assert play(scheduler, 3) is loser
    assert results.best_of(scheduler.trials).status == "completed"


def test_each_kind_of_failure_is_recorded_and_only_retryable_ones_are_tried_again(make_scheduler):
    scheduler = make_scheduler("sweep.scheduler=none", trials=4)
    errors = [OutOfMemory(1), UserError("A node does not see it."), RuntimeError("a bug")]
    assert [play(scheduler, 3, error).status for error in errors] == ["out_of_memory", "failed", "failed"]
    assert play(scheduler, 50).status == "diverged"
    assert (scheduler.left, make_scheduler(trials=4).left) == (0, 3)
    assert play(make_scheduler(trials=4), 3).status == "completed"
    assert "2 of 4 trials failed" in next(results.search_warnings({}, make_scheduler(trials=4).trials))


def test_machine_failures_are_retried_while_checkpoints_keep_coming(make_scheduler):
    scheduler, statuses = make_scheduler("cluster.max_failures=1", trials=1), []
    for saved in (False, True, False):
        trial = start(scheduler)
        if saved:
            scheduler.handle_event(trial.name, Saved(10))
        scheduler.end(trial.name, None, Failure(RuntimeError("a worker's process died"), True))
        statuses.append(trial.status)
    assert statuses == ["paused", "paused", "failed"]


def test_a_full_disk_ends_the_sweep_and_not_one_trial_after_another(make_scheduler):
    with pytest.raises(OSError, match="full"):
        play(make_scheduler(), 3, OSError("full"))
    assert make_scheduler().trials[0].status == "running"


def test_the_time_limit_counts_over_all_commands(make_scheduler, monkeypatch):
    clock = SimpleNamespace(now=1000, monotonic=lambda: clock.now)
    monkeypatch.setattr(module, "time", clock)
    scheduler = make_scheduler("sweep.minutes=1")
    clock.now += 999  # Waiting for the cluster.
    trial = start(scheduler)
    clock.now += 59
    assert not scheduler.must_stop(trial.name)
    clock.now += 1
    assert scheduler.must_stop(trial.name)
    scheduler.end(trial.name, None, None)
    assert (trial.status, scheduler.next(), make_scheduler("sweep.minutes=1").next()) == (
        "paused",
        None,
        None,
    )
    assert make_scheduler("sweep.minutes=2").next() == trial.name


def test_trials_are_shortened_with_their_schedules(recipe):
    overrides = ["train.steps=1000", "train.warmup_steps=50", "sweep.steps=100"]
    overrides += ["data.sources.b.weight={0: 1, 2: 2, 3: 5, 800: 3}"]
    plans = TrialPlanner(Space(Draft.read(recipe).overridden(overrides)), {"{}": CORPUS})
    short = plans.plan(Trial(1, {"train.learning_rate": 0.1})).recipe
    assert (short.train.steps, short.train.warmup_steps, short.train.learning_rate) == (100, 5, 0.1)
    assert short.data.sources["b"].weight == {0: 1, 1: 5, 80: 3}


def test_a_branch_is_shortened_from_where_it_leaves_its_parent(recipe):
    def plans(*more):
        overrides = ["train.steps=10000", "sweep.steps=8200", "train.init_from=parent@8000", *more]
        return TrialPlanner(Space(Draft.read(recipe).overridden(overrides)), {"{}": CORPUS})

    values = {"train.learning_rate": 1}
    annealed = plans("train.schedule=constant_then_decay", "train.decay_fraction=0.1")
    short, full = annealed.plan(Trial(1, values)).recipe.train, annealed.space.recipe(values).train
    assert [learning_rate(short, 8000 + step, 8200) for step in (1, 100, 150, 200)] == pytest.approx(
        [learning_rate(full, 8000 + 10 * step, 10000) for step in (1, 100, 150, 200)]
    )
    assert "already decaying" in plans("train.schedule=cosine").skip_reason(values)


def finished(key, scores):
    return [
        Trial(number, {key: value}, "completed", 9, score)
        for number, (value, score) in enumerate(scores.items())
    ]


@pytest.mark.parametrize(
    ("span", "scores", "edge"),
    [
        ({"grid": [1, 2, 3]}, {1: 5, 2: 4, 3: 3}, "upper"),
        ({"grid": [1, 2, 3]}, {1: 3, 2: 4, 3: 5}, "lower"),
        ({"grid": [1, 2, 3]}, {1: 5, 2: 4, 3: None}, None),
        ({"grid": [0, 1]}, {0: 3, 1: 4}, None),
        ({"grid": [1]}, {1: 3}, None),
        ({"choice": ["a", "b"]}, {"a": 3, "b": 4}, None),
        ({"loguniform": [1e-4, 1]}, {1e-4: 4, 1.2e-4: 3, 0.5: 5}, "lower"),
        ({"loguniform": [1e-4, 1]}, {1e-4: 4, 1e-3: 3, 0.5: 5}, None),
        ({"loguniform": [1e-4, 1]}, {1e-4: 4, 1e-3: 3}, "upper"),
        ({"grid": [1e-4, 1e-3, 1]}, {1e-4: 4, 1e-3: 3, 1: 5}, None),
    ],
)
def test_a_best_value_at_the_edge_gets_a_warning(span, scores, edge):
    warnings = list(results.search_warnings({"key": Range(**span)}, finished("key", scores)))
    assert [f"at the {edge} edge" in warning for warning in warnings] == [True] * bool(edge)


def test_an_early_score_never_beats_a_final_one():
    early, final = Trial(1, {}, "stopped", 20, 1.0, 20), Trial(2, {}, "completed", 100, 2.0)
    assert results.best_of([early, final]) is final
    further = Trial(3, {}, "paused", 35, 1.5, 30)
    assert results.best_of([early, further]) is further
    assert "No trial has reached its end" in next(results.search_warnings({}, [early]))


def test_the_table_keeps_text_from_being_a_formula(tmp_path):
    values = ["=1+1", " @x", "-dir/file", 'a,"b"\n', -0.5, [1, 2]]
    trials = [Trial(number, {"key": value}) for number, value in enumerate(values)]
    results.write_table(SweepFolder(RunFolder(str(tmp_path))), ["key"], trials)
    with (tmp_path / "trials.csv").open(newline="") as file:
        cells = [row["key"] for row in csv.DictReader(file)]
    assert cells == ["'=1+1", "' @x", "'-dir/file", 'a,"b"\n', "-0.5", "[1, 2]"]
