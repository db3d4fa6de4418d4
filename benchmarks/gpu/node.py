"""`rayapp check` on this card."""

from dataclasses import asdict
from typing import Any

import rayapp
from benchmarks.gpu.bench import Bench, Check, Result
from rayapp.diagnostics.reports import WorkerReport


def node(bench: Bench, result: Result) -> None:
    problems, report = bench.worker.call(_check, bench.recipe({}))
    result.problems += problems
    result.report(
        ", ".join(f"{name} {version}" for name, version in report.versions.items()), **asdict(report)
    )
    result.lines += report.warnings
    if report.flops:
        share = f", {report.flops / report.peak_flops:.0%} of the data sheet's" if report.peak_flops else ""
        result.report(f"a matrix product: {report.flops / 1e12:,.2f} TFLOP/s{share}")
    if report.loss_gap is not None:
        result.report(f"its steps beside float32: largest gap {report.loss_gap:.1e}")
    result.require(bool(report.compiles) or not bench.compiles, "Its steps did not run compiled.")


def _check(recipe: dict[str, Any]) -> tuple[list[str], WorkerReport]:
    found = rayapp.check(recipe, local=True)
    return found.problems, found.workers[0]


CHECKS: dict[str, Check] = {"check": node}
