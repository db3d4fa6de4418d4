"""`check`: try every node before a run depends on it."""

import functools
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

from rayapp import storage
from rayapp.cluster import Cluster, Worker, connect_with
from rayapp.cluster.storage_check import StorageCheck
from rayapp.diagnostics import findings
from rayapp.diagnostics.reports import WorkerReport, package_versions
from rayapp.errors import UserError, brief
from rayapp.imports import quick_imports
from rayapp.pipeline.fitting import inputs_of
from rayapp.pipeline.inputs import storage_faults_explained, with_located_model
from rayapp.recipe import Overrides, Recipe, RecipeLike, load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.folder import RunFolder

_NO_RECIPE = {
    "name": "check",
    "model": {"architecture": {"model_type": "llama"}},
    "data": {"sources": {"none": "none"}},
}
_MOST_WORKERS = 1 << 16
_STORAGE_BYTES = 16 << 20
_DEVICE_SECONDS, _NETWORK_SECONDS = 600, 300
_COLLECTIVE_TIMEOUT = timedelta(minutes=2)


@dataclass(frozen=True)
class Check:
    ok: bool
    workers: list[WorkerReport]
    problems: list[str]
    """Each names its node."""
    warnings: list[str]


def check(recipe: RecipeLike | None = None, overrides: Overrides = (), *, local: bool = False) -> Check:
    """Every free GPU, or else every node. A recipe names the storage, and the fewest workers to wait for."""
    checked = with_located_model(load_recipe(_NO_RECIPE if recipe is None else recipe, overrides))
    logs = RunFolder.of(checked).path("logs")
    with (
        storage_faults_explained(),
        Progress(sys.stdout) as progress,
        connect_with(checked.cluster, _MOST_WORKERS, logs, local, progress.note, runs=1) as cluster,
    ):
        progress.note("Trying each worker's device, compiler and storage.")
        reports, problems = _try_devices(cluster, checked, logs)
        if len(reports) > 1 and not problems and all(one.flops for one in reports):
            progress.note("Trying the network between the workers.")
            problems += _try_network(cluster, checked, reports)
    if reports:
        findings.compare(reports)
    problems += [f"{one.name}: {problem}" for one in reports for problem in one.problems]
    warnings = [f"{one.name}: {warning}" for one in reports for warning in one.warnings]
    # What concerns a node is found by each of its workers.
    return Check(not problems, reports, list(dict.fromkeys(problems)), list(dict.fromkeys(warnings)))


def _try_devices(cluster: Cluster, recipe: Recipe, folder: str) -> tuple[list[WorkerReport], list[str]]:
    probe_file = storage.join(folder, f".check-{uuid.uuid4().hex}")
    storage.write_bytes(probe_file, b"")
    try:
        storage_check = StorageCheck(probe_file, tuple(inputs_of(recipe, None)))
        answers, problems = cluster.run_everywhere(
            functools.partial(_examine, recipe, storage_check), _DEVICE_SECONDS
        )
    finally:
        with suppress(OSError):
            storage.remove(probe_file)
    for node, report in answers:
        report.node = node
    return [report for _, report in answers], problems


def _try_network(cluster: Cluster, recipe: Recipe, reports: list[WorkerReport]) -> list[str]:
    answers, problems = cluster.run_everywhere(functools.partial(_all_reduce, recipe), _NETWORK_SECONDS)
    by_node = dict(answers)
    for report in (one for one in reports if one.node in by_node):
        report.all_reduce_rate, report.node_all_reduce_rate, report.link_all_reduce_rate = by_node[
            report.node
        ]
    return problems


def _examine(recipe: Recipe, storage_check: StorageCheck, worker: Worker) -> WorkerReport:
    report = WorkerReport(host=socket.gethostname(), device=worker.device, versions=package_versions())
    device = None
    with _noting(report, "Its device cannot be used"):
        with quick_imports():
            from rayapp.diagnostics import device as tests
            from rayapp.training import hardware
        device = hardware.claim(worker.device, worker.threads, recipe.cluster.gpu_memory_limit, sharded=False)
        tests.describe(device, report)
        tests.time_product(device, report)
    with _noting(report, "It cannot use the storage"):
        storage_check.check()
        _time_storage(f"{storage_check.probe_file}-{worker.rank}", report)
    if device:
        with _noting(report, "Training steps fail"):
            tests.compare_steps(device, report)
    return report


def _time_storage(uri: str, report: WorkerReport) -> None:
    content, began = os.urandom(_STORAGE_BYTES), time.perf_counter()
    try:
        storage.write_bytes(uri, content)
        written = time.perf_counter()
        if storage.read_bytes(uri) != content:
            report.problems.append("A file came back from the storage changed.")
        report.storage_write_rate = _STORAGE_BYTES / (written - began)
        report.storage_read_rate = _STORAGE_BYTES / (time.perf_counter() - written)
    finally:
        storage.remove(uri)


@contextmanager
def _noting(report: WorkerReport, what: str) -> Iterator[None]:
    """Any failure is a finding, and the other tests go on."""
    try:
        yield
    except UserError as error:
        report.problems.append(str(error))
    except Exception as error:
        report.problems.append(f"{what}: {type(error).__name__}: {brief(error)}")


def _all_reduce(recipe: Recipe, worker: Worker) -> tuple[float, float | None, float | None]:
    with quick_imports():
        from rayapp.diagnostics import bandwidth
        from rayapp.training import hardware
        from rayapp.training.group import join
    device = hardware.claim(worker.device, worker.threads, recipe.cluster.gpu_memory_limit, sharded=False)
    with join(
        worker.rank, worker.workers, device, worker.host, worker.broadcast, False, _COLLECTIVE_TIMEOUT
    ) as group:
        return bandwidth.measure(group, worker.workers_on_node)
