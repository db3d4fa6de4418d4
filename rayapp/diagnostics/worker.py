"""What `check` runs on each worker. torch is imported there, so the driver can do without it."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rayapp import storage
from rayapp.diagnostics.reports import WorkerReport, package_versions
from rayapp.errors import UserError, brief
from rayapp.imports import quick_imports
from rayapp.training.worker import Worker

_STORAGE_BYTES = 16 << 20
_TIMEOUT = timedelta(minutes=2)


def check_worker(
    memory_limit: float | None, check_access: Callable[[], None], probe_file: str, worker: Worker
) -> WorkerReport:
    report = WorkerReport(host=socket.gethostname(), device=worker.device, versions=package_versions())
    device = None
    with _errors_reported(report, "Its device cannot be used"):
        with quick_imports():
            from rayapp.diagnostics import device as tests
            from rayapp.training import hardware
        device = hardware.claim(worker.device, worker.threads, memory_limit, sharded=False)
        tests.describe(device, report)
        tests.time_matmul(device, report)
    with _errors_reported(report, "It cannot use the storage"):
        check_access()
        _time_storage(f"{probe_file}-{worker.rank}", report)
    if device:
        with _errors_reported(report, "Training steps fail"):
            tests.compare_steps(device, report)
    return report


def check_network(memory_limit: float | None, worker: Worker) -> tuple[float, float | None, float | None]:
    with quick_imports():
        from rayapp.diagnostics import bandwidth
        from rayapp.training import hardware
        from rayapp.training.group import join
    device = hardware.claim(worker.device, worker.threads, memory_limit, sharded=False)
    with join(worker.rank, worker.workers, device, worker.host, worker.broadcast, False, _TIMEOUT) as group:
        return bandwidth.measure(group, worker.workers_on_node)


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
def _errors_reported(report: WorkerReport, what: str) -> Iterator[None]:
    """Adds an error to the report's problems, so that the other tests can go on."""
    try:
        yield
    except UserError as error:
        report.problems.append(str(error))
    except Exception as error:
        report.problems.append(f"{what}: {type(error).__name__}: {brief(error)}")
