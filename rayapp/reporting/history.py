"""Read a run's curves, restarts and sample text from its folder, for the report."""

import bisect
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from rayapp.data.megatron.order import IndexedSource
from rayapp.data.order.example_batches import ExampleReader
from rayapp.data.order.sources import Row
from rayapp.data.shards.corpus import TokenStream
from rayapp.data.tokenize.encoders import reference
from rayapp.errors import UserError
from rayapp.runs.folder import RunFolder
from rayapp.runs.metrics import read_metrics, read_starts

MAX_POINTS = 400
_SAMPLE_TOKENS = 120
OBJECTIVE_METRICS = [kind + name for name in ("accuracy", "margin", "reward") for kind in ("", "validation_")]


class Curve(NamedTuple):
    x: list[float]
    y: list[float]


class Attempt(NamedTuple):
    """From a start of the workers to their last step that was kept, in seconds since 1970."""

    began: float
    ended: float
    step: int
    workers: int


class History:
    def __init__(self, run: RunFolder, label: str) -> None:
        times = array("d")
        # Steps and values alternate in one array, which takes far less memory than a list of pairs.
        metrics: dict[str, array[float]] = defaultdict(lambda: array("d"))
        validation: dict[str, array[float]] = defaultdict(lambda: array("d"))
        for record in read_metrics(run):
            times.append(record.get("time", 0))
            for name in record.keys() & {"loss", "tokens_per_second", *OBJECTIVE_METRICS}:
                metrics[name].extend((record["step"], record[name]))
            for source, loss in record.get("validation_loss_by_source", {}).items():
                validation[source].extend((record["step"], loss))
        self.label, self.steps = label, len(times)
        self.recipe, self.result = run.frozen().recipe, run.result()
        self.metrics = _curves(metrics)
        self.validation = _curves(validation)
        """The validation loss of each source."""
        self.attempts = list(_attempts(read_starts(run), sorted(times)))
        self.restarts = self.attempts[1:]


def _curves(points_by_name: Mapping[str, Sequence[float]]) -> dict[str, Curve]:
    """Average neighbouring steps, so that a page's size does not grow with the run."""
    curves = {}
    for name, points in points_by_name.items():
        parts = np.array_split(np.reshape(points, (-1, 2)), min(len(points) // 2, MAX_POINTS))
        curves[name] = Curve(*np.transpose([part.mean(axis=0) for part in parts]).tolist())
    return curves


def _attempts(starts: list[dict[str, Any]], step_times: list[float]) -> Iterator[Attempt]:
    for start, following in zip(starts, [*(one["time"] for one in starts[1:]), np.inf], strict=False):
        kept = bisect.bisect_left(step_times, following)
        end = max(start["time"], step_times[kept - 1] if kept else 0)
        yield Attempt(start["time"], end, start["step"], start["workers"])


def read_samples(run: RunFolder) -> dict[str, str]:
    """Decode the start of one row of each source. Empty if the shards are not there."""
    recipe, corpus = run.frozen()
    samples: dict[str, str] = {}
    if not corpus.tokenizer.standalone:  # Decoding might run code that came with the folder.
        return samples
    with suppress(OSError, UserError):
        reader = ExampleReader(recipe, corpus, run.tokens_folder)
        for name, source in reader.order.sources.items():
            if source.validation_rows:
                row = reader.rows.validation(name, range(1))[0]
            elif isinstance(source, IndexedSource):
                stream = TokenStream(corpus.sources[name].train)
                row = Row(name, stream, 0, min(stream.tokens, recipe.data.sequence_length))
            else:
                row = source.train_row(0)
            ids = [token for one in reader.read_row(row).sequences for token in one.ids.tolist()]
            samples[name] = reference(corpus.tokenizer, run.tokens_folder).decode(ids[:_SAMPLE_TOKENS])
    return samples
