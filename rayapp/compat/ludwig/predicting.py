"""`predict` and `evaluate`."""

from argparse import Namespace
from typing import Any

from rayapp import storage
from rayapp.cluster import Pool, connect
from rayapp.compat.ludwig import settings
from rayapp.compat.ludwig.outputs import write_predictions, write_statistics
from rayapp.recipe.loading import checked, parse_yaml
from rayapp.tabular.config.schema import Config, Generation, LlmConfig
from rayapp.tabular.config.section import mapping
from rayapp.tabular.console import Console
from rayapp.tabular.data.columns import columns_needed
from rayapp.tabular.data.labels import table_label_warnings
from rayapp.tabular.data.preparation import table_to_predict
from rayapp.tabular.data.sheet import read_sheet
from rayapp.tabular.evaluation import predicting
from rayapp.tabular.evaluation.predicting import Predictions, Request
from rayapp.tabular.model_folder import ModelFolder


def predict(options: Namespace, console: Console) -> None:
    output, folder = storage.lasting(options.output_directory), ModelFolder.find(options.model_path)
    predictions = _predict_dataset(options, folder, console, targets=False)
    write_predictions(options, predictions.columns, output)
    console.note(f"Predicted {len(predictions.columns):,} rows. Saved to {output}")


def evaluate(options: Namespace, console: Console) -> None:
    output, folder = storage.lasting(options.output_directory), ModelFolder.find(options.model_path)
    predictions = _predict_dataset(options, folder, console, targets=True)
    metrics = predictions.statistics(folder, not options.skip_collect_overall_stats)
    if unscored := len(predictions.columns) - predictions.scored_rows:
        console.warn(f"{unscored:,} rows are not scored: {predicting.UNSCORABLE}.")
    if not options.skip_collect_predictions:
        write_predictions(options, predictions.columns, output)
    write_statistics(options, metrics, output, console)
    console.note(f"\nScored {predictions.scored_rows:,} rows. Saved to {output}")


def predict_with_progress(request: Request, rows: Any, pool: Pool, console: Console) -> Predictions:
    console.begin("row", len(rows))
    predictions = predicting.predict(request, rows, pool, console.advance)
    console.end()
    return predictions


def _predict_dataset(options: Namespace, folder: ModelFolder, console: Console, targets: bool) -> Predictions:
    config = folder.config().model_copy(update={"backend": None})  # That section was for training.
    generation = None if targets else _generation(options, config, console)
    sheet = read_sheet(options.dataset, options.data_format, columns_needed(config), options.header)
    rows = table_to_predict(sheet, config, folder.metadata(), targets, options.split, folder.seed())
    for warning in table_label_warnings(config, folder.metadata(), rows) if targets else ():
        console.warn(warning)
    request = Request(folder, options.batch_size, generation, options.threads, options.gpu_memory_limit)
    machines = settings.cluster_settings(options, config, console)
    with connect(None, settings.is_local(options, config), console.note, machines, runs=1) as pool:
        return predict_with_progress(request, rows, pool, console)


def _generation(options: Namespace, config: Config, console: Console) -> Generation | None:
    if not (options.generation_config and isinstance(config, LlmConfig)):
        return None
    flag = "--generation_config"
    given = mapping(parse_yaml(options.generation_config, flag), flag)
    console.warn_of_ignored_keys(checked(Generation, given, flag), f"{flag}: these keys")
    return checked(Generation, config.generation.model_dump() | given, flag)
