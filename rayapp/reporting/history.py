"""What a run's folder says of it, thinned to what a chart can show."""

import bisect
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rayapp.data.examples.batches import ExampleReader
from rayapp.data.megatron.order import IndexedSource
from rayapp.data.order.streaming import Row
from rayapp.data.shards.corpus import TokenStream
from rayapp.data.tokenize.encoders import reference
from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.runs.folder import RunFolder, RunResult
from rayapp.runs.metrics import read_metrics, read_starts

MAX_POINTS = 400
_SAMPLE_TOKENS = 120
_MEASURES = [f"{kind}{name}" for name in ("accuracy", "margin", "reward") for kind in ("", "validation_")]


class Curve(NamedTuple):
    x: list[float]
    y: list[float]


class Stint(NamedTuple):
    """From a start of the workers to their last step that was kept, in seconds since 1970."""

    began: float
    ended: float
    step: int
    workers: int


@dataclass(frozen=True)
class History:
    label: str
    recipe: Recipe
    result: RunResult | None
    steps: int
    loss: Curve
    speed: Curve
    validation: dict[str, Curve]
    measures: dict[str, Curve]
    """Of post-training."""
    stints: list[Stint]

    @property
    def restarts(self) -> list[Stint]:
        return self.stints[1:]


def read_history(run: RunFolder, label: str) -> History:
    columns = {name: array("d") for name in ("step", "loss", "tokens_per_second", "time")}
    validation: dict[str, Curve] = defaultdict(lambda: Curve([], []))
    measures = {name: (array("d"), array("d")) for name in _MEASURES}
    for record in read_metrics(run):
        for name in measures.keys() & record.keys():
            measures[name][0].append(record["step"])
            measures[name][1].append(record[name])
        for name, column in columns.items():
            column.append(record.get(name, 0))
        for source, loss in record.get("validation_loss_by_source", {}).items():
            validation[source].x.append(record["step"])
            validation[source].y.append(loss)
    steps = columns["step"]
    return History(
        label,
        run.frozen().recipe,
        run.result(),
        len(steps),
        _thinned(steps, columns["loss"]),
        _thinned(steps, columns["tokens_per_second"]),
        {source: _thinned(*curve) for source, curve in validation.items()},
        {name: _thinned(*curve) for name, curve in measures.items() if curve[0]},
        list(_stints(read_starts(run), sorted(columns["time"]))),
    )


def _thinned(x: Any, y: Any) -> Curve:
    """Means of neighbouring steps, so that a page's size does not grow with the run."""
    if len(x) <= MAX_POINTS:
        return Curve(list(x), list(y))
    return Curve(
        *([float(part.mean()) for part in np.array_split(np.asarray(one), MAX_POINTS)] for one in (x, y))
    )


def _stints(starts: list[dict[str, Any]], step_times: list[float]) -> Iterator[Stint]:
    for start, following in zip(starts, [*(one["time"] for one in starts[1:]), np.inf], strict=False):
        kept = bisect.bisect_left(step_times, following)
        end = max(start["time"], step_times[kept - 1] if kept else 0)
        yield Stint(start["time"], end, start["step"], start["workers"])


def read_samples(run: RunFolder) -> dict[str, str]:
    """The start of a row of each source. None of them if the shards have been left behind."""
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
                row = source.train_row(0, recipe.seed)
            ids = [token for one in reader.read_row(row).sequences for token in one.ids.tolist()][
                :_SAMPLE_TOKENS
            ]
            samples[name] = reference(corpus.tokenizer, run.tokens_folder).decode(ids)
    return samples
