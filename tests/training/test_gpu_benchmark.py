"""The command that checks and times a GPU, at toy size on the CPU."""

import json
import os
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.gpu import command, comparing, racing
from benchmarks.gpu.bench import Result
from benchmarks.gpu.observing import Run, Span
from benchmarks.gpu.profiling import seconds_by_kernel
from benchmarks.gpu.worker import Worker, WorkerFailed
from rayapp.runs.events import StepDone
from tests.helpers import ROOT, python

# One or two of each kind, for the sake of time.
CHOSEN = [
    "node.check",
    *("pretraining.bfloat16-resumed", "pretraining.documents", "tuning.lora", "tuning.grpo", "experts.bias"),
    *("budgets.nf4", "budgets.float8"),
    *("inference.perplexity", "inference.int8", "gpt2.race", "profile.llama", "memory.llama"),
]


def test_it_checks_races_and_profiles_without_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('Ray is not installed')")
    options = "--toy", "--eager", "--text=demo:docs", "--repeats=2", f"--out={tmp_path}", "--only", *CHOSEN
    # Or oneDNN would build its bfloat16 kernel for each shape again and again.
    caches = dict.fromkeys(["ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"], "4096")
    done = python("-m", "benchmarks.gpu", *options, cwd=ROOT, PYTHONPATH=str(tmp_path), **caches)
    assert done.returncode == 0, done.stdout + done.stderr + (tmp_path / "log.txt").read_text()[-4000:]
    checks = json.loads((tmp_path / "results.json").read_text())["checks"]
    assert {name: one["status"] for name, one in checks.items()} == dict.fromkeys(CHOSEN, "passed")
    race = checks["gpt2.race"]["figures"]
    assert [[len(one) for one in race[side]["step_seconds"]] for side in ("rayapp", "trainer")] == [
        [6, 6]
    ] * 2
    assert race["ratio"] == race["rayapp"]["tokens_per_second"] / race["trainer"]["tokens_per_second"]
    assert 0 < checks["profile.llama"]["figures"]["idle_share"] < 1
    assert "Target" not in done.stdout


def test_a_failed_check_fails_the_command_and_hides_no_other(tmp_path, monkeypatch, capsys):
    def crashes(bench, result):
        bench.worker.call(os._exit, 1)

    def raises(bench, result):
        result.report("found before", before=1)
        bench.worker.call(int, "no number")

    def passes(bench, result):
        result.require(bench.worker.call(abs, -2) == 2, "wrong")

    checks = {"node.crashes": crashes, "node.raises": raises, "node.passes": passes}
    monkeypatch.setattr(command, "CHECKS", checks)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert command.main(["--toy", "--only=node", f"--out={tmp_path}"]) == 1
    found = json.loads((tmp_path / "results.json").read_text())["checks"]
    assert [one["status"] for one in found.values()] == ["failed", "failed", "passed"]
    assert found["node.raises"]["figures"] == {"before": 1}
    assert "--only node.crashes node.raises" in capsys.readouterr().out
    assert "ValueError: invalid literal" in (tmp_path / "log.txt").read_text()


def test_a_run_that_hangs_is_ended(tmp_path):
    with closing(Worker(tmp_path / "log", 0.2)) as worker, pytest.raises(WorkerFailed, match="ran for over"):
        worker.call(time.sleep, 60)


def run_of(losses, **changed):
    steps = [StepDone(step, loss, 0, 1, 0, "hash", 1.0, 0, 0, None) for step, loss in enumerate(losses, 1)]
    return Run(steps=[replace(step, **changed) for step in steps])


@pytest.mark.parametrize(
    ("run", "problem"),
    [
        (run_of([5, 4.991, 4.98]), None),
        (run_of([5, 5, 5]), "losses leave"),  # Within the tolerance, but it has learnt nothing.
        (run_of([5, 4.99, 4.98], grad_norm=2.0), "gradient's norm"),
        (run_of([5, 4.99, 4.98], batch_hash="other"), "other batches"),
    ],
)
def test_a_wrong_run_fails_the_comparison(run, problem):
    bench = SimpleNamespace(reference=lambda frozen: run_of([5, 5, 5] if frozen else [5, 4.99, 4.98]))
    comparing.compare(bench, result := Result(), run, {}, comparing.BFLOAT16)
    assert [problem in one for one in result.problems] == [True] * bool(problem)


def test_a_fallback_to_slower_code_fails():
    run = Run(warnings=["Warning: it runs eagerly"], operators=Counter({"rayapp::segment_attention": 2}))
    bench = SimpleNamespace(toy=False, compiles=True, fast={}, train=lambda *_, **__: run)
    comparing.require_varlen(bench, result := Result(), comparing.train_fast(bench, result, {}))
    assert result.problems == [
        "Warning: it runs eagerly",
        "Not all 2 blocks ran compiled.",
        "Not every block ran torch_attn::_varlen_attn.",
    ]


@pytest.mark.parametrize(
    ("card", "ratio", "met"),
    [("NVIDIA H100 80GB HBM3", 1.31, True), ("NVIDIA H100 PCIe", 1.29, False), ("NVIDIA H200", 2, None)],
)
def test_targets_are_judged_only_on_an_h100(card, ratio, met):
    racing.report_target(card, result := Result(), "ratio", ratio, racing.RATIO_TARGET, "{:.2f}")
    assert result.figures.get("ratio_target_met") is met
    assert result.status == "passed"


def test_overlapping_kernels_are_counted_once():
    spans = [Span("copy", 1, 3), Span("product", 0, 2), Span("inner", 0, 1), Span("product", 5, 6)]
    assert seconds_by_kernel(spans) == {"product": 3, "copy": 1}
