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
from rayapp.tabular.evaluation import outputs
from rayapp.tabular.evaluation.metrics import Metrics, compute_metrics
from rayapp.tabular.model_folder import ModelFolder

_ROWS_PER_TASK = 8192
_PROMPTS_PER_TASK = 64
_MAX_PROMPTS_PER_BATCH = 16
UNSCORABLE = "each lacks a target, or has a label that the model does not know"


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
    metric_inputs: dict[str, outputs.MetricInputs]
    """Empty without targets."""

    @property
    def scored_rows(self) -> int:
        return len(next(iter(self.metric_inputs.values()))["loss"])

    def statistics(self, folder: ModelFolder, by_class: bool = True) -> Metrics:
        if not self.scored_rows:
            raise UserError(f"No row can be scored: {UNSCORABLE}.")
        features, metadata = folder.config().output_features, folder.metadata()
        metrics = compute_metrics(features, self.metric_inputs)
        for feature in features:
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
    results, done, load = {}, 0, functools.partial(start, request)
    for position, result in pool.map_on_devices(load, tasks, [request.folder.uri]):
        results[position] = result
        advance(done := done + len(result.columns))
    return _joined([results[position] for position in sorted(results)])


def start(request: Request, devices: Devices) -> Callable[[tuple[int, Any]], tuple[int, Predictions]]:
    """Load the model on a worker, and return the function that predicts one task's rows."""
    with quick_imports():
        from rayapp.tabular.model.network import load_network
        from rayapp.training import hardware
    folder, device = request.folder, devices.names[0]
    hardware.claim(device, request.threads or devices.threads, request.gpu_memory_limit, sharded=False)
    config, metadata = folder.config(), folder.metadata()
    if isinstance(config, LlmConfig):
        from rayapp.tabular.evaluation.llm import LlmPredictor

        predict_rows = functools.partial(_predict_with_llm, LlmPredictor(folder, device, request.generation))
    else:
        predict_rows = functools.partial(_predict_with_network, load_network(folder).to(device))

    def run(task: tuple[int, Any]) -> tuple[int, Predictions]:
        position, rows = task
        encoded = rows if isinstance(rows, Rows) else encode(config, metadata, task)
        return position, predict_rows(encoded, request.batch_size)

    return run


def _predict_with_llm(llm: Any, rows: Rows, batch_size: int) -> Predictions:
    batches = rows.chunks(min(batch_size, _MAX_PROMPTS_PER_BATCH))
    return _joined([Predictions(*llm.predict(batch)) for batch in batches])


def _predict_with_network(network: Any, rows: Rows, batch_size: int) -> Predictions:
    decoded = network.predict(rows, batch_size)
    metric_inputs = outputs.collect_metric_inputs(network, rows, decoded)
    return Predictions(outputs.prediction_table(network, decoded), metric_inputs)


def _joined(parts: list[Predictions]) -> Predictions:
    columns = pa.concat_tables(one.columns for one in parts)
    return Predictions(columns, outputs.concat_metric_inputs([one.metric_inputs for one in parts]))
