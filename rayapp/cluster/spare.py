"""Run one piece of work on a device that training leaves free."""

import threading
from collections.abc import Callable

import ray

from rayapp import storage
from rayapp.cluster.devices import number_as_nvml_does
from rayapp.cluster.environment import WithCredentials
from rayapp.cluster.fitter import Result
from rayapp.cluster.interface import POLL_SECONDS, Devices
from rayapp.errors import UserError
from rayapp.models.child_process import Cancelled


def run_on_spare(function: Callable[[Devices], Result], kind: str, cancel: threading.Event) -> Result | None:
    """None if no GPU, or on CPUs no core, is free."""
    if ray.available_resources().get(kind, 0) < 1:
        return None
    prepared = WithCredentials(function)

    # Its process ends with the work, and so gives back the device's memory.
    @ray.remote(num_cpus=int(kind == "CPU"), num_gpus=int(kind == "GPU"), max_calls=1, max_retries=0)
    def work() -> Result | UserError:
        storage.enable_retries()
        number_as_nvml_does()
        try:
            return prepared(Devices(("cuda:0" if kind == "GPU" else "cpu",), 1))
        except UserError as error:  # Raised here, it would come back as a Ray traceback.
            return error

    task = work.remote()
    while not ray.wait([task], timeout=POLL_SECONDS)[0]:
        if cancel.is_set():
            ray.cancel(task, force=True)
            raise Cancelled
    if isinstance(result := ray.get(task), UserError):
        raise result
    return result
