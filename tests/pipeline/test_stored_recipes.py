"""The folder of a run or a sweep in place of a recipe."""

import shlex
import shutil
from pathlib import Path

import pytest

import rayapp
from rayapp.pipeline.locating import completed_name
from rayapp.pipeline.stored_recipes import read_draft, read_recipe
from rayapp.recipe import load_recipe
from rayapp.runs.folder import RunFolder
from rayapp.sweeps.folder import FrozenSweep, SweepFolder, Trial
from tests.chats import chat_recipe, make_model, pairs, refused
from tests.helpers import ROOT, assert_same_steps, curve, metrics, trial_rows

SMALLEST = {"model": {"pretrained": "base"}, "data": {"sources": {"a.b": "a.txt"}}}


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Copies a stored sample, and works in another folder."""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return lambda sample: shutil.copytree(ROOT / "tests/stored" / sample, tmp_path / "copy")


@pytest.mark.parametrize(
    ("sample", "name", "expected"), [("format-1", "tiny", "expected"), ("examples-1", "dpo", "expected/dpo")]
)
def test_a_renamed_run_of_an_earlier_release_resumes(elsewhere, sample, name, expected, capsys):
    copy = elsewhere(sample)
    run = (copy / "runs").rename(copy / "moved") / name
    run = run.rename(run.with_name("renamed"))
    assert rayapp.peek(run, step=6, local=True).batch_hash == metrics(copy / expected)[5]["batch_hash"]
    assert rayapp.prepare(run, local=True)
    assert rayapp.train(run, local=True).folder == str(run) and "from step 4" in capsys.readouterr().out
    assert_same_steps(run, copy / expected)
    assert not list(Path().iterdir()) and not (copy / "runs").exists()


def test_a_name_makes_a_branch_beside_the_run(finished, monkeypatch):
    monkeypatch.chdir(finished)
    assert rayapp.plan(".", local=True).steps == 12
    branch = rayapp.train(".", ["name=again", "train.init_from=tiny@8"], local=True)
    assert branch.folder == str(finished.with_name("again"))
    assert_same_steps(branch.folder, finished)


def test_the_base_and_evaluation_files_are_found_from_another_folder(tmp_path, monkeypatch, caplog):
    for name, seed in ("project", 0), ("other", 1):
        make_model(tmp_path / name / "base", seed=seed)
    monkeypatch.chdir(tmp_path / "project")
    Path("test.txt").write_text("the cat sees a dog")
    recipe = chat_recipe(Path(), "base", pairs(8)) | {"evaluate": {"perplexity": "test.txt"}}
    first = rayapp.train(recipe, ["model.lora=true", "train.steps=2", "train.checkpoint_every=1"], local=True)
    expected = curve(run := Path(first.folder))
    shutil.rmtree(max(run.glob("checkpoints/*")))
    (run / "summary.json").unlink()
    monkeypatch.chdir(tmp_path / "other")
    losses = [one.scores["perplexity"][0].scores["loss"] for one in (first, rayapp.train(run, local=True))]
    assert losses[0] == losses[1] and curve(run) == expected and "taken to be" not in caplog.text
    # That resume has stored the storage's whole path, which no longer tells where the run began.
    completed_name("base", read_recipe(run, []))
    assert f"taken to be {tmp_path}/other/base" in caplog.text and f"{tmp_path}/project/base" in caplog.text


def test_a_stored_sweep_resumes_from_its_folder(elsewhere):
    copy = elsewhere("sweep-1")
    folder = (copy / "runs/tiny").rename(copy / "runs/renamed")
    with refused("is a sweep"):
        rayapp.train(folder, local=True)
    best = rayapp.sweep(folder, local=True).best
    statuses = [[row["status"] for row in trial_rows(one)] for one in (folder, copy / "expected")]
    assert statuses[0] == statuses[1]
    assert rayapp.peek(best.folder, local=True).batch_hash == metrics(best.folder)[0]["batch_hash"]
    with refused("is a trial"):
        rayapp.train(best.folder, local=True)
    assert RunFolder.of(read_recipe(best.folder, ["name=own"], "train")).uri == str(copy / "runs/own")
    assert not (folder / "trials/tokens").exists()


def stored_sweep(folder, overrides):
    sweep = SweepFolder(RunFolder(str(folder)))
    sweep.freeze(FrozenSweep(load_recipe(SMALLEST, overrides), {}))
    return sweep


@pytest.mark.parametrize(("written", "rate"), [({}, 5e-4), ({"train.learning_rate": 5e-5}, 5e-5)])
def test_the_defaults_of_a_sweep_follow_its_trials(tmp_path, unbroken, written, rate):
    values = {"model.lora": True, "model.pretrained": "other"}
    sweep = stored_sweep(tmp_path / "sweep", written)
    sweep.save(trial := Trial(0, values))
    corpus = RunFolder(unbroken.folder).frozen().corpus
    sweep.run_of(trial).freeze(load_recipe(SMALLEST, written | values), corpus)
    recipe = read_draft(tmp_path / "sweep", (), "sweep").overridden(values).check()
    assert (recipe.train.learning_rate, recipe.tokenizer) == (rate, "other")


@pytest.mark.parametrize(
    "code",
    [
        {"model.trust_remote_code": True},
        {"data.sources.a.b.transform": "theirs:clean"},
        {"train.objective": "grpo", "train.grpo.rewards.mine.function": "theirs:reward"},
        {"evaluate.custom.mine": {"function": "theirs:score", "transform": "theirs:clean", "path": "x"}},
        {"sweep.parameters.model.trust_remote_code.integers": [0, 1]},
        {"sweep.parameters.data.sources.a.b.choice": [{"path": "x", "transform": "theirs:clean"}]},
    ],
)
def test_stored_code_must_be_named_again(tmp_path, code):
    stored = stored_sweep(tmp_path / "sweep", code).frozen().recipe
    with refused("would run code") as error:
        read_recipe(tmp_path / "sweep", ["seed=1", "data.sources.a.b.weight=2"])
    advised = shlex.split(str(error.value).partition("add: ")[2])
    expected = stored.model_dump() | {"name": "sweep", "storage": str(tmp_path)}
    assert read_recipe(tmp_path / "sweep", advised).model_dump() == expected


def test_a_stored_objective_is_not_imported(tmp_path, unbroken, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("downloaded.py").write_text("open('imported', 'w').close()")
    recipe, corpus = RunFolder(unbroken.folder).frozen()
    traits = {"records": "pairs", "reference": False, "learning_rate": 1, "source": ""}
    content = recipe.model_dump()
    content["train"] |= {"objective": "downloaded:loss", "objective_traits": traits}
    RunFolder(str(tmp_path / "run")).freeze(type(recipe).model_validate(content), corpus)
    for command in (rayapp.train, rayapp.plan, rayapp.peek, rayapp.prepare, rayapp.check, rayapp.sweep):
        with refused("add: train.objective=downloaded:loss$"):
            command("run", local=True)
    assert not Path("imported").exists()


def test_another_folder_is_no_recipe(tmp_path):
    with refused("not that of a run or a sweep"):
        rayapp.train(tmp_path)
