"""Runs and sweeps saved by earlier releases resume and see the batches that they would have seen."""

import operator
import re
import shutil
from pathlib import Path

import pytest

import rayapp
from rayapp.pipeline.evaluating import read_scores
from rayapp.runs.folder import RunFolder
from rayapp.runs.step_scores import latest_scores
from tests.helpers import metrics, trial_rows
from tests.tables import ludwig, numbers_in, stored


def samples(pattern):
    found = sorted(Path(__file__).with_name("stored").glob(pattern))
    assert found
    return pytest.mark.parametrize("sample", found, ids=lambda path: path.name)


def assert_resumes(recipe, expected, capsys):
    result = rayapp.train(recipe, local=True)
    assert "from step 4" in capsys.readouterr().out
    assert metrics(result.folder, "step", "batch_hash") == metrics(expected, "step", "batch_hash")
    losses = [[line["loss"] for line in metrics(folder)] for folder in (result.folder, expected)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def rows_and_expected(sweep, stored_sweep):
    """Both tables of trials, in the columns that the stored one has."""
    expected = trial_rows(stored_sweep)
    return [{key: row[key] for key in expected[0]} for row in trial_rows(sweep)], expected


@samples("format-*")
def test_a_stored_run_resumes(sample, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))
    assert_resumes("runs/tiny/recipe.yaml", "expected", capsys)
    assert rayapp.peek("runs/tiny/recipe.yaml", step=9).rows[0].origins[0].startswith(("a.jsonl:", "b.txt:"))


@samples("examples-*")
@pytest.mark.parametrize("objective", ["sft", "dpo", "kto", "reward", "grpo"])
def test_a_stored_run_on_conversations_resumes(sample, objective, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))
    assert_resumes(f"runs/{objective}/recipe.yaml", f"expected/{objective}", capsys)


@samples("distill-*")
def test_a_stored_student_resumes_with_the_same_samples(sample, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))
    assert_resumes("runs/student/recipe.yaml", "expected", capsys)


@pytest.mark.parametrize(
    "run",
    [
        *(f"experts-unbalanced-1/{name}" for name in ("mixtral", "glm", "router-logits")),
        *(f"experts-1/{name}" for name in ("mixtral", "glm")),
    ],
)
def test_a_stored_mixture_of_experts_keeps_its_loss(run, tmp_path, monkeypatch, capsys):
    sample, name = run.split("/")
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored") / sample, tmp_path / "copy"))
    assert_resumes(f"runs/{name}/recipe.yaml", f"expected/{name}", capsys)


@samples("indexed-*")
@pytest.mark.parametrize("name", ["megatron", "perturbed"])
@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_stored_run_with_indices_resumes(sample, name, rebuilt, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))
    made = {*Path("runs/tokens").glob("*.order"), *Path("runs/tokens").glob("*.shard")}
    for file in made if rebuilt else ():
        file.unlink()
    assert_resumes(f"runs/{name}/recipe.yaml", f"expected/{name}", capsys)
    assert made >= set(Path("runs/tokens").glob("*.order"))


@samples("int8-*")
def test_a_stored_int8_model_has_its_stored_scores(sample):
    (found,), (saved,) = (
        rayapp.eval_perplexity(sample / "model", sample / "a.txt", local=True),
        read_scores(str(sample)),
    )
    assert found.scores["loss"] == pytest.approx(saved.scores["loss"], abs=1e-5)


@samples("generated-*")
def test_a_stored_folder_of_completions_resumes(sample, tmp_path, capsys):
    folder = shutil.copytree(sample / "output", tmp_path / "output")
    (folder / "part-0000000002.jsonl").unlink()
    model, prompts = sample.with_name("int8-1") / "model", sample / "prompts.jsonl"
    assert rayapp.generate_files(model, prompts, folder, n=2, max_new_tokens=4, local=True).records == 3
    assert "2 of 3 prompts are done already" in capsys.readouterr().out
    for file in (sample / "output").iterdir():
        assert (folder / file.name).read_bytes() == file.read_bytes()


