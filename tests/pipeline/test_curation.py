import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

import rayapp
from rayapp.cli.commands import app
from rayapp.data.curate import groups
from rayapp.data.read import pieces
from rayapp.data.shards import selection
from rayapp.pipeline import measuring
from rayapp.runs.folder import RunFolder
from tests.crawls import corpus_of, documents_in, page, pages, recipe_of, write
from tests.helpers import curve, trial_rows

SCORE = "data.sources.web.keep.score.min"
RECORDS = [{"text": page(n), "score": n % 5} for n in range(100)]


@pytest.fixture
def crawl(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 16_000)
    records = [*RECORDS, *RECORDS[:10], {"text": "<b>Junk</b>", "score": 4}]
    data = {"deduplicate": "near", "split": "90,10,0"}
    recipe = recipe_of(tmp_path, records, data, filters=["gopher"], keep={"score": {"min": 2}})
    recipe["train"]["checkpoint_every"] = 2
    return recipe


def back_to_step_2(run):
    shutil.rmtree(next(Path(run).glob("checkpoints/step-00000004-*")))
    (Path(run) / "summary.json").unlink()


def test_any_range_of_a_selection_is_found(tmp_path):
    rng = np.random.default_rng(0)
    for longest, share in (3, 0.5), (9000, 0.5), (50, 1), (50, 0.01):
        lengths = rng.integers(1, longest, 5000 if longest < 100 else 60)
        kept = rng.random(len(lengths)) < share
        chosen = selection.write_selection("shard", lengths, kept, str(tmp_path))
        places = np.flatnonzero(np.repeat(kept, lengths))
        assert (selection.read_kept(chosen, len(kept), str(tmp_path)) == kept).all()
        ranges = [(0, chosen.tokens), (chosen.tokens - 1, chosen.tokens)]
        ranges += [sorted(rng.choice(chosen.tokens + 1, 2, replace=False).tolist()) for _ in range(30)]
        for (start, end), found in zip(
            ranges, selection.locate([(chosen.id, *one) for one in ranges], str(tmp_path)), strict=True
        ):
            assert np.array_equal(np.concatenate([np.arange(*one) for one in found]), places[start:end])


@pytest.mark.parametrize("order", ["rayapp", "megatron", "documents"])
def test_the_batches_are_those_of_the_kept_documents_alone(tmp_path, unbroken, order):
    overrides = {"data.order": order, "tokenizer": unbroken.folder, "train.steps": 40}
    kept = [one for one in RECORDS if one["score"] >= 2]
    curated, by_hand = recipe_of(tmp_path, RECORDS, keep={"score": {"min": 2}}), recipe_of(tmp_path, RECORDS)
    by_hand["data"]["sources"]["web"]["path"] = write(tmp_path / "kept.jsonl", kept)
    for step in 1, 40:
        ours, theirs = (rayapp.peek(one, overrides, step=step) for one in (curated, by_hand))
        assert ours.batch_hash == theirs.batch_hash
        for row in ours.rows:
            record = RECORDS[int(row.origins[0].rpartition(":")[2]) - 1]
            assert record["score"] >= 2 and row.text.partition("<|endoftext|>")[0] in record["text"]


def test_another_threshold_reads_no_text_and_holds_out_the_same(crawl, tmp_path, monkeypatch):
    _, corpus, folder = corpus_of(crawl)
    held_out, shards = documents_in(corpus, folder, part="validation"), set(Path(folder).glob("*.shard"))
    assert 3 < len(held_out) < 25
    monkeypatch.setattr(pieces.RecordChunks, "__iter__", None)
    for threshold in 0, 4:
        _, corpus, _ = corpus_of(
            crawl, [f"{SCORE}={threshold}", "data.sources.web.filters.gopher.min_words=9"]
        )
        expected = [
            one["text"] for one in RECORDS if one["score"] >= threshold and one["text"] not in held_out
        ]
        assert documents_in(corpus, folder) == expected
        assert documents_in(corpus, folder, part="validation") == held_out
    assert set(Path(folder).glob("*.shard")) == shards


