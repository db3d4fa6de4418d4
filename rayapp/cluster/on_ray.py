"""A connection to Ray: the job's cluster, the one in RAY_ADDRESS, or else an embedded one."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import IO, Any

from rayapp import storage
from rayapp.cluster.interface import Item, Result, Worker
from rayapp.cluster.placement import EMBEDDED_WORKERS_PER_CORE, Placement, place, too_many
from rayapp.errors import UserError, brief
from rayapp.imports import quick_imports
from rayapp.recipe.schema import Cluster as Settings

_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_COLOR_PREFIX": "0",
}


class RayCluster(ExitStack):
    def __init__(self, settings: Settings, log_folder: str) -> None:
        super().__init__()
        self._settings, self._log_folder = settings, log_folder
        self._connected = self._embedded = False
        self._placement: Placement | None = None

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        self._connect()
        with quick_imports():
            from rayapp.cluster.pipelines import map_items
        return map_items(function, items)

    def check_capacity(self) -> None:
        self._placement = self._placement or self._place()

    def fit(
        self, function: Callable[[Worker], Result], on_event: Callable[[Any], None], stop: threading.Event
    ) -> Result:
        placement = self._placement or self._place()
        with quick_imports():
            from rayapp.cluster.trainer import fit
        return fit(function, placement, self._log_folder, self._embedded, on_event, stop)

    def _place(self) -> Placement:
        self._connect()
        import ray

        from rayapp.cluster.autoscaler import growth_limits

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if self._embedded:
            return place(self._settings, nodes, None)
        free_cpus = [
            int(node.get("CPU", 0)) for node in ray._private.state.available_resources_per_node().values()
        ]
        return place(self._settings, nodes, growth_limits(), free_cpus)

    def _connect(self) -> None:
        if self._connected:
            return
        self._connected = True
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        self._divert_output()
        with quick_imports():
            import ray
        if ray.is_initialized():  # The calling program's own connection, which is not ours to end.
            return
        address = os.environ.get("RAY_ADDRESS") or "local"
        self.callback(ray.shutdown)
        if address == "local":  # Without an address Ray would join any cluster on this machine.
            self._embedded = True
            # One more process to start, for notices that only a cloud's autoscaler gives.
            os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
            with _native_errors_to(sys.stderr):
                ray.init("local", include_dashboard=False, num_cpus=_embedded_cpus(self._settings))
            return
        try:
            ray.init(address)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise UserError(f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {brief(error)}") from None

    def _divert_output(self) -> None:
        """What Ray and its workers print goes to a file. The progress display keeps the real stream."""
        folder = self._log_folder
        if not storage.is_local(folder):
            folder = self.enter_context(tempfile.TemporaryDirectory(prefix="rayapp-"))
            self.callback(storage.upload_folder, folder, self._log_folder)
        os.makedirs(folder, exist_ok=True)
        # Left open: loggers that are set up meanwhile keep writing to it.
        log = open(os.path.join(folder, "ray.log"), "a", buffering=1, encoding="utf-8")  # noqa: SIM115
        self.enter_context(redirect_stdout(log))
        self.enter_context(redirect_stderr(log))


@contextmanager
def _native_errors_to(log: IO[str]) -> Iterator[None]:
    """Until it has log files of its own, Ray's C++ writes straight to the terminal."""
    terminal = os.dup(2)
    os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)


def _embedded_cpus(settings: Settings) -> int:
    from ray._private.accelerators import NvidiaGPUAcceleratorManager
    from ray._private.utils import get_num_cpus

    cores, workers = get_num_cpus(), 1 if settings.workers == "auto" else settings.workers
    most = EMBEDDED_WORKERS_PER_CORE * cores
    if workers > max(most, NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()):
        raise too_many(workers, "CPU", f"this machine's {cores} cores hold {most} at most")
    return max(cores, workers)
