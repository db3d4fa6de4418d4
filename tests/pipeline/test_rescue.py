"""Skipped steps, spikes, divergence, and the best checkpoint."""

import itertools
import json
import math
import random
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rayapp
from rayapp import UserError
from rayapp.recipe import load_recipe
from rayapp.recipe.schedule import learning_rate
from rayapp.runs.best import best_step
from rayapp.runs.folder import RunFolder
from rayapp.runs.skips import Skips
from rayapp.training.optimizer import Optimizer
from rayapp.training.skipping import Skipper
from tests.chats import chat_recipe, pairs
from tests.helpers import GLM_MOE, jsonl, metrics, sentences

LONG = ["train.steps=40", "train.learning_rate=0.01", "data.sources.b.weight=1"]


def train(recipe, *overrides):
    return rayapp.train(recipe, overrides, local=True)


def skipped(run):
    return [line["step"] for line in metrics(run.folder) if line.get("skipped")]


def steps_of(run):
    return [(line["batch_hash"], line.get("loss"), line.get("skipped")) for line in metrics(run.folder)]


def same_weights(*folders):
    first, second = (load_file(Path(folder, "model.safetensors")) for folder in folders)
    return all(torch.equal(first[name], second[name]) for name in first)


def lose_steps_after(run, step):
    for folder in Path(run.folder, "checkpoints").iterdir():
        if int(folder.name.split("-")[1]) > step:
            shutil.rmtree(folder)
    Path(run.folder, "summary.json").unlink()


def noise_at(tmp_path, first, last):
    rng = random.Random(0)
    lines = ["".join(rng.choices("QWXYZ#@%&", k=300)) for _ in range(30)]
    (tmp_path / "noise.jsonl").write_text(jsonl(lines))
    weight = {0: 0, first - 1: 1e6, last: 0}
    return f"data.sources.noise={{path: {tmp_path}/noise.jsonl, weight: {weight}}}"


@pytest.fixture
def harm(monkeypatch, recipe):
    """Makes the updates of some steps multiply the weights. A step is known by its learning rate."""

    def at(steps, factor):
        rates = {learning_rate(load_recipe(recipe, LONG).train, step, 40) for step in steps}
        step = Optimizer.step

        def harmful(self, rate):
            step(self, rate)
            for weight in self._names if rate in rates else ():
                weight.data.mul_(factor)

        monkeypatch.setattr(Optimizer, "step", harmful)

    return at


@pytest.mark.parametrize(
    "model", [[], [f"model.architecture={json.dumps(GLM_MOE)}"]], ids=["dense", "experts"]
)
def test_a_skipped_step_changes_nothing(recipe, tmp_path, model, unbroken, capsys):
    common = [*model, "train.checkpoint_every=1", "train.keep_checkpoints=all"]
    run = train(recipe, *common, "train.skip_steps=[3, [6, 8]]")
    assert skipped(run) == [3, 6, 7, 8]
    assert "4 of 12 steps were skipped" in capsys.readouterr().out
    assert metrics(run.folder, "step", "batch_hash") == metrics(unbroken.folder, "step", "batch_hash")

    def checksums(step):
        return json.loads(
            next(Path(run.folder).glob(f"checkpoints/step-{step:08d}-*/checkpoint.json")).read_text()
        )["checksums"]

    assert checksums(4) != checksums(5) == checksums(8) != checksums(9)
    whole = steps_of(run)
    lose_steps_after(run, 8)
    assert steps_of(train(recipe, *common, "train.skip_steps=[[6, 7], 8, 3]")) == whole


def test_future_steps_may_be_skipped_on_resuming(recipe, interrupted):
    with pytest.raises(UserError, match=r"Changing train\.skip_steps .* before step 8: .*tiny@4"):
        train(recipe, "train.skip_steps=[[8, 10]]")
    assert skipped(train(recipe, "train.skip_steps=[[9, 10]]")) == [9, 10]


