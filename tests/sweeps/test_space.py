"""Which values are tried, and which sweeps are refused before anything starts."""

import math
import random
from collections import Counter

import pytest

import rayapp
from rayapp import UserError
from rayapp.recipe import Draft, load_recipe
from rayapp.recipe.sweep import Range, Sweep
from rayapp.sweeps.folder import Trial
from rayapp.sweeps.optuna_sampler import OptunaSampler
from rayapp.sweeps.ranges import contains, points, value_at
from rayapp.sweeps.samplers import plan
from rayapp.sweeps.space import Space
from tests.helpers import ROOT, python

RATE = "train.learning_rate"


def planned(skip_reason=lambda values: None, seed=0, **settings):
    return plan(Sweep(**settings), seed, skip_reason)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.learning_rat": {"grid": [1]}}, "unknown key 'learning_rat'. Did you mean 'learning_rate'"),
        ({"trian.steps": {"grid": [1]}}, "Did you mean 'train'"),
        ({"data.sources.c.weight": {"uniform": [0, 1]}}, "there is no source 'c'"),
        ({"model.architecture.hiden_size": {"grid": [8]}}, "Did you mean 'hidden_size'"),
        ({"model.architecture.num_attention_heads": {"grid": [2, 5]}}, "heads: 5 is impossible"),
        ({"data.sequence_length": {"grid": [16, 9999]}}, "9999 is impossible.*context"),
        ({RATE: {"loguniform": [0, 1]}}, "lies above 0"),
        ({RATE: {"loguniform": [1e-2, 1e-4]}}, "the low end comes first"),
        ({RATE: {"uniform": [1, math.inf]}}, "finite"),
        ({RATE: {"uniform": [0, 1]}}, "0.0 is impossible.*greater than 0"),
        ({RATE: {"uniform": [1]}}, r"give two numbers"),
        ({RATE: {"grid": []}}, "at least 1"),
        ({RATE: {"grid": [1], "choice": [2]}}, "exactly one"),
        ({RATE: {"logunifrom": [1, 2]}}, "Did you mean 'loguniform'"),
        ({RATE: [1, 2]}, "say how train.learning_rate varies"),
        ({"train": {"learning_rate": {"grid": [1]}}}, "write each key whole"),
        ({"train.optimizer": {"choice": ["muon", "sgd"]}}, "'sgd' is impossible"),
        ({"train.batch_size": {"uniform": [4, 8]}}, "takes no fractions"),
        ({"train.batch_size": {"integers": [4, 8.5]}}, "whole numbers"),
        ({"train.batch_size": {"integers": [4, 8, 0]}}, "the step must be above 0"),
        ({"cluster.workers": {"grid": [1, 2]}}, "does not change what is learnt"),
        ({"tokenizer.train.vocab_size": {"integers": [300, 400]}}, "tokenized for each value"),
        ({"tokenizer.train.vocab_size": {"grid": list(range(300, 400))}}, "tokenized 100 times"),
        ({"train": {"grid": [{}]}, RATE: {"grid": [1]}}, "a part of train"),
        ({key: {"grid": list(range(1, 200))} for key in (RATE, "seed")}, "39,601 points"),
    ],
)
def test_a_mistaken_key_or_range(recipe, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        rayapp.sweep(recipe, {"sweep.parameters": overrides}, local=True)
    assert not (tmp_path / "runs/tiny").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sweep.rank_by=aa"], "no source 'aa'. Did you mean 'a'"),
        (["data.split=100"], "nothing is held out"),
        (["sweep.steps=4", "sweep.parameters.train.steps.grid=[1]"], "one length"),
        (["sweep.trials=10001"], "less than or equal to 10000"),
        (["sweep.max_repeats=0.01"], r"No trial of this sweep can be run.*would see \w \d\.\d\d times"),
    ],
)
def test_a_mistaken_setting(recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        rayapp.sweep(recipe, overrides, local=True)


def test_a_refusal_comes_before_ray_or_torch_is_imported(recipe):
    program = """
import sys, rayapp
try:
    rayapp.sweep(sys.argv[1], ["sweep.parameters.model.architecture.n_head={grid: [1]}"])
except rayapp.UserError as error:
    print(error, {"ray", "torch"} & set(sys.modules))
"""
    assert python("-c", program, recipe).stdout.endswith("? set()\n")


def test_values_that_need_each_other_are_allowed(recipe):
    both = {"train.steps": {"grid": [None]}, "train.epochs": {"grid": [1, 2]}}
    unweighted = {f"data.sources.{name}.weight": None for name in "ab"}
    space = Space(Draft.read(recipe).overridden({"sweep.parameters": both, **unweighted}))
    assert space.recipe({"train.steps": None, "train.epochs": 2}).train.epochs == 2


@pytest.mark.parametrize(("model", "ends"), [(None, (3e-4, 3e-2)), ({"pretrained": "m"}, (5e-6, 5e-4))])
def test_without_a_section_the_learning_rate_is_searched_around_its_value(recipe, model, ends):
    space = Space(Draft.read(recipe).overridden({"model": model, "tokenizer": None} if model else {}))
    rates = [values[RATE] for values in plan(space.settings, 0, lambda _: None)]
    assert (len(rates), min(rates), max(rates), rates[0]) == (9, *ends, space.base.train.learning_rate)


def test_overrides_reach_keys_that_hold_dots(recipe):
    recipe.write_text(
        recipe.read_text().replace("    b:", "    web.v2:")
        + f"sweep: {{parameters: {{{RATE}: {{grid: [1]}}}}}}"
    )
    changed = load_recipe(
        recipe,
        [
            f"sweep.parameters.{RATE}.uniform=[1e-4, 1]",
            "sweep.parameters.seed={grid: [1]}",
            "data.sources.web.v2.weight=7",
        ],
    )
    assert changed.sweep.parameters == {RATE: Range(uniform=(1e-4, 1)), "seed": Range(grid=[1])}
    assert changed.data.sources["web.v2"].weight == 7
    assert load_recipe(recipe, [f"sweep.parameters.{RATE}=null"]).sweep.parameters == {}


@pytest.mark.parametrize("name", ["sweep-lr", "sweep-blend"])
def test_shipped_sweeps_are_sound(name):
    settings = Space(Draft.read(ROOT / f"configs/{name}.yaml")).settings
    assert len(plan(settings, 0, lambda _: None)) == settings.trials


def test_drawn_values_stay_in_their_range_and_differ():
    rng = random.Random(0)
    for _ in range(200):
        low = 10 ** rng.uniform(-9, 3)
        span = Range(**{rng.choice(["uniform", "loguniform"]): (low, low * (1 + 10 ** rng.uniform(-4, 4)))})
        values = [value_at(span, share / 20) for share in range(21)]
        assert all(contains(span, value) for value in values)
        assert values == sorted(set(values))


def test_integers_include_both_ends_and_keep_their_step():
    span = Range(integers=(32, 130, 32))
    assert Counter(value_at(span, share / 400) for share in range(400)) == dict.fromkeys(
        [32, 64, 96, 128], 100
    )
    assert (points(span, 2), points(span, 9)) == ([32, 128], [32, 64, 96, 128])


def test_a_grid_has_every_point_once_and_goes_from_coarse_to_fine():
    grid = planned(parameters={"a": {"grid": [1, 2, 3.0, 3]}, "b": {"grid": ["x", ["y"]]}})
    assert sorted(str(list(values.values())) for values in grid) == sorted(
        str([a, b]) for a in (1, 2, 3) for b in ("x", ["y"])
    )
    order = [values["a"] for values in planned(parameters={"a": {"grid": list(range(7))}})]
    assert order[:3] == [3, 1, 5]
    assert len(planned(parameters={"a": {"grid": list(range(7))}}, trials=4)) == 4


def test_grid_search_spreads_its_trials_over_ranges():
    ranges = {"a": {"loguniform": [1e-4, 1e-2]}, "b": {"uniform": [0, 1]}, "c": {"choice": ["x", "y"]}}
    grid = planned(parameters=ranges, search="grid", trials=20)
    assert (len(grid), {one["a"] for one in grid}, {one["b"] for one in grid}) == (
        18,
        {1e-4, 1e-3, 1e-2},
        {0, 0.5, 1},
    )


def test_random_search_is_seeded_and_extends():
    ranges = {"a": {"loguniform": [1e-6, 1]}, "b": {"grid": [1, 2]}}
    many = planned(parameters=ranges, trials=400)
    assert planned(parameters=ranges, trials=5) == many[:5] != planned(parameters=ranges, trials=5, seed=1)
    assert Counter(values["b"] for values in many) == {1: 200, 2: 200}
    assert 160 < sum(values["a"] < 1e-3 for values in many) < 240


def test_random_search_repeats_nothing_and_avoids_obstacles():
    few = planned(parameters={"a": {"choice": [1, 2, 3]}}, trials=10_000)
    assert sorted(values["a"] for values in few) == [1, 2, 3]
    allowed = planned(
        lambda values: "no" if values["a"] > 0.1 else None, parameters={"a": {"uniform": [0, 1]}}
    )
    assert len(allowed) == 12
    assert max(values["a"] for values in allowed) <= 0.1


def test_optuna_closes_in_on_an_optimum_also_when_resumed_before_every_trial():
    # At random, 15 of these 60 would be.
    assert sum(map(near_the_optimum_of_the_last_twenty, range(3))) >= 27


def near_the_optimum_of_the_last_twenty(seed):
    ranges = {
        "rate": {"loguniform": [1e-8, 1]},
        "kind": {"grid": [["a"], ["b"]]},
        "n": {"integers": [2, 8, 2]},
    }
    settings, trials = Sweep(parameters=ranges, search="optuna", trials=40), []

    def distance(values):
        return abs(math.log10(values["rate"]) + 2)

    def skip_reason(values):
        return "no" if values["n"] == 8 else None

    while (search := OptunaSampler(settings, seed, skip_reason, trials)).left:
        trial = Trial(len(trials) + 1, search.sample(trials), "completed")
        trial.score = distance(trial.values)
        if trial.values["rate"] > 0.3:
            trial.status, trial.score = "diverged", None
        elif trial.score > 3:
            trial.status, trial.rungs = "stopped", {0: trial.score}
        trials.append(trial)
    assert len({str(trial.values) for trial in trials}) == 40
    assert {trial.values["n"] for trial in trials} <= {2, 4, 6}
    return sum(distance(trial.values) < 1 for trial in trials[20:])
