"""The cluster's verbs on Ray: the job's cluster, the one in RAY_ADDRESS, or else an embedded one.

Ray and its libraries take seconds to import, so each is imported only when it is needed.
"""

import functools
import os
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from rayapp import storage
from rayapp.cluster.capacity import capacity_of
from rayapp.cluster.devices import this_machine
from rayapp.cluster.fitter import Result, Runner
from rayapp.cluster.interface import Capacity, Cluster, Devices, Item, Search
from rayapp.cluster.placement import (
    Placement,
    WorkerRequest,
    place_everywhere,
    require_gpus_on_a_node,
    trial_slots,
    worker_request,
)
from rayapp.cluster.storage_check import StorageCheck
from rayapp.cluster.supervisor import Supervisor, wait_for_workers
from rayapp.cluster.watchdog import Watchdog
from rayapp.errors import UserError, brief
from rayapp.imports import quick_imports
from rayapp.recipe.cluster import Cluster as Settings
from rayapp.runs.events import EventHandler
from rayapp.training.worker import Worker

if TYPE_CHECKING:
    from rayapp.cluster.nodes import Nodes
    from rayapp.cluster.ray_train import Launcher

_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_COLOR_PREFIX": "0",
    # The supervisor watches for preemption itself, and chose nodes that were free a moment ago.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
}


