"""Ray Data pipelines: a map over the cluster, and an ordered stream on a worker's own node."""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow
import ray
import ray.data

from rayapp.cluster.interface import Item, Result
from rayapp.cluster.prefetch import chunks
from rayapp.errors import UserError

# Building a pipeline takes time for each item, so a long run is streamed in windows.
_READS_PER_WINDOW = 32


def map_items(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    def on_one_core(item: Item) -> Result:
        os.environ.setdefault("RAYON_NUM_THREADS", "1")
        return function(item)

    return _run(on_one_core, items, ordered=False, num_cpus=1)


def stream_windows(read: Callable[[range], Result], steps: range, steps_per_read: int) -> Iterator[Result]:
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    for window in chunks(steps, steps_per_read * _READS_PER_WINDOW):
        # Reserving no CPU, since training workers may hold them all.
        yield from _run(
            read,
            list(chunks(window, steps_per_read)),
            ordered=True,
            num_cpus=0,
            label_selector=here,
            compute=ray.data.TaskPoolStrategy(size=1),
        )


def _run(
    function: Callable[[Item], Result], items: Sequence[Item], ordered: bool, **options: Any
) -> Iterator[Result]:
    """One task for each item. Items and results are our own objects, and travel as opaque bytes."""

    def task(block: pyarrow.Table) -> pyarrow.Table:
        outcomes: list[Result | Exception] = []
        for item in block["item"].to_pylist():
            try:
                outcomes.append(function(pickle.loads(item)))
            except (UserError, OSError) as error:  # Raised here, it would reach the user as a Ray traceback.
                outcomes.append(error)
        return pyarrow.table({"outcome": [pickle.dumps(outcome) for outcome in outcomes]})

    # Ray Data's other sources run tasks that want a CPU, and wait forever when training holds them all.
    dataset = ray.data.from_items([pickle.dumps(item) for item in items], override_num_blocks=len(items))
    dataset.context.execution_options.preserve_order = ordered
    dataset.context.enable_progress_bars = False
    dataset = dataset.map_batches(task, batch_size=None, batch_format="pyarrow", **options)
    for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for outcome in map(pickle.loads, block["outcome"].to_pylist()):
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome
