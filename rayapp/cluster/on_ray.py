"""A connection to Ray: the job's cluster, the one in RAY_ADDRESS, or else an embedded one."""

import functools
import os
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rayapp import storage
from rayapp.cluster.capacity import capacity_of
from rayapp.cluster.devices import this_machine
from rayapp.cluster.everywhere import run_everywhere
from rayapp.cluster.interface import Attempt, Capacity, Devices, Item, Result, Search, Worker
from rayapp.cluster.placement import Placement, WorkerRequest, require_gpus_on_a_node, slots_of, want_of
from rayapp.cluster.storage_check import StorageCheck
from rayapp.cluster.supervisor import Supervisor, wait_for_workers
from rayapp.errors import UserError, brief
from rayapp.imports import quick_imports
from rayapp.recipe.schema import Cluster as Settings

if TYPE_CHECKING:
    from rayapp.cluster.nodes import RayNodes

_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_COLOR_PREFIX": "0",
    # The supervisor watches for notices itself, and chose nodes that were free a moment ago.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
}


def _address() -> str:
    return os.environ.get("RAY_ADDRESS") or "local"


class RayCluster(ExitStack):
    def __init__(
        self, settings: Settings, batch_size: int, log_folder: str, note: Callable[[str], None], runs: int
    ) -> None:
        super().__init__()
        self._settings, self._batch_size = settings, batch_size
        self._log_folder, self._note, self._runs = log_folder, note, runs
        self._embedded = False

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], inputs: Sequence[str] = ()
    ) -> Iterator[Result]:
        nodes = self._nodes
        if not nodes.autoscaler and not any(has.get("CPU") for has in nodes.resources().values()):
            raise UserError("Tokenizing needs a CPU, and no node of this cluster offers one.")
        storage_check = self._require(inputs, "CPU")
        if not self._embedded:
            wait_for_workers(
                WorkerRequest("CPU", 1, 1, 1, one_per_node=True), nodes, self._note, threading.Event()
            )
        with quick_imports():
            from rayapp.cluster.pipelines import map_items
        return map_items(function, items, storage_check)

    def map_on_devices(
        self,
        start: Callable[[Devices], Callable[[Item], Result]],
        items: Sequence[Item],
        inputs: Sequence[str] = (),
        gpus: int = 1,
    ) -> Iterator[Result]:
        nodes, request = self._nodes, self._want_for(len(items))
        storage_check = None if self._embedded else StorageCheck(None, tuple(inputs))
        if storage_check:
            nodes.require(storage_check, request.kind)
        placement = wait_for_workers(request, nodes, self._note, threading.Event())
        assert placement
        require_gpus_on_a_node(gpus, max(int(has.get("GPU", 0)) for has in nodes.resources().values()))
        workers = max(1, min(len(items), sum(count // gpus for count in Counter(placement.nodes).values())))
        most = max(workers, min(len(items), request.requested // gpus)) if nodes.autoscaler else workers
        share = gpus if request.kind == "GPU" else placement.each
        with quick_imports():
            from rayapp.cluster.pipelines import map_on_workers
        return map_on_workers(start, items, storage_check, placement, share, (workers, most))

    def capacity(self) -> Capacity:
        if _address() == "local" and not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            capacity = this_machine(self._settings)
            if capacity.kind == "GPU" or self._settings.accelerator != "gpu":
                return capacity
        return capacity_of(self._request, list(self._nodes.resources().values()), self._nodes.autoscaler)

    def check_capacity(self) -> None:
        self._require((), self._request.kind)

    def fit(
        self,
        function: Callable[[Worker], Result | None],
        on_event: Callable[[Any], None],
        stop: threading.Event,
        inputs: Sequence[str] = (),
    ) -> Result | None:
        self._require(inputs, self._request.kind)
        mailbox = self._mailbox  # It starts during the imports.
        with quick_imports():
            from rayapp.cluster.trainer import launch
        start = functools.partial(launch, function, mailbox, self._scratch)
        return Supervisor(
            self._request, self._nodes, start, on_event, stop, self._settings.max_failures
        ).run()

    def run_everywhere(
        self, function: Callable[[Worker], Result], seconds: float
    ) -> tuple[list[tuple[str, Result]], list[str]]:
        nodes, request = self._nodes, replace(self._request, requested=self._request.fewest)
        if not self._embedded:  # It names a node that cannot run rayapp at all.
            nodes.require(StorageCheck(None, ()), request.kind)
        usual, mailbox = wait_for_workers(request, nodes, self._note, threading.Event()), self._mailbox
        assert usual
        with quick_imports():
            from rayapp.cluster.nodes import this_node
            from rayapp.cluster.trainer import launch

        def start(work: Callable[[Worker], None], placement: Placement) -> Attempt[None]:
            return launch(work, mailbox, self._scratch, placement)

        return run_everywhere(function, usual, nodes, start, this_node, seconds)

    def search(
        self, search: Search, most_at_once: int, inputs: Sequence[str] = (), cpus_each: int = 1
    ) -> None:
        kind, nodes = self._request.kind, self._nodes
        storage_check = self._require(inputs, kind)
        slots = slots_of(
            self._request, most_at_once, list(nodes.resources().values()), nodes.autoscaler, cpus_each
        )
        nodes.have_trained = True  # A node that comes later and is unfit is left out.
        self._note(f"Up to {slots}.")
        with quick_imports():
            from rayapp.cluster.tuner import run_trials
        run_trials(search, slots, nodes, storage_check, self._scratch, self._note)

    @functools.cached_property
    def _scratch(self) -> str:
        return self.enter_context(tempfile.TemporaryDirectory(prefix="rayapp-", ignore_cleanup_errors=True))

    @functools.cached_property
    def _request(self) -> WorkerRequest:
        return self._want_for(self._batch_size)

    def _want_for(self, rows: int) -> WorkerRequest:
        settings, nodes = self._settings, self._nodes
        if settings.devices and not self._embedded:
            raise UserError(
                "cluster.devices names GPUs of one machine, but on a running cluster Ray hands them out. "
                "Set cluster.devices=null, and CUDA_VISIBLE_DEVICES where `ray start` is run."
            )
        return want_of(settings, rows, list(nodes.resources().values()), nodes.autoscaler)

    @functools.cached_property
    def _mailbox(self) -> Any:
        from rayapp.cluster.mailbox import start_mailbox

        return start_mailbox()

    def _require(self, inputs: Sequence[str], kind: str) -> StorageCheck | None:
        if self._embedded:
            return None
        storage_check = StorageCheck(self._witness, tuple(inputs))
        self._nodes.require(storage_check, kind)
        return storage_check

    @functools.cached_property
    def _witness(self) -> str:
        uri = storage.join(self._log_folder, f".shared-{uuid.uuid4().hex}")
        storage.write_bytes(uri, b"")
        self._at_exit(storage.remove, uri)
        return uri

    @functools.cached_property
    def _nodes(self) -> "RayNodes":
        """Connects."""
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        self._divert_output()
        with quick_imports():
            import ray

            from rayapp.cluster.embedded import embedded_ray
            from rayapp.cluster.head import wait_for_head, watching_head
            from rayapp.cluster.nodes import RayNodes
        address = _address()
        if ray.is_initialized():  # The calling program's own connection, which is not ours to end.
            return RayNodes(self._note, embedded=False)
        if address == "local":  # Without an address Ray would join any cluster on this machine.
            self._embedded = True
            self.enter_context(embedded_ray(self._settings, self._runs, self._note))
        else:
            self.callback(ray.shutdown)
            try:
                wait_for_head(address, self._note)
                ray.init(address)
            except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise UserError(
                    f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {brief(error)}"
                ) from None
        self.enter_context(watching_head(self._embedded, self._note))
        return RayNodes(self._note, self._embedded)

    def _divert_output(self) -> None:
        """What Ray and its workers print goes to a file. The progress display keeps the real stream."""
        folder, name = self._log_folder, "ray.log"
        if not storage.is_local(folder):  # A store cannot append to the log of an earlier command.
            folder = self.enter_context(tempfile.TemporaryDirectory(prefix="rayapp-"))
            name = time.strftime("ray-%Y%m%d-%H%M%S.log", time.gmtime())
            self._at_exit(storage.upload_folder, folder, self._log_folder)
        os.makedirs(folder, exist_ok=True)
        # Left open: loggers that are set up meanwhile keep writing to it.
        log = open(os.path.join(folder, name), "a", buffering=1, encoding="utf-8")  # noqa: SIM115
        self.enter_context(redirect_stdout(log))
        self.enter_context(redirect_stderr(log))

    def _at_exit(self, tidy: Callable[..., None], *arguments: str) -> None:
        """A fault in tidying up must not hide how the work ended."""

        def run() -> None:
            with suppress(OSError):
                tidy(*arguments)

        self.callback(run)
