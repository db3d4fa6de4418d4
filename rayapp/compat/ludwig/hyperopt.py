"""`hyperopt`."""

import math
from argparse import Namespace
from typing import Any

from rayapp import storage
from rayapp.cluster import connect_with
from rayapp.compat.ludwig import data, run_folder, settings
from rayapp.compat.ludwig.console import Console
from rayapp.compat.ludwig.spaces import draw_trials, with_values
from rayapp.compat.ludwig.training import RunStopped, earlier_metadata
from rayapp.compat.ludwig.trials import TableSearch
from rayapp.errors import UserError
from rayapp.pipeline.signals import stop_on_signals
from rayapp.recipe.schema import Cluster as Settings
from rayapp.reporting.text import table
from rayapp.runs.folder import RunFolder
from rayapp.runs.lease import Lease
from rayapp.sweeps.ledger import Trial
from rayapp.sweeps.results import describe
from rayapp.tabular.config.hyperopt import Hyperopt
from rayapp.tabular.config.parts import ignored_keys, unsupported
from rayapp.tabular.config.schema import Config
from rayapp.tabular.data.cache import what_encoding_reads
from rayapp.tabular.data.preparation import Prepared, prepare
from rayapp.tabular.model_folder import ModelFolder
from rayapp.tabular.training.job import TableJob

_SHOWN = 10


def hyperopt(options: Namespace, console: Console) -> None:
    if options.model_resume_path:
        raise UserError("--model_resume_path is not supported for hyperopt.")
    content = settings.config_content(options)
    config = settings.trainable_config(content)
    search, seed, local = _checked_search(config), settings.seed(options), settings.is_local(options, config)
    values = draw_trials(
        search, seed if search.search_alg.random_state_seed is None else search.search_alg.random_state_seed
    )
    _require_effect(content, config, values, console)
    data.sources_of(options)

    folder = RunFolder(storage.join(storage.lasting(options.output_directory), options.experiment_name))
    executor = search.executor
    machines = _machines(settings.cluster_settings(options, config, console), search, local)
    at_once = min(
        len(values),
        executor.max_concurrent_trials if isinstance(executor.max_concurrent_trials, int) else len(values),
    )
    cpus = math.ceil(executor.cpu_resources_per_trial)
    courses = _Courses(options, content, seed, folder, None if local else cpus, console)
    with (
        Lease(folder, console.note),
        connect_with(machines, 1, folder.path("logs"), local, console.note, at_once) as cluster,
    ):
        courses.prepare_first(config, cluster.map)
        trials = TableSearch(search, values, courses.of, machines, console, options.hyperopt_log_verbosity)
        with stop_on_signals(console, trials.interrupted):
            cluster.search(trials, at_once, cpus_each=cpus)
        for model in courses.folders.values():
            run_folder.remove_what_was_skipped(options, model)
        _conclude(options, search, trials, folder, console)


class _Courses:
    """Trials share their encoded data, unless they differ in its preprocessing."""

    def __init__(
        self,
        options: Namespace,
        content: dict[str, Any],
        seed: int,
        folder: RunFolder,
        threads: int | None,
        console: Console,
    ) -> None:
        self._options, self._content, self._seed, self._folder = options, content, seed, folder
        self._threads, self._console = threads, console
        self._loaded = ModelFolder.find(options.model_load_path) if options.model_load_path else None
        if self._loaded and self._loaded.uri.startswith(storage.join(folder.uri, "")):
            raise UserError(
                f"--model_load_path is inside {folder.uri}, whose trials this search replaces. "
                "Choose another --experiment_name."
            )
        self._latest: tuple[Any, Prepared]
        self.folders: dict[str, ModelFolder] = {}

    def prepare_first(self, config: Config, map: Any) -> None:
        metadata = earlier_metadata(self._options, config, self._loaded)
        prepared = data.cached_or_prepared(self._options, config, self._seed, metadata, map, self._console)
        self._latest = what_encoding_reads(config), prepared

    def of(self, trial: Trial) -> TableJob:
        options, config = self._options, settings.trainable_config(with_values(self._content, trial.values))
        if (needs := what_encoding_reads(config)) != self._latest[0]:
            # In this process, since the trials may hold all the cluster's CPUs.
            metadata = earlier_metadata(options, config, self._loaded)
            self._latest = (
                needs,
                prepare(config, data.sources_of(options), self._seed, metadata, map, self._console.warn),
            )
        if trial.name not in self.folders:  # What is there is of an earlier search.
            storage.remove_folder(self._folder.path(trial.name))
            self.folders[trial.name] = ModelFolder(self._folder.path(trial.name, "model"))
        return TableJob(
            config,
            self._latest[1],
            self._seed,
            self.folders[trial.name],
            first_weights=self._loaded,
            checkpoints=not options.skip_save_progress,
            logs=not options.skip_save_log,
            threads=self._threads,
            gpu_memory_limit=options.gpu_memory_limit,
        )


