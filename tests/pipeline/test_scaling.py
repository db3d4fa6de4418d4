"""One ladder serves all of these: the stored one, which was stopped in its second trial."""

import contextlib
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

import rayapp
from rayapp.recipe import load_recipe
from tests.helpers import ROOT, assert_same_steps, metrics, trial_rows

SAMPLE = ROOT / "tests/stored/ladder-1"


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    with contextlib.chdir(shutil.copytree(SAMPLE, tmp_path_factory.mktemp("ladder") / "copy")):
        return rayapp.scaling("tiny.yaml", local=True)


@pytest.fixture
def copy(resumed, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(resumed.folder).parent.parent, tmp_path / "copy"))


def test_a_stored_ladder_resumes(resumed):
    rows, expected = trial_rows(resumed.folder), trial_rows(SAMPLE / "expected")
    scores = [[float(row.pop("score")) for row in table] for table in (rows, expected)]
    assert rows == expected
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    starts = Path(resumed.folder).glob("trials/trial-00[123]/starts.jsonl")
    steps = [[json.loads(line)["step"] for line in one.read_text().splitlines()] for one in sorted(starts)]
    assert steps == [[0], [4, 6], [8]]
    assert vars(rayapp.verify(resumed.folder)) == {"problems": [], "warnings": []}
    kept = [one.name[:13] for one in Path(resumed.folder).glob("trials/*/checkpoints/*")]
    assert kept == ["step-00000016"] * 3


def test_a_rung_equals_a_run_of_its_length_and_its_size_is_counted(resumed, copy):
    plain = {"name": "plain", "train.schedule": "constant_then_decay", "train.warmup_steps": 1}
    run, row = rayapp.train("tiny.yaml", plain, local=True), trial_rows(resumed.folder)[2]
    assert_same_steps(f"{resumed.folder}/trials/{row['trial']}", run.folder)
    assert metrics(f"{resumed.folder}/trials/{row['trial']}", "learning_rate") == metrics(
        run.folder, "learning_rate"
    )
    width, inner, vocabulary, length = 24, 48, 260, 16
    matrices = 4 * width**2 + 3 * width * inner + vocabulary * width
    assert int(row["parameters"]) == matrices + vocabulary * width + 3 * width
    assert int(row["tokens"]) == run.tokens == 20 * 4 * length
    assert int(row["flops"]) == (6 * matrices + 12 * width * length) * run.tokens


def test_the_results_agree_and_carry_their_warnings(resumed):
    folder, best, recipe = Path(resumed.folder), resumed.best, load_recipe(resumed.best_recipe)
    assert (recipe.model.architecture["hidden_size"], recipe.train.steps) == (best.width, best.steps)
    assert 0.9 < best.flops / (4 * max(one.flops for one in resumed.rungs)) <= 1
    assert json.loads((folder / "scaling.json").read_text())["best"]["loss"] == best.loss._asdict()
    assert "Held-out loss" in "".join(ElementTree.parse(folder / "scaling.svg").getroot().itertext())
    for warning in ("rate is the only one tried", "The longest rung sees a 1."):
        assert warning in " ".join(resumed.warnings) and warning in (folder / "best.yaml").read_text()


def test_a_diverged_rate_ends_its_chain_and_a_refused_budget_leaves_no_recipe(copy, capsys):
    overrides = {"scaling.learning_rates": [0.01, 1e6], "scaling.extra_rates": 0, "scaling.flops": 1e20}
    with pytest.raises(rayapp.UserError, match="times the largest rung"):
        rayapp.scaling("runs/tiny", overrides, local=True)
    assert [row["status"] for row in trial_rows("runs/tiny")[9:]] == ["diverged", "skipped", "skipped"] * 3
    assert capsys.readouterr().out.count(" started: ") == 3
    assert not Path("runs/tiny/best.yaml").exists()


@pytest.mark.parametrize(
    ("verb", "overrides", "message"),
    [
        ("sweep", {}, "is a ladder"),
        ("scaling", {"model.architecture.hidden_size": 48}, "would change every rung's model"),
        ("scaling", {"train.weight_decay": 0}, "incomparable"),
        ("scaling", {"train.init_from": "other@4"}, "fit one size only"),
        ("scaling", {"train.objective": "sft"}, "pretrains models"),
    ],
)
def test_what_would_mix_unlike_trials_is_refused(copy, verb, overrides, message):
    with pytest.raises(rayapp.UserError, match=message):
        getattr(rayapp, verb)("tiny.yaml", overrides, local=True)