@pytest.mark.parametrize("wrong", ["[0]", "[[5, 3]]", "[[1, 2, 3]]", "[60-65]", "[true]", "[1.5]"])
def test_wrong_steps_to_skip(recipe, wrong):
    with pytest.raises(UserError, match=r"train\.skip_steps: lists steps from 1 and ranges"):
        load_recipe(recipe, [f"train.skip_steps={wrong}"])


def test_spikes_are_skipped_shown_and_repeated(recipe, tmp_path):
    common = [*LONG, noise_at(tmp_path, 30, 33), "train.keep_checkpoints=all"]
    run = train(recipe, *common, "train.skip_spikes=true")
    assert skipped(run) == [30, 31, 32, 33]
    whole = steps_of(run)
    assert whole == steps_of(train(recipe, *common, "name=listed", "train.skip_steps=[[30, 33]]"))
    worst = rayapp.peek_spikes(recipe, common, count=4)
    assert {one.step for one in worst} == {30, 31, 32, 33}
    assert {row.source for one in worst for row in one.rows} == {"noise"}

    lose_steps_after(run, 28)  # The stored decisions hold, whatever the threshold has become.
    assert steps_of(train(recipe, *common, "train.skip_spikes.threshold=1e9")) == whole


def test_a_lasting_rise_is_accepted(recipe, tmp_path):
    common = [*LONG, noise_at(tmp_path, 27, 99), "train.skip_spikes.max_in_a_row=3"]
    run = train(recipe, *common, "train.keep_checkpoints=all")
    assert skipped(run) == [27, 28, 29]
    whole = steps_of(run)
    lose_steps_after(run, 28)
    assert steps_of(train(recipe, *common)) == whole


def test_a_smaller_batch_is_no_spike(recipe, monkeypatch):
    """Late in a run the gradient is mostly noise, whose norm goes by the root of the batch size."""
    monkeypatch.setattr(Optimizer, "scale_and_clip", lambda self, scale: scale**0.5)
    common = ["train.skip_spikes=true", "train.steps=14", "data.sources.b.weight=1"]
    assert not skipped(train(recipe, *common, "train.batch_size={0: 16, 12: 1}"))
    assert not skipped(train(recipe, *common, "train.batch_size=1", "name=b", "train.init_from=tiny@12"))


def test_rare_text_is_not_skipped_for_ever(recipe):
    """In real text, each batch with a row in a rare script spiked, and the more so the longer it went unlearnt."""
    settings, rng, skips, records = (
        load_recipe(recipe, ["train.skip_spikes=true"]).train,
        random.Random(0),
        Skips(),
        [],
    )
    unusual = dict.fromkeys(range(20, 260, 20), (4.7, 6)) | {
        61: (4.7, 6),
        90: (7, 6),
        110: (4, 50),
        130: (math.nan, 1),
    }
    whole = Skipper(settings, 0, skips=skips)
    for step in range(1, 201):
        loss, norm = unusual.get(step) or (rng.gauss(4, 0.05), rng.gauss(1, 0.03))
        resumed = Skipper(settings, step - 1, records, Skips(list(skips.spikes)))
        accepted = whole.accepts(step, loss, norm)
        assert accepted == resumed.accepts(step, loss, norm)
        records.append({"step": step, "loss": loss, "grad_norm": norm, "skipped": not accepted})
    assert skips.spikes == [20, 40, 60, 61, 90, 110, 130]


@pytest.mark.parametrize(("factor", "steps"), [(5, range(21, 27)), (math.nan, range(21, 25))])
def test_a_harmful_update_that_was_saved_is_undone_on_resuming(recipe, harm, factor, steps):
    harm([24], factor)
    if math.isnan(factor):
        for advice in (
            r"peek \S+/tiny --step 25",
            "gives NaN.*last steps, run again with train.skip_spikes=true",
        ):
            with pytest.raises(UserError, match=advice):
                train(recipe, *LONG)
    else:
        lose_steps_after(train(recipe, *LONG, "train.keep_checkpoints=all"), 24)
    assert skipped(train(recipe, *LONG, "train.skip_spikes=true")) == list(steps)


