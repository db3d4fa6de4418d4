"""Objectives from a user's module."""

import sys
from pathlib import Path

import pytest

import rayapp
from tests.chats import chat_recipe, pairs, refused
from tests.helpers import ROOT, assert_same_steps, metrics

MODULE = """
import rayapp

class Beta(rayapp.Settings):
    beta: float = 0.1

@rayapp.objective("pairs", settings=Beta, reference=True)
def dpo(pairs, settings):
    margin = pairs.chosen - pairs.reference_chosen - pairs.rejected + pairs.reference_rejected
    return -(settings.beta * margin).sigmoid().log()

@rayapp.objective("conversations", learning_rate=3e-5)
def sft(tokens, settings):
    return -tokens.log_probs

@rayapp.objective("conversations", settings=Beta, reference=True)
def anchored(tokens, settings):
    return settings.beta * (tokens.log_probs - tokens.reference_log_probs + 1).square()

mean = rayapp.objective("pairs")(lambda pairs, _: pairs.chosen.mean())
detached = rayapp.objective("pairs")(lambda pairs, _: pairs.chosen.detach())
broken = rayapp.objective("pairs")(lambda pairs, _: pairs.winner)
undecorated = lambda pairs, _: pairs.chosen
"""


@pytest.fixture
def recipe(tmp_path, chat_model, monkeypatch):
    (tmp_path / "own_losses.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "own_losses", raising=False)
    return chat_recipe(tmp_path, chat_model, pairs(16))


def train(recipe, objective, **more):
    overrides = {"name": objective.replace(":", "-"), "train.objective": objective, "train.steps": 3}
    return rayapp.train(recipe, overrides | more, local=True).folder


@pytest.mark.parametrize("name", ["dpo", "sft"])
def test_it_trains_as_the_built_in_one_does_on_the_same_shards(recipe, tmp_path, name):
    built_in, shards = train(recipe, name), sorted(tmp_path.glob("runs/tokens/*.shard"))
    assert_same_steps(train(recipe, f"own_losses:{name}"), built_in)
    assert sorted(tmp_path.glob("runs/tokens/*.shard")) == shards


@pytest.mark.parametrize("lora", [False, True])
def test_tokens_have_a_reference(recipe, lora):
    run = train(recipe, "own_losses:anchored", **{"train.objective_settings.beta": 2, "model.lora": lora})
    first, _, last = metrics(run, "loss")
    assert first[0] == pytest.approx(2, abs=1e-5) and last < first


def test_a_stored_run_is_read_without_its_code(recipe, tmp_path):
    run = train(recipe, "own_losses:dpo")
    with refused("objective_settings.beta"):
        train(recipe, "own_losses:dpo", **{"train.objective_settings.beta": 0.5})
    (tmp_path / "own_losses.py").write_text("raise SystemExit")
    del sys.modules["own_losses"]
    assert Path(rayapp.report(run)).exists() and not rayapp.verify(run).problems
    assert rayapp.export(run, tmp_path / "out", step=3) and "own_losses" not in sys.modules


def test_plan_peek_and_sweep(recipe):
    recipe["train"] = {"objective": "own_losses:anchored", "steps": 2, "precision": "float32"}
    recipe["data"]["split"] = "3,1"
    assert rayapp.peek(recipe, local=True).rows[0].passages[0].kind == "example"
    assert rayapp.plan(recipe, local=True).steps == 2
    best = rayapp.sweep(
        recipe, ["sweep.parameters.train.objective_settings.beta={grid: [1, 2]}"], local=True
    ).best
    assert best.score == pytest.approx(metrics(best.folder)[-1]["validation_cross_entropy"])


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("own_losses:mean", {}, "one loss for each pair"),
        ("own_losses:detached", {}, "has no gradient"),
        ("own_losses:broken", {}, r"raised AttributeError at \S+own_losses.py:\d+: .*winner"),
        ("own_losses:undecorated", {}, "Decorate its function"),
        ("own_losses:absent", {}, "Cannot import the objective"),
        ("own_losses:dpo", {"train.objective_settings.bta": 1}, "Did you mean 'beta'"),
        ("own_losses:dpo", {"train.dpo.beta": 1}, "'dpo' has settings"),
        ("dpo", {"train.objective_settings.beta": 1}, "an objective of your own"),
        ("dpo", {"train.dpo": {"loss": "ipo", "label_smoothing": 0.1}}, "only to the sigmoid loss"),
        ("simp", {}, "Did you mean 'simpo'"),
    ],
)
def test_mistakes(recipe, name, more, message):
    with refused(message):
        train(recipe, name, **more)


def test_orpo_learns_the_preference(recipe):
    run = train(recipe, "orpo", **{"train.steps": 12, "train.learning_rate": 0.01})
    assert metrics(run, "accuracy")[-1] == (1,) and metrics(run, "loss")[-1] < metrics(run, "loss")[0]


def test_the_example_is_short_and_uses_public_names():
    text = (ROOT / "jobs/my_losses.py").read_text()
    assert len(text.splitlines()) < 40 and "from rayapp" not in text
