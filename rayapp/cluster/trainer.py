"""A function on every worker of a Ray Train group."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from typing import Any

import pyarrow.fs
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from rayapp import storage
from rayapp.cluster.interface import Item, Result, Worker
from rayapp.cluster.mailbox import Mailbox
from rayapp.cluster.pipelines import stream_windows
from rayapp.cluster.placement import Placement
from rayapp.cluster.prefetch import Prefetcher, chunks
from rayapp.errors import UserError

_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 60
# Beyond this, the one coordinator that every Ray Data pipeline registers with is the bottleneck.
_MAX_RAY_DATA_WORKERS = 64


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL must see a node's other GPUs.


class _NoTorchConfig(BackendConfig):
    """TorchTrainer would have the driver and the controller import torch, which costs seconds each."""

    backend_cls = _SharedGpus


class _EmbeddedTrainer(DataParallelTrainer):
    """An embedded Ray ends with its driver, so it needs no process that cleans up after a dead one."""

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        return [one for one in callbacks if type(one).__name__ != "PlacementGroupCleanerCallback"]


def fit(
    function: Callable[[Worker], Result],
    placement: Placement,
    log_folder: str,
    embedded: bool,
    on_event: Callable[[Any], None],
    stop: threading.Event,
) -> Result:
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    mailbox = ray.remote(Mailbox).options(num_cpus=0, label_selector=here).remote()
    fs, path = storage.filesystem(log_folder)
    trainer = (_EmbeddedTrainer if embedded else DataParallelTrainer)(
        lambda: _work(function, placement, mailbox),
        backend_config=_NoTorchConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers,
            use_gpu="GPU" in placement.resources,
            resources_per_worker=placement.resources,
        ),
        run_config=ray.train.RunConfig(
            name="ray-train",
            storage_path=path,
            storage_filesystem=None
            if storage.is_local(log_folder)
            else pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fs)),
        ),
    )
    # In the main thread, Ray Train would answer Ctrl-C by killing the workers before they save.
    fitting = _in_background(trainer.fit)
    mistake = None
    heard_at = time.monotonic()
    try:
        finished = False
        while not finished:
            finished = bool(wait([fitting], _POLL_SECONDS).done)
            for event in ray.get(mailbox.collect.remote(stop.is_set())):
                heard_at = math.inf
                if isinstance(event, Exception):
                    mistake = mistake or event
                else:
                    on_event(event)
            if time.monotonic() - heard_at > _PATIENCE_SECONDS:
                heard_at = time.monotonic()
                on_event(_waiting_for(placement))
    except KeyboardInterrupt:
        mailbox.collect.remote(True)  # For a cluster whose connection outlives this call.
        raise
    if mistake:
        raise mistake
    return fitting.result().return_value


def _waiting_for(placement: Placement) -> str:
    if all(group["state"] != "PENDING" for group in ray.util.placement_group_table().values()):
        return "The workers are starting and loading the model."
    ((kind, each),) = placement.resources.items()
    free = ray.available_resources().get(kind, 0)
    return f"Waiting for {placement.workers} workers with {each:.0f} {kind} each; the cluster has {free:.0f} free."


def _in_background(function: Callable[[], Result]) -> Future[Result]:
    """In a daemon thread, which unlike an executor's does not hold up the program's exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _work(function: Callable[[Worker], Result], placement: Placement, mailbox: Any) -> Result:
    with ExitStack() as cleanup:
        worker = _RayWorker(placement, mailbox, cleanup)
        try:
            return function(worker)
        except (UserError, OSError) as mistake:
            worker.post(mistake)
            raise  # So that Ray ends the other workers, which may be waiting for this one.
        finally:
            worker.flush()


class _RayWorker:
    def __init__(self, placement: Placement, mailbox: Any, cleanup: ExitStack) -> None:
        context = ray.train.get_context()
        self.rank: int = context.get_world_rank()
        self.workers: int = context.get_world_size()
        self.workers_on_node: int = context.get_local_world_size()
        self.host: str = ray.util.get_node_ip_address()
        real_cores = max(1, (os.cpu_count() or 1) // self.workers_on_node)
        self.threads: int | None = min(real_cores, int(placement.resources.get("CPU", 4)))
        self._mailbox, self._cleanup = mailbox, cleanup
        self._latest_post: Any = None
        self._stop = _in_background(self._wait_for_stop) if self.rank == 0 else Future()

    def device(self) -> str:
        if not (own := ray.get_gpu_ids()):
            return "cpu"
        return f"cuda:{os.environ['CUDA_VISIBLE_DEVICES'].split(',').index(str(own[0]))}"

    def from_first(self, value: Item) -> Item:
        return broadcast_from_rank_zero(value)

    def post(self, event: Any) -> None:
        self._latest_post = self._mailbox.post.remote(event)

    def flush(self) -> None:
        if self._latest_post:
            ray.wait([self._latest_post])

    def stop_requested(self) -> bool:
        return self._stop.done()  # Also by an error: with the driver gone, the run saves and ends.

    def _wait_for_stop(self) -> None:
        while not ray.get(self._mailbox.stop_requested.remote()):
            time.sleep(_POLL_SECONDS)

    def stream(
        self, read: Callable[[range], list[Item]], steps: range, steps_per_read: int
    ) -> Iterator[Item]:
        def produce() -> Iterator[list[Item]]:
            if self.workers > _MAX_RAY_DATA_WORKERS:
                return map(read, chunks(steps, steps_per_read))
            return stream_windows(read, steps, steps_per_read)

        # Far enough ahead to hide the start of the next window's pipeline.
        return iter(self._cleanup.enter_context(closing(Prefetcher(produce, ahead=8))))
