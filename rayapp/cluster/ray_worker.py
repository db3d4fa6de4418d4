"""What runs in the process of a Ray Train worker."""

import functools
import os
import re
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import ray
import ray.train
from ray.actor import ActorHandle
from ray.train.collective import broadcast_from_rank_zero
from ray.util.placement_group import PlacementGroup

from rayapp import storage
from rayapp.cluster.devices import number_as_nvml_does, threads_for
from rayapp.cluster.environment import WithCredentials
from rayapp.cluster.fitter import Result
from rayapp.cluster.heartbeat import heartbeats
from rayapp.cluster.interface import POLL_SECONDS, Failure, Item
from rayapp.cluster.mailbox import Message, WorkerReturned, WorkerStarted
from rayapp.cluster.network import choose_interface, explain_connection_error
from rayapp.cluster.nodes import this_node
from rayapp.cluster.placement import Placement, plural
from rayapp.cluster.prefetch import chunks, prefetch
from rayapp.cluster.ray_data import stream_windows
from rayapp.errors import OutOfMemory, UnfitNode, UserError, brief, causes
from rayapp.threads import in_background

# Beyond this, the one coordinator that every Ray Data pipeline registers with is the bottleneck.
_MAX_RAY_DATA_WORKERS = 64
# torch raises most errors of a network or a GPU as plain RuntimeErrors.
_GPU_ERROR = re.compile(r"CUDA (driver )?error|Triton Error \[CUDA\]|cuDNN error")
_NETWORK_ERROR = re.compile(r"\bgloo\b|NCCL|^Dist\w*Error|Connection (closed|reset)|Errno 5\]")

_UNCONFIRMED_SECONDS = 3

_terminated = threading.Event()


def run_worker(
    function: WithCredentials[Result],
    placement: Placement,
    mailbox: ActorHandle,
    attempt: str,
    ray_data: bool,
) -> None:
    """Run the function, and post its result or failure. Without `ray_data`, batches are read by a thread."""
    number_as_nvml_does()
    storage.enable_retries()
    with ExitStack() as cleanup:
        worker = _RayWorker(placement, mailbox, attempt, ray_data, cleanup)
        try:
            function.export()
            choose_interface(worker.host)
            worker.post(WorkerReturned(worker.rank, this_node(), function(worker)))
        except Exception as error:
            traceback.print_exc()
            worker.post(failure_of(error, this_node()))
            # So that Ray ends the others. Not the error itself, which would have the controller import torch.
            raise RuntimeError(f"Worker {worker.rank} failed.") from None
        finally:
            worker.flush()


def failure_of(error: Exception, node: str) -> Failure:
    """Decide whether a worker's error is retryable, and whether its node caused it."""
    if isinstance(error, OutOfMemory):
        return Failure(error, retryable=False)
    if explained := explain_connection_error(error):
        return Failure(explained, retryable=isinstance(explained, ConnectionError))
    foreign = [f"{type(one).__name__} {one}" for one in causes(error) if not isinstance(one, UserError)]
    if any("no kernel image is available" in text for text in foreign):
        cause = f"A GPU of {socket.gethostname()} is not one that its torch was built for: {brief(error)}"
        return Failure(UnfitNode(cause), retryable=False, node=node)
    of_gpu = any(map(_GPU_ERROR.search, foreign))
    of_ray = isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError)
    retryable = of_gpu or of_ray or storage.is_transient(error) or any(map(_NETWORK_ERROR.search, foreign))
    blamed = node if of_gpu or isinstance(error, UnfitNode) else None
    if isinstance(error, UserError | OSError):
        return Failure(error, retryable, blamed)
    text = f"{type(error).__name__}: {error}" if retryable else "".join(traceback.format_exception(error))
    return Failure(RuntimeError(text), retryable, blamed)


def host_name() -> str:
    return f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"


def assigned_device() -> str:
    """Return torch's name for the device that Ray gave this process."""
    if own := ray.get_gpu_ids():
        return f"cuda:{os.environ['CUDA_VISIBLE_DEVICES'].split(',').index(str(own[0]))}"
    return "cpu"


def _in_main_thread(_: object) -> PlacementGroup:
    """Only the main thread may handle signals, and Ray Train runs our function in another."""
    signal.signal(signal.SIGTERM, lambda *_: _terminated.set())
    return ray.util.get_current_placement_group()


class _RayWorker:
    def __init__(
        self, placement: Placement, mailbox: ActorHandle, attempt: str, ray_data: bool, cleanup: ExitStack
    ) -> None:
        context = ray.train.get_context()
        self.rank: int = context.get_world_rank()
        self.workers: int = context.get_world_size()
        self.workers_on_node: int = context.get_local_world_size()
        self.host: str = ray.util.get_node_ip_address()
        threads = threads_for(placement.kind, placement.per_worker, self.workers_on_node)
        self.threads: int | None = threads
        self.device, own = assigned_device(), ray.get_gpu_ids()
        self._mailbox, self._attempt, self._cleanup = mailbox, attempt, cleanup
        self._ray_data = ray_data and self.workers <= _MAX_RAY_DATA_WORKERS

        send = functools.partial(mailbox.beat.remote, attempt)
        cleanup.enter_context(heartbeats(send, self.rank, self.workers, this_node(), host_name()))
        group = ray.get(ray.get_runtime_context().current_actor.__ray_call__.remote(_in_main_thread))
        device = f"GPU {own[0]}" if own else plural(threads, "core")
        self.post(WorkerStarted(self.rank, host_name(), device, group))
        self._require_current(self._latest_post)
        self._stop = in_background(self._wait_for_stop) if self.rank == 0 else None

    def broadcast(self, value: Item) -> Item:
        return value if self.workers == 1 else broadcast_from_rank_zero(value)

    def post(self, event: Message) -> None:
        self._latest_post = self._mailbox.post.remote(self._attempt, event)

    def flush(self) -> None:
        ray.wait([self._latest_post])

    def stop_requested(self) -> bool:
        # Cut off from the driver but not from the storage, it would go on writing beside its successor.
        if self._stop and time.monotonic() - self._confirmed_at > _UNCONFIRMED_SECONDS:
            self._require_current(self._mailbox.serves.remote(self._attempt))
        if _terminated.is_set():
            self.post(f"Saving, as worker {self.rank} got SIGTERM.")
            return True
        return bool(self._stop and self._stop.done())  # Also by an error: the driver is gone.

    def _require_current(self, answer: ray.ObjectRef) -> None:
        if not ray.get(answer):
            raise RuntimeError("This group of workers has been replaced.")
        self._confirmed_at = time.monotonic()

    def _wait_for_stop(self) -> None:
        while not ray.get(self._mailbox.stop_requested.remote(self._attempt)):
            self._confirmed_at = time.monotonic()
            time.sleep(POLL_SECONDS)

    def stream(
        self, read: Callable[[range], list[Item]], steps: range, steps_per_read: int
    ) -> Iterator[Item]:
        if self._ray_data:
            reads = stream_windows(read, steps, steps_per_read)
        else:
            reads = map(read, chunks(steps, steps_per_read))
        # Far enough ahead to hide the start of the next window's pipeline.
        return prefetch(reads, 9, self._cleanup)
