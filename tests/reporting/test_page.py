import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

import rayapp
from rayapp import UserError
from rayapp.reporting.curves import MAX_POINTS
from rayapp.reporting.history import History
from rayapp.runs.folder import RunFolder
from tests.helpers import ROOT, cli, jsonl, metrics, sentences

NASTY = "<script>alert(1)</script>$\\x{{ 7*7 }}$\"'&\x1b東京"
SHOWN = NASTY.replace("\x1b", "\\x1b")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts, self.rows = [], [], [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, text):
        self.texts.append(text)
        if self.rows and text.strip():
            self.rows[-1].append(text.strip())

    def has_row(self, *cells):
        return any(row[: len(cells)] == list(cells) for row in self.rows)

    @property
    def charts(self):
        return [value for name, value in self.attributes if name == "aria-label"]


def test_two_runs_with_a_restart(recipe, interrupted, tmp_path):
    rayapp.train(recipe, local=True)
    other = rayapp.train(recipe, ["name=other", "train.learning_rate=1e-3"], local=True)
    done = cli("report", interrupted, "runs/other/", cwd=tmp_path)
    assert done.stdout == f"Wrote {tmp_path}/report.html\n", done.stderr
    page = Page(tmp_path / "report.html")
    assert page.charts[:6] == [
        "Training loss",
        "Validation loss",
        "Gradient norm",
        "Learning rate",
        "Tokens a second",
        "Workers over time",
    ]
    assert {"Validation loss: a", "Validation loss: b"} <= set(page.charts)
    assert page.tags.count("svg") == 2 * len(page.charts) - 1  # By steps and by tokens, but for the workers.
    assert page.has_row("other", "finished", "12", "3,072", f"{other.validation_loss:.4f}", "0")
    assert page.has_row("train.learning_rate", "0.003", "0.001")
    assert page.has_row("train.steps", "12")
    history = History(RunFolder(str(interrupted)), "")
    first, second = history.attempts
    assert first.began < first.ended < second.began < second.ended
    assert any(row[0] == "tiny" and row[2:4] == ["8", "1"] for row in page.rows)


def test_a_sweeps_names_values_and_samples_stay_text(recipe, tmp_path):
    (tmp_path / "c.jsonl").write_text(
        json.dumps({"text": "<b>" * 40, NASTY: " ".join(sentences(9))}) + "\n", "utf-8"
    )
    overrides = {
        f"data.sources.{NASTY}": {"validation": str(tmp_path / "c.jsonl")},
        "sweep.parameters": {f"data.sources.{NASTY}.column": {"grid": ["text", NASTY]}},
        "sweep.rank_by": "a",
    }
    result = rayapp.sweep(recipe, overrides, local=True)
    page = Page(f"{result.folder}/report.html")
    assert page.charts[0] == f"Score against data.sources.{SHOWN}.column"
    assert f"Validation loss: {SHOWN}" in page.charts
    assert {SHOWN, SHOWN[:24]} <= set(page.texts)
    assert any("<b><b>" in text for text in page.texts)
    assert ("script" in page.tags, page.tags.count("b")) == (False, 1)
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert all(link.startswith("#") for link in links)
    trial = Page(rayapp.report(result.best.folder))
    assert trial.has_row(result.best.name, "finished")


def test_a_long_run_that_is_being_written_gives_a_small_page(unbroken, tmp_path):
    run = shutil.copytree(unbroken.folder, tmp_path / "long")
    (run / "summary.json").unlink()
    shutil.rmtree(run / "metrics")
    lines = (
        json.dumps({"step": step, "loss": 1 + step % 2, "tokens_per_second": 9}) for step in range(1, 80_001)
    )
    (run / "metrics.jsonl").write_text("\n".join(lines) + '\n{"step": 8')
    assert sorted(History(RunFolder(str(run)), "").metrics["loss"].y) == [1.5] * MAX_POINTS + [2]
    path = Path(rayapp.report(run))
    assert Page(path).has_row("long", "unfinished", "80,000")
    assert path.stat().st_size < 200_000


def test_a_run_that_recorded_no_times(tmp_path):
    page = Page(rayapp.report(ROOT / "tests/stored/format-1/runs/tiny", output=tmp_path / "old.html"))
    assert page.has_row("tiny", "unfinished")
    assert "Training loss" in page.charts


def test_mistakes(unbroken, tmp_path):
    with pytest.raises(UserError, match="is not the folder of a run or a sweep"):
        rayapp.report(tmp_path)
    with pytest.raises(UserError, match=r"ends in \.html"):
        rayapp.report(unbroken.folder, output=f"{unbroken.folder}/run.json")
    run = shutil.copytree(unbroken.folder, tmp_path / "damaged")
    (run / "metrics.jsonl").write_text("oops\n")
    with pytest.raises(UserError, match=r"metrics\.jsonl:1 is damaged"):
        rayapp.report(run)