@pytest.mark.parametrize("factor", [math.nan, 5])
@pytest.mark.parametrize("step", [24, 39])
def test_a_harmful_update_is_undone(recipe, harm, factor, step, capsys):
    harm([step], factor)
    run = train(recipe, *LONG, "train.skip_spikes=true", "train.keep_checkpoints=1")
    first, last = skipped(run)[0], skipped(run)[-1]
    assert step - 4 < first <= step < last <= step + 2
    assert f"skipping steps {first} to {last}" in capsys.readouterr().out
    listed = train(recipe, *LONG, "name=listed", f"train.skip_steps=[[{first}, {last}]]")
    assert steps_of(run) == steps_of(listed)
    assert same_weights(f"{run.folder}/model", f"{listed.folder}/model")
    assert rayapp.verify(run.folder).ok


@pytest.mark.parametrize(("harmful", "steps"), [(9, [6, 7, 8, 9, 10, 11]), (12, [9, 10, 11, 12])])
def test_rewards_do_not_hide_that_the_weights_are_nan(tmp_path, chat_model, monkeypatch, harmful, steps):
    updates, update = itertools.count(1), Optimizer.step

    def harmful_once(self, rate):
        update(self, rate)
        for weight in self._names if next(updates) == harmful else ():
            weight.data.fill_(math.nan)

    monkeypatch.setattr(Optimizer, "step", harmful_once)
    recipe = chat_recipe(tmp_path, chat_model, pairs(24), "grpo")
    run = train(recipe, "train.steps=12", "train.batch_size=2", "train.skip_spikes=true")
    assert skipped(run) == steps
    assert all(one.isfinite().all() for one in load_file(f"{run.folder}/model/model.safetensors").values())


def test_a_branch_can_go_back_to_a_checkpoint_that_its_parent_has_deleted(recipe, harm, monkeypatch):
    parent = train(recipe, *LONG, "train.keep_checkpoints=all")
    harm([31], math.nan)
    harmful = Optimizer.step

    def pruning(self, rate):
        harmful(self, rate)
        RunFolder(parent.folder).checkpoints().remove_all()

    monkeypatch.setattr(Optimizer, "step", pruning)
    own = ["name=b", "train.init_from=tiny@28", "train.checkpoint_every=1", "train.keep_checkpoints=all"]
    assert skipped(train(recipe, *LONG, *own, "train.skip_spikes=true")) == [29, 30, 31, 32, 33]


def test_going_back_is_bounded(recipe, harm):
    harm(range(20, 41), math.nan)
    with pytest.raises(UserError, match=r"training diverged\. The run has gone back 1 times"):
        train(recipe, *LONG, "train.skip_spikes.max_rollbacks=1")


def test_a_run_is_not_rescued_by_skipping_all_of_it(recipe):
    with pytest.raises(UserError, match="training diverged"):
        train(recipe, "train.learning_rate=1e30", "train.skip_spikes.max_rollbacks=99")


@pytest.mark.parametrize("step", [2, 24])
def test_the_advice_after_divergence_works(recipe, harm, step):
    harm([step], math.nan)
    with pytest.raises(UserError, match=f"step {step + 1} is NaN") as error:
        train(recipe, *LONG)
    advice = [
        word.rstrip(".")
        for word in shlex.split(str(error.value).partition("lower learning rate")[2])
        if "=" in word
    ]
    assert ("train.init_from=tiny@20" in advice) == (step == 24)
    assert "train.learning_rate=0.005" in advice or step == 2  # Half the peak, though the rate had decayed.
    assert train(recipe, *LONG, *advice, "train.warmup_steps=3").steps == 40