def test_a_source_of_few_documents_is_split_by_rows(tmp_path):
    recipe = recipe_of(tmp_path, [page(0, 200)], {"deduplicate": "near", "split": "90,10,0"})
    source = rayapp.plan(recipe, local=True).sources["web"]
    assert source.validation_tokens == pytest.approx(source.tokens / 9, rel=0.2)


def test_max_tokens_takes_a_sample_that_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 16_000)
    monkeypatch.setattr(groups, "_PIECES_IN_A_GROUP", 2)
    recipe, samples = recipe_of(tmp_path, pages(200)), []
    for most in 5_000, 20_000, 10**9:
        _, corpus, folder = corpus_of(recipe, [f"data.sources.web.max_tokens={most}", f"seed={most}"])
        curation = corpus.sources["web"].curation
        assert min(most, curation.tokens) - 1.2 * curation.tokens / 200 < curation.rules[-1].tokens <= most
        samples.append({pages(200).index(one) for one in documents_in(corpus, folder)})
    assert samples[0] < samples[1] < samples[2] == set(range(200))
    assert 70 < np.mean(list(samples[1])) < 130
    assert rayapp.curate(recipe, ["data.sources.web.max_tokens=5000"], output=tmp_path / "out", local=True)[
        "web"
    ].kept == len(samples[0])


def test_a_killed_job_measures_only_the_unfinished_pieces(crawl, monkeypatch):
    done, measure = [], measuring.measure_piece

    def dying(task):
        done.append(task.piece.spans[0].start)
        if len(done) == 3:
            raise KeyboardInterrupt
        measure(task)

    monkeypatch.setattr(measuring, "measure_piece", dying)
    with pytest.raises(KeyboardInterrupt):
        rayapp.prepare(crawl, local=True)
    assert rayapp.prepare(crawl, local=True)["web"].shards == 5
    assert done == [0, 16_000, 32_000, 32_000, 48_000, 64_000]


def test_a_run_keeps_its_selection_and_mends_it(crawl, tmp_path):
    run = rayapp.train(crawl, local=True).folder
    expected, tokens = curve(run), tmp_path / "runs/tokens"
    with pytest.raises(rayapp.UserError, match=r"keep\.score\.min"):
        rayapp.train(crawl, [f"{SCORE}=3"], local=True)

    def flip(pattern):
        for file in tokens.glob(pattern):
            file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])

    def remove(pattern):
        for file in tokens.glob(pattern):
            file.unlink()

    for harm in (
        (lambda: flip("*.selection")),
        (lambda: (remove("*.selection"), flip("curation/*.copies"), flip("curation/*.json"))),
        (lambda: (remove("*.s*"), remove("curation/*"))),
    ):
        harm()
        assert not rayapp.verify(run).ok
        back_to_step_2(run)
        assert curve(rayapp.train(crawl, local=True).folder) == expected

    write(
        tmp_path / "web.jsonl",
        [one | {"score": 4} for one in [*RECORDS, *RECORDS[:10], {"text": "<b>Junk</b>"}]],
    )
    remove("curation/*")
    back_to_step_2(run)
    assert curve(rayapp.train(crawl, local=True).folder) == expected
    remove("*.selection")
    back_to_step_2(run)
    with pytest.raises(rayapp.UserError, match="cannot be rebuilt from the input as it is now"):
        rayapp.train(crawl, local=True)


def test_a_branch_goes_on_in_a_source_whose_documents_are_the_same(crawl, tmp_path, capsys):
    crawl["train"] |= {"keep_checkpoints": "all", "schedule": "constant_then_decay"}
    parent = rayapp.train(crawl, local=True)
    branch = {"name": "branch", "train.init_from": "run@2"}
    same = rayapp.train(crawl, branch | {SCORE: 1.5}, local=True)
    assert [one[3] for one in curve(same.folder)] == [one[3] for one in curve(parent.folder)]
    assert "new epoch" not in (output := capsys.readouterr().out) and "Warning" not in output
    more = {"data.sources.more": write(tmp_path / "more.jsonl", pages(30, 90)), SCORE: 0}
    _, corpus, folder = corpus_of(crawl, branch | more | {"name": "other"})
    assert set(documents_in(corpus, folder, "more")) <= set(pages(20, 100))


