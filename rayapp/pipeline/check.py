"""`check`: test every node before a run depends on it."""

import functools
import uuid
from contextlib import suppress
from dataclasses import dataclass

from rayapp import storage
from rayapp.cluster import Cluster, connect
from rayapp.cluster.storage_check import StorageCheck
from rayapp.diagnostics import outliers
from rayapp.diagnostics.reports import WorkerReport
from rayapp.diagnostics.worker import check_network, check_worker
from rayapp.pipeline.fitting import inputs_of
from rayapp.pipeline.locating import with_located_model
from rayapp.pipeline.scratch import current_scratch
from rayapp.recipe import Recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.folder import RunFolder

DEFAULT_RECIPE = {
    "name": "check",
    "model": {"architecture": {"model_type": "llama"}},
    "data": {"sources": {"none": "none"}},
}
_MAX_WORKERS, _DEVICE_SECONDS, _NETWORK_SECONDS = 1 << 16, 600, 300


@dataclass(frozen=True)
class Check:
    ok: bool
    workers: list[WorkerReport]
    problems: list[str]
    """Each names its node."""
    warnings: list[str]


def check_nodes(recipe: Recipe, progress: Progress, local: bool) -> Check:
    recipe, logs = with_located_model(recipe), RunFolder.of(recipe).path("logs")
    with connect(logs, local, progress.note, recipe.cluster, runs=1, batch_size=_MAX_WORKERS) as cluster:
        progress.note("Testing each worker's device, compiler and storage.")
        reports, problems = _check_workers(cluster, recipe, logs)
        if len(reports) > 1 and not problems and all(one.flops for one in reports):
            progress.note("Testing the network between the workers.")
            measure = functools.partial(check_network, recipe.cluster.gpu_memory_limit)
            answers, problems = cluster.run_everywhere(measure, _NETWORK_SECONDS)
            rates = dict(answers)
            for one in (one for one in reports if one.node in rates):
                one.all_reduce_rate, one.node_all_reduce_rate, one.link_all_reduce_rate = rates[one.node]
    if reports:
        outliers.flag(reports)
    problems += [f"{one.name}: {problem}" for one in reports for problem in one.problems]
    warnings = [f"{one.name}: {warning}" for one in reports for warning in one.warnings]
    # Each of a node's workers reports what concerns the whole node.
    return Check(not problems, reports, list(dict.fromkeys(problems)), list(dict.fromkeys(warnings)))


def _check_workers(cluster: Cluster, recipe: Recipe, folder: str) -> tuple[list[WorkerReport], list[str]]:
    probe_file = storage.join(folder, f".check-{uuid.uuid4().hex}")
    storage.write_bytes(probe_file, b"")
    try:
        check_access = StorageCheck(
            probe_file, tuple(map(current_scratch().for_all_nodes, inputs_of(recipe, None)))
        ).check
        check = functools.partial(check_worker, recipe.cluster.gpu_memory_limit, check_access, probe_file)
        answers, problems = cluster.run_everywhere(check, _DEVICE_SECONDS)
    finally:
        with suppress(OSError):
            storage.remove(probe_file)
    for node, report in answers:
        report.node = node
    return [report for _, report in answers], problems