def test_adams_epsilon_is_used(recipe, unbroken):
    assert (
        metrics(train(recipe, "train.adam_epsilon=0.01").folder)[1]["loss"]
        != metrics(unbroken.folder)[1]["loss"]
    )


@pytest.fixture
def overfitting(recipe, tmp_path):
    (tmp_path / "few.jsonl").write_text(jsonl(sentences(6, seed=3)), "utf-8")
    source = f"data.sources={{a: {{path: {tmp_path}/few.jsonl, validation: {tmp_path}/a.jsonl}}}}"
    return [
        source,
        "train.steps=60",
        "train.eval_every=3",
        "train.learning_rate=0.03",
        "train.keep_checkpoints=1",
    ]


def validations(run):
    return {
        line["step"]: line["validation_loss"] for line in metrics(run.folder) if "validation_loss" in line
    }


def test_overfitting_is_warned_of_and_the_best_is_kept(recipe, overfitting, tmp_path, capsys):
    plain = train(recipe, *overfitting, "name=plain")
    best = min(validations(plain), key=validations(plain).get)
    assert 3 < best < 50
    assert f"lowest at step {best}," in capsys.readouterr().out

    run = train(recipe, *overfitting, "train.keep_best=true")
    assert steps_of(run) == steps_of(plain)
    assert (run.steps, run.best_step, run.validation_loss) == (60, best, validations(plain)[best])
    assert RunFolder(run.folder).checkpoints().steps() == [best, 60]
    assert best_step(RunFolder(run.folder)) == best_step(RunFolder(plain.folder)) == best
    assert same_weights(f"{run.folder}/model", rayapp.export(run.folder, tmp_path / "best", step=best))
    assert train(recipe, *overfitting, "train.keep_best=true") == run
    cooled = train(recipe, *overfitting, "name=cooled", "train.init_from=tiny@best", "train.cooldown=2")
    assert (cooled.steps, cooled.initial_validation_loss) == (best + 2, run.validation_loss)
    assert same_weights(f"{train(recipe, *overfitting).folder}/model", f"{plain.folder}/model")


def test_an_early_stop_is_the_same_after_a_resume(recipe, overfitting, capsys):
    common = [*overfitting, "train.early_stop=3", "train.keep_checkpoints=all"]
    run = train(recipe, *common)
    scores = validations(run)
    assert run.stopped_early
    assert run.steps == min(scores, key=scores.get) + 9 == len(metrics(run.folder))
    assert f"Stopped early at step {run.steps}" in capsys.readouterr().out
    assert train(recipe, *common) == run
    for step in (run.steps, run.steps - 2):
        lose_steps_after(run, step)
        assert train(recipe, *common) == run
    assert train(recipe, *common, "train.early_stop=4").steps > run.steps


def test_the_best_by_a_named_metric(tmp_path, chat_model):
    recipe, common = (
        chat_recipe(tmp_path, chat_model, pairs(24), "dpo"),
        ["data.split=70,30", "train.eval_every=1"],
    )
    with pytest.raises(UserError, match=r"has no 'acuracy'\. It has: .*accuracy"):
        train(recipe, *common, "train.keep_best=acuracy")
    run = train(recipe, *common, "train.keep_best=margin")
    assert run.best_step == max(metrics(run.folder), key=lambda line: line["validation_margin"])["step"]
    assert run.initial_validation_loss == pytest.approx(math.log(2))
    with pytest.raises(UserError, match="nothing is held out"):
        train(recipe, "name=blind", "train.keep_best=true")


def test_the_validation_before_the_first_step_outlasts_a_resume(recipe, interrupted, unbroken):
    summary = json.loads(Path(train(recipe).folder, "summary.json").read_text())
    assert summary["initial_validation_loss"] == unbroken.initial_validation_loss
    assert summary["initial_validation_loss"] == pytest.approx(math.log(300), abs=0.1)
    assert set(summary["initial_validation_loss_by_source"]) == {"a", "b"}