def _checked_search(config: Config) -> Hyperopt:
    if not (search := config.hyperopt) or not search.parameters:
        raise UserError("The config needs a 'hyperopt' section with 'parameters'.")
    for key, value, choices in (
        ("metric", search.metric, config.metrics_of(search.output_feature)),
        ("search_alg.type", search.search_alg.type, ("variant_generator", "random")),
        ("executor.type", search.executor.type, ("ray",)),
        ("executor.scheduler.type", search.executor.scheduler.type, ("fifo", "async_hyperband", "asha")),
        (
            "executor.scheduler.time_attr",
            search.executor.scheduler.time_attr,
            ("training_iteration", "time_total_s"),
        ),
    ):
        if value not in choices:
            raise unsupported(f"hyperopt.{key}", value, choices)
    return search


def _require_effect(
    content: dict[str, Any], config: Config, values: list[dict[str, Any]], console: Console
) -> None:
    """Every trial's config is checked before the first one trains."""
    settings.warn_of_ignored_keys(config, console)
    idle = set(values[0])
    for one in values:
        try:
            idle &= set(ignored_keys(settings.trainable_config(with_values(content, one))))
        except UserError as error:
            raise UserError(f"With {describe(one)}: {error}") from None
    if idle:
        console.warn(f"These parameters are not supported, and change no trial: {', '.join(sorted(idle))}.")


def _machines(machines: Settings, search: Hyperopt, local: bool) -> Settings:
    gpus = math.ceil(search.executor.gpu_resources_per_trial)
    if local or machines.accelerator != "auto" or machines.devices:
        return machines
    workers = {"workers": gpus} if gpus > 1 else {}
    return machines.model_copy(update=workers | {"accelerator": "gpu" if gpus else "cpu"})


def _conclude(
    options: Namespace, search: Hyperopt, trials: TableSearch, folder: RunFolder, console: Console
) -> None:
    ranked = trials.ranked()
    if ranked and not options.skip_save_hyperopt_statistics:
        results = [trials.results[name] for name in ranked]
        statistics = {"hyperopt_config": search.model_dump(mode="json"), "hyperopt_results": results}
        storage.write_json(folder.path("hyperopt_statistics.json"), statistics, indent=2)
    if trials.interrupted.is_set():
        raise RunStopped(0, f"Stopped, with the results of {len(ranked)} trials.")
    if not ranked:
        failed = next((trial for trial in trials.trials.values() if trial.reason), None)
        cause = (
            f"With {describe(failed.values)}: {failed.reason}"
            if failed
            else "Raise hyperopt.executor.time_budget_s."
        )
        raise UserError(f"No trial has a score. {cause}")
    if trials.halted:
        console.warn(
            f"hyperopt.executor.time_budget_s ran out. {len(ranked)} of {len(trials.trials)} trials have a score."
        )
    if options.hyperopt_log_verbosity:
        rows = [
            [name, f"{trials.results[name]['metric_score']:.4f}", describe(trials.trials[name].values)]
            for name in ranked[:_SHOWN]
        ]
        console.note("\n" + table(["trial", search.metric, "parameters"], rows))
    console.note(
        f"\nSaved to {folder.uri}" + f". The best model is {ranked[0]}/model" * (not options.skip_save_model)
    )