def with_lines(run, lines):
    shutil.rmtree(run / "metrics")
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_skipped_steps_sources_and_samples(unbroken, tmp_path):
    run = shutil.copytree(unbroken.folder, tmp_path / "run")
    lines = metrics(run)
    for step in (3, 6, 7, 8):
        lines[step - 1]["skipped"] = True
    del lines[2]["loss"], lines[2]["grad_norm"]
    lines[0]["loss_by_source"] = {"a": 5.0, "b": 6.0}
    with_lines(run, lines)
    (run / "samples").mkdir()
    for step in range(14):  # Step 13 was lost in a restart.
        reply = {"prompt": [{"role": "user", "content": NASTY}], "completion": f"<i>{step}</i>"}
        (run / f"samples/replies-{step:08d}.jsonl").write_text(json.dumps(reply) + "\n")
    (run / "samples/step-00000010.jsonl").write_text('{"prompt": "2+2", "completion": "5", "reward": 0.25}\n')
    page = Page(rayapp.report(run))
    assert page.has_row("run", "3, 6 to 8")
    assert page.charts[6:] == [f"{kind} loss: {name}" for name in "ab" for kind in ("Training", "Validation")]
    assert f"user: {SHOWN}" in page.texts and not {"script", "i"} & set(page.tags)
    assert [text for text in page.texts if text.startswith("<i>")] == [
        f"<i>{n}</i>" for n in (0, 3, 6, 9, 12)
    ]
    assert page.has_row("Step 10, reward 0.25", "5")


def test_a_branchs_first_validation_is_at_its_step_and_the_best_is_marked(recipe):
    parent = rayapp.train(recipe, ["train.eval_every=3"], local=True)
    overrides = ["name=branch", "train.init_from=tiny@4", "train.eval_every=3"]
    branch = rayapp.train(recipe, overrides, local=True)
    first, second = (History(RunFolder(run.folder), "") for run in (parent, branch))
    assert first.metrics["validation_loss"].steps == [0, 3, 6, 9, 12]
    assert second.metrics["validation_loss/a"].steps == [3, 4, 6, 9, 12]
    assert second.metrics["validation_loss/a"].y[1] == branch.initial_validation_loss_by_source["a"]
    loss, step = min((line["validation_loss"], line["step"]) for line in metrics(parent.folder)[2::3])
    (row, *_) = (row for row in Page(rayapp.report(parent.folder)).rows if row[0] == "tiny")
    assert row[8:11] == [f"{parent.initial_validation_loss:.4f}", str(step), f"{loss:.4f}"]


def test_a_whole_storage(unbroken, tmp_path, caplog):
    storage, (recipe, corpus) = tmp_path / "runs", RunFolder(unbroken.folder).frozen()
    (storage / "tokens").mkdir(parents=True)
    for seed in range(21):
        run = shutil.copytree(unbroken.folder, storage / f"run-{seed:02d}")
        tokenizer = replace(corpus.tokenizer, fingerprint="other") if seed == 7 else corpus.tokenizer
        RunFolder(str(run)).freeze(
            recipe.model_copy(update={"seed": seed}), replace(corpus, tokenizer=tokenizer)
        )
    (storage / "run-20/run.json").write_text("{")
    assert rayapp.report(storage) == str(storage / "report.html")
    page, html = Page(storage / "report.html"), (storage / "report.html").read_text("utf-8")
    assert all(page.has_row(f"run-{seed:02d}", f"seed={seed}") for seed in range(20))
    assert len(set(re.findall(r"border-top: 3px [^\"]+", html))) == 20
    left_out, tokenizers = (message.removeprefix("Warning: ") for message in caplog.messages)
    assert left_out.startswith("run-20 is left out") and "another of 300 tokens for run-07." in tokenizers
    assert {left_out, tokenizers} <= set(page.texts)
    with pytest.raises(UserError, match=r"run\.json is damaged"):
        rayapp.report(storage, storage / "run-20")


def test_tokenizers_differ_by_what_they_do(recipe, tmp_path, caplog):
    base = rayapp.train(recipe, ["train.steps=2"], local=True).folder
    own = {"name": "tuned", "tokenizer": None, "model.architecture": None, "model.pretrained": base}
    tuned = rayapp.train(recipe, own | {"train.steps": 2}, local=True).folder
    assert len({RunFolder(run).frozen().corpus.tokenizer.fingerprint for run in (base, tuned)}) == 2
    assert "tokenizers differ" not in Path(rayapp.report(base, tuned, output=tmp_path / "a.html")).read_text()
    (tmp_path / "a.jsonl").write_text(jsonl(["quite another text"] * 300))
    other = rayapp.train(recipe, ["name=other", "train.steps=2"], local=True).folder
    rayapp.report(base, other, output=tmp_path / "b.html")
    assert caplog.messages[-1].startswith("Warning: The tokenizers differ")
