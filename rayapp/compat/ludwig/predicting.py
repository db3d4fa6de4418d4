"""`predict` and `evaluate`."""

from argparse import Namespace
from typing import Any

from rayapp import storage
from rayapp.cluster import Pool, connect_pool
from rayapp.compat.ludwig import settings
from rayapp.compat.ludwig.console import Console
from rayapp.compat.ludwig.outputs import write_predictions, write_statistics
from rayapp.recipe.loading import checked, parse_yaml
from rayapp.tabular.config.parts import ignored_keys, mapping
from rayapp.tabular.config.schema import Config, Generation, LlmConfig
from rayapp.tabular.data.columns import columns_needed
from rayapp.tabular.data.labels import warnings_of_table
from rayapp.tabular.data.preparation import to_predict
from rayapp.tabular.data.sheet import read_sheet
from rayapp.tabular.evaluation import predicting
from rayapp.tabular.evaluation.predicting import Predictions, Request
from rayapp.tabular.model_folder import ModelFolder


def predict(options: Namespace, console: Console) -> None:
    output, predictions = storage.lasting(options.output_directory), _run(options, console, targets=False)
    write_predictions(
        predictions.columns,
        output,
        not options.skip_save_predictions,
        not options.skip_save_unprocessed_output,
    )
    console.note(f"Predicted {len(predictions.columns):,} rows. Saved to {output}")


def evaluate(options: Namespace, console: Console) -> None:
    output, predictions = storage.lasting(options.output_directory), _run(options, console, targets=True)
    figures = predictions.statistics(
        ModelFolder.find(options.model_path), not options.skip_collect_overall_stats
    )
    if unscored := len(predictions.columns) - predictions.scored_rows:
        console.warn(
            f"{unscored:,} rows are not scored: each lacks a target, or has a label that the model does not know."
        )
    if not options.skip_collect_predictions:
        write_predictions(predictions.columns, output, True, not options.skip_save_unprocessed_output)
    write_statistics(figures, None if options.skip_save_eval_stats else output, console)
    console.note(f"\nScored {predictions.scored_rows:,} rows. Saved to {output}")


def predicted(request: Request, rows: Any, pool: Pool, console: Console) -> Predictions:
    console.begin("row", len(rows))
    predictions = predicting.predict(request, rows, pool, console.advance)
    console.end()
    return predictions


def _run(options: Namespace, console: Console, targets: bool) -> Predictions:
    folder = ModelFolder.find(options.model_path)
    config = folder.config().model_copy(
        update={"backend": None}
    )  # Where it was trained says nothing of here.
    generation = None if targets else _generation(options, config, console)
    sheet = read_sheet(options.dataset, options.data_format, columns_needed(config), options.header)
    rows = to_predict(sheet, config, folder.metadata(), targets, options.split, folder.seed())
    for warning in warnings_of_table(config, folder.metadata(), rows) if targets else ():
        console.warn(warning)
    request = Request(
        folder, options.batch_size, generation, settings.threads(options), options.gpu_memory_limit
    )
    with connect_pool(
        settings.cluster_settings(options, config, console), settings.is_local(options, config), console.note
    ) as pool:
        return predicted(request, rows, pool, console)


def _generation(options: Namespace, config: Config, console: Console) -> Generation | None:
    if not (options.generation_config and isinstance(config, LlmConfig)):
        return None
    flag = "--generation_config"
    given = mapping(parse_yaml(options.generation_config, flag), flag)
    if keys := list(ignored_keys(checked(Generation, given, flag))):
        console.warn(f"{flag}: these keys are not supported, and have no effect: {', '.join(keys)}.")
    return checked(Generation, config.generation.model_dump() | given, flag)