@samples("sweep-*")
def test_a_stored_sweep_resumes(sample, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))
    result = rayapp.sweep("tiny.yaml", local=True)
    assert "from step" in capsys.readouterr().out
    rows, expected = rows_and_expected(result.folder, "expected")
    scores = [[float(row.pop("score")) for row in table] for table in (rows, expected)]
    assert rows == expected
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@samples("tables-*")
@pytest.mark.parametrize("name", ["ecd", "llm"])
def test_a_stored_declarative_model_has_its_stored_statistics(sample, name, tmp_path):
    run = sample / f"{name}_run"
    ludwig("evaluate", "-m", run / "model", "--dataset", sample / "data.csv", "-s", "test", "-od", tmp_path)
    found, expected = (numbers_in(stored(folder, "test_statistics")) for folder in (tmp_path, run))
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)


@samples("tables-*")
def test_a_stored_declarative_run_resumes(sample, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))
    ludwig("train", "-c", "ecd.yaml", "--dataset", "data.csv", "-mrp", "ecd_run")
    assert "from step 4" in capsys.readouterr().out
    found, expected = (
        numbers_in(stored(Path(one), "training_statistics")) for one in ("ecd_run", "expected")
    )
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)


@samples("checksums-*")
@pytest.mark.parametrize("name", ["text", "indexed", "sft"])
def test_a_stored_run_with_checksums_is_intact_and_resumes(sample, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))
    assert vars(rayapp.verify(f"runs/{name}")) == {"problems": [], "warnings": []}
    assert_resumes(f"runs/{name}/recipe.yaml", f"expected/{name}", capsys)


@samples("checksums-*")
def test_what_was_finished_with_checksums_is_intact_and_not_made_again(sample, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))
    for folder in ("runs/finished", "runs/sweep", "table_run"):
        assert vars(rayapp.verify(folder)) == {"problems": [], "warnings": []}
    assert len(rayapp.train("runs/finished/recipe.yaml", local=True).scores["perplexity"]) == 2
    rayapp.sweep("sweep.yaml", local=True)
    assert operator.eq(*rows_and_expected("runs/sweep", sample / "runs/sweep"))
    assert not re.search("Training|Evaluating|Quantized|Tokenizing", capsys.readouterr().out)
    ludwig("evaluate", "-m", "table_run/model", "--dataset", "data.csv", "-s", "test", "-od", "again")
    found, expected = (numbers_in(stored(Path(one), "test_statistics")) for one in ("again", "table_run"))
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)


@samples("steering-*")
def test_stored_branches_resume_and_a_sweep_of_them_is_intact(sample, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))
    for name in ("branch", "indexed", "parent", "sweep"):
        assert vars(rayapp.verify(f"runs/{name}")) == {"problems": [], "warnings": []}
    assert [rayapp.status(f"runs/{name}").state for name in ("parent", "sweep")] == ["finished"] * 2
    rayapp.sweep("sweep.yaml", local=True)
    assert operator.eq(*rows_and_expected("runs/sweep", sample / "runs/sweep"))
    for name in ("branch", "indexed"):
        assert_resumes(f"runs/{name}", f"expected/{name}", capsys)
    assert [line["step"] for line in metrics("runs/branch") if line.get("skipped")] == [6, 34]


@samples("layouts-*")
@pytest.mark.parametrize("name", ["divided", "moments", "qlora"])
def test_a_stored_run_with_divided_or_quantized_state_resumes(sample, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))
    assert_resumes(f"runs/{name}", f"expected/{name}", capsys)


@samples("curation-*")
@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_stored_curated_run_resumes(sample, rebuilt, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))
    made = set(Path("runs/tokens").glob("*.selection"))
    if rebuilt:
        shutil.rmtree("runs/tokens/curation")
        for file in made:
            file.unlink()
    assert_resumes("runs/documents", "expected/documents", capsys)
    assert made >= set(Path("runs/tokens").glob("*.selection"))


@samples("curation-*")
def test_stored_signals_and_scores_are_used_and_not_made_again(sample, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "copy"))
    for name in ("scored", "sweep"):
        assert vars(rayapp.verify(f"runs/{name}")) == {"problems": [], "warnings": []}
    rayapp.sweep("sweep.yaml", local=True)
    assert trial_rows("runs/sweep") == trial_rows(sample / "runs/sweep")
    assert rayapp.curate("runs/documents", output="curated", local=True)["web"].kept == 23
    assert not re.search("Training|Measuring|Tokenizing", capsys.readouterr().out)
    assert_resumes("runs/scored", "expected/scored", capsys)
    found, expected = (latest_scores(RunFolder.at(f"{one}/scored")) for one in ("runs", "expected"))
    assert [one.step for one in found] == [4, 8]
    assert [one.scores for one in found] == [pytest.approx(one.scores, abs=1e-4) for one in expected]