@pytest.mark.parametrize(
    "parameters",
    [
        {SCORE: {"grid": [0, 3, 9]}},
        {SCORE: {"uniform": [0, 4]}},
        {"data.sources.web": {"grid": [{}, {"filters": ["c4"], "redact": True}, {"filters": ["fineweb"]}]}},
    ],
    ids=["listed", "range", "kinds"],
)
def test_a_sweep_measures_once_and_validates_on_one_set(crawl, tmp_path, monkeypatch, parameters):
    if "data.sources.web" in parameters:
        source = {"path": crawl["data"]["sources"]["web"]["path"]}
        parameters = {
            "data.sources.web": {"grid": [source | one for one in parameters["data.sources.web"]["grid"]]}
        }
        crawl["data"] |= {"deduplicate": None, "sources": {"web": source}}
    measured, measure = [], measuring.measure_piece
    monkeypatch.setattr(
        measuring, "measure_piece", lambda task: measured.append(task.piece.fingerprint) or measure(task)
    )
    crawl["sweep"] = {"parameters": parameters, "search": "grid", "trials": 3}
    result = rayapp.sweep(crawl, local=True)
    assert len(measured) == len(set(measured))
    trained = [RunFolder.at(one.folder) for one in result.trials if one.status != "skipped"]
    held_out = [documents_in(run.frozen().corpus, run.tokens_folder, part="validation") for run in trained]
    assert len(trained) >= 2 and held_out[0] and all(one == held_out[0] for one in held_out)
    assert len({run.frozen().corpus.sources["web"].content for run in trained}) > 1
    for skipped in (one for one in trial_rows(result.folder) if one["status"] == "skipped"):
        assert "nothing to train on" in skipped["reason"]
    assert rayapp.sweep(crawl, local=True).best == result.best


def test_plan_peek_and_the_report_show_the_rules(crawl, tmp_path):
    (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(crawl))

    def command(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output

    rows = [line.split()[:3] for line in command("plan", path, "--local").splitlines()]
    assert all(
        one in rows
        for one in (["gopher.min_words", "1", "110"], ["score", "44", "66"], ["deduplicate", "6", "60"])
    )
    assert f"web, gopher.min_words: {tmp_path}/web.jsonl:111: words is 1\n<b>Junk</b>" in command(
        "peek", path, "--dropped"
    )
    shown = command("peek", path, "--dropped", "score", f"{SCORE}=1", "--count", 2)
    assert [line.rpartition("jsonl:")[2] for line in shown.splitlines() if line.startswith("---")] == [
        "1: score is 0",
        "6: score is 0",
    ]
    assert len(json.loads(command("peek", "--dropped", path, "--json").splitlines()[-1])) == 7
    with pytest.raises(rayapp.UserError, match="Did you mean 'deduplicate'"):
        command("peek", path, "--dropped", "duplicates")

    run = rayapp.train(crawl, local=True).folder
    histograms = {
        one.signal: one for one in RunFolder.at(run).frozen().corpus.sources["web"].curation.histograms
    }
    assert histograms["words"].thresholds == [50, 100_000] and sum(histograms["score"].counts) == 111
    report = Path(rayapp.report(run)).read_text()
    assert "Curation of web in run" in report and "score, threshold 2" in report


def test_a_stored_recipe_runs_no_filter_unasked(crawl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stored_filter.py").write_text("def keep(record): return record['score'] > 2")
    run = rayapp.train(crawl, ["data.sources.web.filters=[stored_filter:keep]"], local=True).folder
    with pytest.raises(rayapp.UserError, match="would run code"):
        rayapp.peek_dropped(run)
    assert rayapp.peek_dropped(run, ['data.sources.web.filters.functions=["stored_filter:keep"]'])