class RayCluster(ExitStack, Cluster):
    def __init__(
        self,
        settings: Settings,
        log_folder: str | None,
        note: Callable[[str], None],
        runs: int,
        batch_size: int,
    ) -> None:
        super().__init__()
        self._settings, self._note, self._runs, self._batch_size = settings, note, runs, batch_size
        self._log_folder = log_folder or self._temporary_folder()
        self._address = os.environ.get("RAY_ADDRESS") or "local"
        self._embedded = False

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], inputs: Sequence[str] = ()
    ) -> Iterator[Result]:
        if not self._nodes.autoscaler and not any(node.get("CPU") for node in self._nodes.resources()):
            raise UserError("Tokenizing needs a CPU, and no node of this cluster offers one.")
        storage_check = self._check_nodes("CPU", inputs)
        if not self._embedded:
            self._wait_for(WorkerRequest("CPU", 1, 1, 1, one_per_node=True))
        with quick_imports():
            from rayapp.cluster.ray_data import map_items
        return map_items(function, items, storage_check)

    def map_on_devices(
        self,
        start: Callable[[Devices], Callable[[Item], Result]],
        items: Sequence[Item],
        inputs: Sequence[str] = (),
        gpus: int = 1,
    ) -> Iterator[Result]:
        nodes, request = self._nodes, self._request_for(len(items), self._settings.undivided())
        storage_check = self._check_nodes(request.kind, inputs, writes=False)
        placement = self._wait_for(request)
        require_gpus_on_a_node(gpus, max(int(node.get("GPU", 0)) for node in nodes.resources()))
        workers = max(1, min(len(items), sum(count // gpus for count in Counter(placement.nodes).values())))
        most = max(workers, min(len(items), request.requested // gpus)) if nodes.autoscaler else workers
        if request.kind == "GPU":
            placement = replace(placement, per_worker=gpus)
        with quick_imports():
            from rayapp.cluster.ray_data import map_on_actors
        return map_on_actors(start, items, storage_check, placement, workers, most, self._embedded)

    def run_on_spare(self, function: Callable[[Devices], Result], cancel: threading.Event) -> Result | None:
        from rayapp.cluster.spare import run_on_spare

        return run_on_spare(function, self._request.kind, cancel)

    def capacity(self) -> Capacity:
        if self._address == "local" and not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            capacity = this_machine(self._settings)
            if capacity.kind == "GPU" or self._settings.accelerator != "gpu":
                return capacity
        return capacity_of(self._request, self._nodes.resources(), self._nodes.autoscaler)

    def check_capacity(self) -> None:
        self._check_nodes(self._request.kind)

    def runner(self, on_event: EventHandler, stop: threading.Event, inputs: Sequence[str]) -> Runner:
        self._check_nodes(self._request.kind, inputs)
        limits = self._settings.max_failures, self._watchdog(inputs, on_event)
        return Supervisor(self._request, self._nodes, self._launch, on_event, stop, *limits).run_once

    def run_everywhere(
        self, function: Callable[[Worker], Result], seconds: float
    ) -> tuple[list[tuple[str, Result]], list[str]]:
        nodes, kind = self._nodes, self._request.kind
        self._check_nodes(kind, writes=False)  # It names a node that cannot run rayapp at all.
        usual = self._wait_for(replace(self._request, requested=self._request.min_workers))
        status, launch = nodes.status(kind), self._launch
        placement, deadline = place_everywhere(usual, status.free), time.monotonic() + seconds
        with closing(launch(function, placement)) as attempt:
            while not attempt.ended and time.monotonic() < deadline:
                attempt.poll(stop=False)
        answers = [attempt.returned[rank] for rank in sorted(attempt.returned)]
        if attempt.failure:
            where = f" on {nodes.name(attempt.failure.node)}" if attempt.failure.node else ""
            problems = [f"The workers failed{where}: {brief(attempt.failure.error)}"]
        else:
            missing = Counter(placement.nodes) - Counter(answer.node for answer in answers)
            problems = [f"{nodes.name(node)}: It gave no answer in {seconds:.0f} s." for node in missing]
        busy = [node for node in status.total if node not in placement.nodes]
        problems += [f"{nodes.name(node)}: It has no free {kind}, so it was not tried." for node in busy]
        return [(nodes.name(one.node), one.result) for one in answers if one.result is not None], problems

    def search(
        self, search: Search[Result], most_at_once: int, inputs: Sequence[str] = (), cpus_each: int = 1
    ) -> None:
        nodes, storage_check = self._nodes, self._check_nodes(self._request.kind, inputs)
        slots = trial_slots(self._request, most_at_once, nodes.resources(), nodes.autoscaler, cpus_each)
        nodes.training_began = True
        self._note(f"Up to {slots}.")
        with quick_imports():
            from rayapp.cluster.ray_tune import run_trials
        watchdog = functools.partial(self._watchdog, inputs)
        run_trials(search, slots, nodes, storage_check, watchdog, self._temporary_folder(), self._note)

    def _watchdog(self, inputs: Sequence[str], note: Callable[[str], None]) -> Watchdog:
        from rayapp.cluster.examination import examine

        object_store = not all(map(storage.is_local, [self._log_folder, *inputs]))
        return Watchdog(
            self._settings.hang_seconds, object_store, functools.partial(examine, self._nodes), note
        )

    @functools.cached_property
    def _request(self) -> WorkerRequest:
        return self._request_for(self._batch_size, self._settings)

    def _request_for(self, rows: int, settings: Settings) -> WorkerRequest:
        nodes = self._nodes
        if self._settings.devices and not self._embedded:
            raise UserError(
                "cluster.devices names GPUs of one machine, but on a running cluster Ray hands them out. "
                "Set cluster.devices=null, and CUDA_VISIBLE_DEVICES where `ray start` is run."
            )
        return worker_request(settings, rows, nodes.resources(), nodes.autoscaler)

    def _wait_for(self, request: WorkerRequest) -> Placement:
        placement = wait_for_workers(request, self._nodes, self._note, threading.Event())
        assert placement
        return placement

    @functools.cached_property
    def _launch(self) -> "Launcher":
        from rayapp.cluster.mailbox import start_mailbox

        mailbox = start_mailbox()  # It starts during the next import.
        with quick_imports():
            from rayapp.cluster.ray_train import GroupLauncher
        return self.enter_context(closing(GroupLauncher(mailbox, self._temporary_folder())))

    def _check_nodes(self, kind: str, inputs: Sequence[str] = (), writes: bool = True) -> StorageCheck:
        """Require every node with this resource to see the inputs and, if the work `writes`, the storage."""
        nodes = self._nodes
        if self._embedded:
            return StorageCheck(None, ())
        storage_check = StorageCheck(self._probe_file if writes else None, tuple(inputs))
        nodes.require(storage_check, kind)
        return storage_check

    @functools.cached_property
    def _probe_file(self) -> str:
        uri = storage.join(self._log_folder, f".shared-{uuid.uuid4().hex}")
        storage.write_bytes(uri, b"")
        self.callback(_ignoring_os_errors, storage.remove, uri)
        return uri

    @functools.cached_property
    def _nodes(self) -> "Nodes":
        """The first use connects to Ray."""
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        self._redirect_output()
        with quick_imports():
            import ray

            from rayapp.cluster.embedded import embedded_ray
            from rayapp.cluster.head import joined_ray, watching_head
            from rayapp.cluster.nodes import Nodes
        if not ray.is_initialized():  # The calling program's own connection is not ours to end.
            self._embedded = self._address == "local"
            if self._embedded:
                self.enter_context(embedded_ray(self._settings, self._runs, self._note))
            else:
                self.enter_context(joined_ray(self._address, self._note))
            self.enter_context(watching_head(self._embedded, self._note))
        return Nodes(self._note, self._embedded)

    def _redirect_output(self) -> None:
        """Send what Ray and its workers print to a file. The progress display keeps the real stream."""
        folder, name = self._log_folder, "ray.log"
        if not storage.is_local(folder):  # An object store cannot append to the log of an earlier command.
            folder, name = self._temporary_folder(), time.strftime("ray-%Y%m%d-%H%M%S.log", time.gmtime())
            self.callback(_ignoring_os_errors, storage.upload_folder, folder, self._log_folder)
        os.makedirs(folder, exist_ok=True)
        # Left open: loggers that are set up meanwhile keep writing to it.
        log = open(os.path.join(folder, name), "a", buffering=1, encoding="utf-8")  # noqa: SIM115
        self.enter_context(redirect_stdout(log))
        self.enter_context(redirect_stderr(log))

    def _temporary_folder(self) -> str:
        return self.enter_context(tempfile.TemporaryDirectory(prefix="rayapp-", ignore_cleanup_errors=True))


def _ignoring_os_errors(clean_up: Callable[..., None], *arguments: str) -> None:
    """An error in cleaning up must not hide how the work ended."""
    with suppress(OSError):
        clean_up(*arguments)
