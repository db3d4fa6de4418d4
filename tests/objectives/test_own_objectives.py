"""Objectives from a user's module."""

import json
import sys
from pathlib import Path

import pytest

import rayapp
from tests.chats import chat_recipe, pairs, refused, write_records
from tests.helpers import ROOT, assert_same_steps, metrics

MODULE = """
import sys
from typing import Annotated
from pydantic import AfterValidator, Field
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
forgetful = rayapp.objective("pairs")(lambda pairs, _: pairs.chosen - pairs.reference_chosen)
quits = rayapp.objective("pairs")(lambda pairs, _: sys.exit())

@rayapp.objective("pairs")
def in_place(pairs, settings):
    pairs.chosen.mul_(0)
    return pairs.chosen + pairs.rejected

copying = rayapp.objective("pairs")(lambda pairs, _: 0 * pairs.chosen + pairs.rejected)

class Odd(rayapp.Settings):
    share: Annotated[float, AfterValidator(lambda percent: percent / 100)] = 1
    lambda_: float = Field(1, alias="lambda")
    clip: float = float("inf")
    terms: set[str] = {"a", "b", "c"}

@rayapp.objective("pairs", settings=Odd)
def constant(pairs, settings):
    return 0 * pairs.chosen + min(settings.share + settings.lambda_, settings.clip)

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
        ("own_losses:forgetful", {}, "add reference=True"),
        ("own_losses:quits", {}, "raised SystemExit"),
        ("own_losses:dp0", {}, "has no 'dp0'"),
        ("own_loses:dpo", {}, "Did you mean 'own_losses'"),
        ("own_losses.py:dpo", {}, "Leave out '.py'"),
        ("ipo", {}, "train.dpo.loss=ipo"),
        ("simpo", {"train.beta": 1}, "under train.simpo"),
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


@pytest.mark.parametrize(
    ("module", "text", "message"),
    [
        ("exits", "import sys; sys.exit()", "SystemExit"),
        ("short", "import rayapp; f = rayapp.objective('pairs')(lambda pairs: 0)", r"of \(pairs, settings\)"),
        (
            "a_class",
            "import rayapp, torch; f = rayapp.objective('pairs')(torch.nn.Identity)",
            "be a function",
        ),
        ("json", "f = 1", "an installed module of that name hides json.py"),
    ],
)
def test_modules_that_cannot_be_used(recipe, tmp_path, module, text, message):
    (tmp_path / f"{module}.py").write_text(text)
    with refused(message):
        train(recipe, f"{module}:f")


def test_settings_are_validated_once_and_stored_as_written(recipe):
    given = {"share": 50, "lambda": 5}
    run = train(recipe, "own_losses:constant", **{"train.objective_settings": given})
    assert metrics(run, "loss")[0] == (5.5,)
    assert json.loads(Path(run, "run.json").read_text())["recipe"]["train"]["objective_settings"] == given


def test_changing_the_arguments_in_place_leaves_the_metrics_right(recipe):
    changed, copied = (train(recipe, f"own_losses:{name}") for name in ("in_place", "copying"))
    assert metrics(changed, "loss", "margin") == metrics(copied, "loss", "margin")


def test_an_edit_of_the_module_is_noticed(recipe, tmp_path, capsys, caplog):
    train(recipe, "own_losses:sft")
    (tmp_path / "own_losses.py").write_text(MODULE + "# edited")
    train(recipe, "own_losses:sft")
    assert "the old code runs" in caplog.text and "has been edited" not in capsys.readouterr().out
    del sys.modules["own_losses"]
    train(recipe, "own_losses:sft")
    assert "own_losses:sft has been edited" in capsys.readouterr().out


def test_records_that_a_transform_leaves_out_are_counted(recipe, tmp_path, capsys):
    (tmp_path / "odd.py").write_text(
        "def odd(r):\n    return {'instruction': 'a', 'output': 'b'} if r['n'] % 2 else None"
    )
    source = {
        "path": str(write_records(tmp_path / "n.jsonl", [{"n": n} for n in range(7)])),
        "transform": "odd:odd",
    }
    for _ in ("tokenized", "stored"):
        rayapp.prepare(recipe, {"data.sources": {"a": source}}, local=True)
        assert "a: the transform left out 4 records." in capsys.readouterr().out
