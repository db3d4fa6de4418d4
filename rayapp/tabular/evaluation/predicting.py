"""Runs a saved tabular model over rows on any cluster, and scores its predictions."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rayapp.cluster import Devices, Pool
from rayapp.errors import UserError
from rayapp.imports import quick_imports
from rayapp.tabular.config.schema import Generation, LlmConfig
from rayapp.tabular.data.encoding import encode
from rayapp.tabular.data.preparation import chunks_of
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.evaluation.metrics import Metrics, compute_metrics
from rayapp.tabular.evaluation.outputs import MetricInputs, concat_metric_inputs
from rayapp.tabular.model_folder import ModelFolder

_ROWS_PER_TASK = 8192
_PROMPTS_PER_TASK = 64
_MAX_PROMPTS_PER_BATCH = 16


@dataclass(frozen=True)
class Request:
    folder: ModelFolder
    batch_size: int = 128
    generation: Generation | None = None
    threads: int | None = None
    gpu_memory_limit: float | None = None


@dataclass(frozen=True)
class Predictions:
    columns: pa.Table
    metric_inputs: dict[str, MetricInputs]

    @property
    def scored_rows(self) -> int:
        return len(next(iter(self.metric_inputs.values()))["loss"])

    def statistics(self, folder: ModelFolder, by_class: bool = True) -> Metrics:
        if not self.scored_rows:
            raise UserError(
                "No row can be scored: each lacks a target, or has a label that the model does not know."
            )
        outputs, metadata = folder.config().output_features, folder.metadata()
        metrics = compute_metrics(outputs, self.metric_inputs)
        for feature in outputs:
            if by_class and feature.type in ("binary", "category"):
                with quick_imports():  # scikit-learn takes over a second to import.
                    from rayapp.tabular.evaluation.confusion import class_statistics
                name = feature.name
                metrics[name] |= class_statistics(feature, metadata[name], self.metric_inputs[name])
        return metrics


def predict(
    request: Request, rows: Rows | pa.Table, pool: Pool, advance: Callable[[int], None] = lambda rows: None
) -> Predictions:
    """Predict encoded rows, or a table from `table_to_predict`. `advance` is called with the number of rows done."""
    llm = isinstance(request.folder.config(), LlmConfig)
    size = _PROMPTS_PER_TASK if llm else max(_ROWS_PER_TASK // request.batch_size, 1) * request.batch_size
    tasks = list(enumerate(rows.chunks(size)) if isinstance(rows, Rows) else chunks_of(rows, size))
    results, done = {}, 0
    for position, result in pool.map_on_devices(
        functools.partial(start, request), tasks, [request.folder.uri]
    ):
        results[position] = result
        advance(done := done + len(result.columns))
    ordered = [results[position] for position in sorted(results)]
    columns = pa.concat_tables(one.columns for one in ordered)
    return Predictions(columns, concat_metric_inputs([one.metric_inputs for one in ordered]))


def start(request: Request, devices: Devices) -> Callable[[tuple[int, Any]], tuple[int, Any]]:
    """Load the model on a worker, and return the function that predicts one task's rows."""
    with quick_imports():
        from rayapp.tabular.evaluation.predictors import LlmPredictor, NetworkPredictor
        from rayapp.training import hardware
    folder, device = request.folder, devices.names[0]
    hardware.claim(device, request.threads or devices.threads, request.gpu_memory_limit, sharded=False)
    config, metadata = folder.config(), folder.metadata()
    predictor: Any
    if isinstance(config, LlmConfig):
        batch_size = min(request.batch_size, _MAX_PROMPTS_PER_BATCH)
        predictor = LlmPredictor(folder, device, batch_size, request.generation)
    else:
        predictor = NetworkPredictor(folder, device, request.batch_size)

    def run(task: tuple[int, Any]) -> tuple[int, Any]:
        position, rows = task
        return position, predictor(
            rows if isinstance(rows, Rows) else encode(config, metadata, position, rows)
        )

    return run
