import copy
from dataclasses import replace
from pathlib import Path

import pytest

from rayapp.recipe import load_recipe
from rayapp.reporting.differences import compare
from rayapp.reporting.history import History
from rayapp.runs.folder import RunFolder
from tests.helpers import ROOT


@pytest.fixture(scope="module")
def base(unbroken):
    return History(RunFolder(unbroken.folder), "base")


def changed(history, *overrides):
    other = copy.copy(history)
    other.recipe = load_recipe(Path(history.run.uri).parent.parent / "tiny.yaml", overrides)
    return other


@pytest.mark.parametrize(
    "overrides",
    [
        ["name=other", "storage=elsewhere"],
        ["data.sources.a.weight={0: 0.3, 3: 0.3}", "data.sources.b.weight={0: 0.1, 6: 0.3}"],
        ["data.split=9,1"],
        ["train.warmup_steps=1"],
        ["data.sources.a.path=moved/a.jsonl"],
        ["model.architecture.hidden_act=silu"],
        ["model.loader=causal_lm", "train.expert_balancing=none"],  # As an earlier release's run is read.
        ["train.batch_size={0: 8}"],
        ["train.steps=null", "train.tokens=3072"],
    ],
    ids=str,
)
def test_another_spelling_is_no_difference(base, overrides):
    assert compare([base, changed(base, *overrides)])[0] == {}


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("data.sources.a.weight=2", [3, 2]),
        ("data.split=8,2", ["90,10,0", "8,2,0"]),
        ("train.steps=40", [12, 40]),  # The warm-up follows, but neither recipe states it.
        ("train.warmup_steps=2", [None, 2]),
        ("model.architecture.hidden_act=gelu", [None, "gelu"]),
        ("data.template_arguments.x=1", [None, 1]),
    ],
)
def test_a_difference_is_listed_alone(base, override, values):
    assert compare([base, changed(base, override)])[0] == {override.partition("=")[0]: values}


def test_a_schedule_is_one_value(base):
    one, other = (
        changed(base, "train.batch_size={0: 8, 4: 16}", skips)
        for skips in ("train.skip_steps=[2, 3]", "train.skip_steps=[[2, 3]]")
    )
    assert compare([one, other])[0] == {}
    assert compare([base, one])[0]["train.batch_size"] == [8, {0: 8, 4: 16}]


def test_as_many_steps_of_larger_batches_are_more_tokens(base):
    small, large = (
        changed(base, "train.steps=null", f"train.tokens={384 * rows}", f"train.batch_size={rows}")
        for rows in (4, 8)
    )
    assert compare([small, large])[0].keys() == {"train.tokens", "train.batch_size"}


def test_files_that_changed_under_one_path(base):
    other, source = copy.copy(base), base.corpus.sources["a"]
    grown = replace(source, train=[*source.train, replace(source.train[0], tokens=5)])
    other.corpus = replace(base.corpus, sources=base.corpus.sources | {"a": grown})
    ((key, (before, after)),) = compare([base, other])[0].items()
    assert (key, after - before) == ("tokens in a", 5)


def test_balancing_is_a_difference_between_mixtures_of_experts():
    names = "experts-1", "experts-unbalanced-1"
    runs = [History(RunFolder(f"{ROOT}/tests/stored/{name}/runs/mixtral"), name) for name in names]
    assert compare(runs)[0]["train.expert_balancing"] == ["auto", "none"]
