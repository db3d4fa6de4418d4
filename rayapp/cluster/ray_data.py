"""Ray Data pipelines: a map over the cluster, and an ordered stream on a worker's own node."""

import os
import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow
import ray
import ray.data

from rayapp import storage
from rayapp.cluster.devices import number_as_nvml_does, threads_for
from rayapp.cluster.environment import WithCredentials
from rayapp.cluster.fitter import Result
from rayapp.cluster.interface import Devices, Item
from rayapp.cluster.nodes import on_node, this_node
from rayapp.cluster.placement import Placement
from rayapp.cluster.prefetch import chunks
from rayapp.cluster.storage_check import StorageCheck, check_once
from rayapp.errors import UserError

# Building a pipeline takes time for each item, so a long run is streamed in windows.
_READS_PER_WINDOW = 32
# For the same reason, a task takes several items when there are more than this.
_MAX_TASKS = 20_000


def map_items(
    function: Callable[[Item], Result], items: Sequence[Item], storage_check: StorageCheck
) -> Iterator[Result]:
    def on_one_core(item: Item) -> Result:
        os.environ.setdefault("RAYON_NUM_THREADS", "1")
        check_once(storage_check)  # A node that has just joined must not write to a folder that only it sees.
        return function(item)

    return _run(on_one_core, items, ordered=False, num_cpus=1)


def map_on_actors(
    start: Callable[[Devices], Callable[[Item], Result]],
    items: Sequence[Item],
    storage_check: StorageCheck,
    placement: Placement,
    initial_actors: int,
    max_actors: int,
    embedded: bool,
) -> Iterator[Result]:
    started: list[Callable[[Item], Result]] = []
    on_gpus, units = placement.kind == "GPU", placement.per_worker
    actors_on_node = max(Counter(placement.nodes).values())

    def on_own_devices(item: Item) -> Result:
        if not started:  # Not in the actor's constructor, where Ray would retry a user's mistake.
            storage_check.check()
            number_as_nvml_does()
            names = tuple(f"cuda:{number}" for number in range(units)) if on_gpus else ("cpu",)
            started.append(start(Devices(names, threads_for(placement.kind, units, actors_on_node))))
        return started[0](item)

    pool = ray.data.ActorPoolStrategy(
        min_size=1, initial_size=initial_actors, max_size=max_actors, max_tasks_in_flight_per_actor=2
    )
    resources = {"num_cpus": 0, "num_gpus": units} if on_gpus else {"num_cpus": units}
    # On one machine only a lack of memory kills a worker, and Ray would restart it forever.
    restarts = {"max_restarts": 0} if embedded else {}
    try:
        yield from _run(on_own_devices, items, ordered=False, compute=pool, **resources, **restarts)
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
        raise UserError(
            "A worker was killed, most likely for lack of memory. Lower the batch size or the sequence length."
        ) from None


def stream_windows(read: Callable[[range], Result], steps: range, steps_per_read: int) -> Iterator[Result]:
    for window in chunks(steps, steps_per_read * _READS_PER_WINDOW):
        # Reserving no CPU, since training workers may hold them all.
        yield from _run(
            read,
            list(chunks(window, steps_per_read)),
            ordered=True,
            num_cpus=0,
            label_selector=on_node(this_node()),
            compute=ray.data.TaskPoolStrategy(size=1),
        )


def _run(
    function: Callable[[Item], Result], items: Sequence[Item], ordered: bool, **options: Any
) -> Iterator[Result]:
    """Items and results are our own objects, and travel as opaque bytes."""
    prepared = WithCredentials(function)

    def task(block: pyarrow.Table) -> pyarrow.Table:
        storage.enable_retries()
        outcomes: list[Result | Exception] = []
        for item in block["item"].to_pylist():
            try:
                outcomes.append(prepared(pickle.loads(item)))
            except (UserError, OSError) as error:  # Raised here, it would reach the user as a Ray traceback.
                outcomes.append(error)
        return pyarrow.table({"outcome": [pickle.dumps(outcome) for outcome in outcomes]})

    class Actor:
        def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
            return task(block)

    work = Actor if isinstance(options.get("compute"), ray.data.ActorPoolStrategy) else task
    # Ray Data's other sources run tasks that want a CPU, and wait forever when training holds them all.
    blocks = min(len(items), _MAX_TASKS)
    dataset = ray.data.from_items([pickle.dumps(item) for item in items], override_num_blocks=blocks)
    dataset.context.execution_options.preserve_order = ordered
    dataset.context.enable_progress_bars = False
    dataset = dataset.map_batches(work, batch_size=None, batch_format="pyarrow", **options)
    for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for outcome in map(pickle.loads, block["outcome"].to_pylist()):
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome
