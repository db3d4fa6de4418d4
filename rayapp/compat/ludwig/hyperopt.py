"""`hyperopt`: searches for the best settings of a declarative model."""

import math
from argparse import Namespace
from dataclasses import replace

from rayapp import storage
from rayapp.cluster import connect
from rayapp.compat.ludwig import run_folder, settings
from rayapp.compat.ludwig.training import RunStopped
from rayapp.errors import UserError
from rayapp.pipeline.signals import stop_on_signals
from rayapp.reporting.text import table
from rayapp.runs.folder import RunFolder
from rayapp.runs.lease import Lease
from rayapp.sweeps.results import describe
from rayapp.tabular.config.hyperopt import Hyperopt
from rayapp.tabular.config.schema import Config
from rayapp.tabular.console import Console
from rayapp.tabular.data.preparation import Prepared, prepare
from rayapp.tabular.model_folder import ModelFolder
from rayapp.tabular.sweep.search import TableSearch
from rayapp.tabular.sweep.space import TableSpace

_TRIALS_SHOWN = 10


def hyperopt(options: Namespace, console: Console) -> None:
    if options.model_resume_path:
        raise UserError("--model_resume_path is not supported for hyperopt.")
    content = settings.with_exported_steps(settings.config_content(options), options, console)
    space = TableSpace(content, settings.seed(options), console)
    config, executor, sources = space.base, space.settings.executor, settings.sources(options)
    folder = RunFolder(storage.join(storage.lasting(options.output_directory), options.experiment_name))
    loaded = settings.loaded_model(options)
    if loaded and loaded.uri.startswith(storage.join(folder.uri, "")):
        raise UserError(
            f"--model_load_path is inside {folder.uri}, whose trials this search replaces. "
            "Choose another --experiment_name."
        )
    machines, local = settings.cluster_settings(options, config, console), settings.is_local(options, config)
    cpus, gpus = math.ceil(executor.cpu_resources_per_trial), math.ceil(executor.gpu_resources_per_trial)
    if not local and machines.accelerator == "auto" and not machines.devices:
        workers = {"workers": gpus} if gpus > 1 else {}
        machines = machines.model_copy(update=workers | {"accelerator": "gpu" if gpus else "cpu"})
    limit = executor.max_concurrent_trials
    at_once = min(len(space.trials), limit) if isinstance(limit, int) else len(space.trials)

    def prepare_again(changed: Config) -> Prepared:
        """Prepare the data in this process, since the trials may hold all of the cluster's CPUs."""
        metadata = settings.metadata(options, changed, loaded)
        return prepare(changed, sources, base.seed, metadata, map, console.warn)

    with (
        Lease(folder, console.note),
        connect(folder.path("logs"), local, console.note, machines, runs=at_once) as cluster,
    ):
        base = settings.table_job(options, config, ModelFolder(folder.uri), loaded, None, cluster, console)
        base = base if local else replace(base, threads=cpus)
        search = TableSearch(space, base, prepare_again, machines, console, options.hyperopt_log_verbosity)
        with stop_on_signals(console, search.interrupted):
            cluster.search(search, at_once, cpus_each=cpus)
        for model in search.models.values():
            run_folder.remove_skipped_files(options, model)
        _write_results(options, space.settings, search, folder, console)


def _write_results(
    options: Namespace, section: Hyperopt, search: TableSearch, folder: RunFolder, console: Console
) -> None:
    ranked = search.ranked()
    if ranked and not options.skip_save_hyperopt_statistics:
        content = {"hyperopt_config": section.model_dump(mode="json"), "hyperopt_results": [*ranked.values()]}
        storage.write_json(folder.path("hyperopt_statistics.json"), content, indent=2)
    if search.interrupted.is_set():
        raise RunStopped(0, f"Stopped, with the results of {len(ranked)} trials.")
    if not ranked:
        causes = (f"With {describe(one.values)}: {one.reason}" for one in search.trials if one.reason)
        raise UserError(f"No trial has a score. {next(causes, 'Raise hyperopt.executor.time_budget_s.')}")
    if search.out_of_time:
        scored = f"{len(ranked)} of {len(search.trials)} trials have a score"
        console.warn(f"hyperopt.executor.time_budget_s ran out. {scored}.")
    if options.hyperopt_log_verbosity:
        rows = [
            [name, f"{one['metric_score']:.4f}", describe(one["parameters"])] for name, one in ranked.items()
        ]
        console.note("\n" + table(["trial", section.metric, "parameters"], rows[:_TRIALS_SHOWN]))
    best = "" if options.skip_save_model else f". The best model is {next(iter(ranked))}/model"
    console.note(f"\nSaved to {folder.uri}{best}")
