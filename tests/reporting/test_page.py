import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

import rayapp
from rayapp import UserError
from rayapp.reporting.history import MAX_POINTS, History
from rayapp.runs.folder import RunFolder
from tests.helpers import ROOT, cli, sentences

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
    assert page.charts == [
        "Training loss",
        "Validation loss: a",
        "Validation loss: b",
        "Tokens a second",
        "Workers over time",
    ]
    assert page.tags.count("svg") == 5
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
    assert History(RunFolder(str(run)), "").metrics["loss"].y == [1.5] * MAX_POINTS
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
