"""Translate the flags into a config, data sources, a training job and cluster settings."""

from argparse import Namespace
from typing import Any

from rayapp import storage
from rayapp.cluster import Cluster
from rayapp.cluster.devices import visible_gpus
from rayapp.errors import UserError
from rayapp.pipeline.locating import exported_step
from rayapp.recipe.cluster import Cluster as Settings
from rayapp.recipe.loading import load_section, parse_yaml, read_yaml
from rayapp.runs.model_names import BASES, split_step
from rayapp.tabular.config.schema import Config
from rayapp.tabular.console import Console
from rayapp.tabular.data.columns import Metadata
from rayapp.tabular.data.metadata import require_compatible_metadata
from rayapp.tabular.data.preparation import Sources
from rayapp.tabular.model_folder import ModelFolder
from rayapp.tabular.training.inputs import load_data
from rayapp.tabular.training.job import TableJob

_DEFAULT_SEED = 42
_KEYS = "'input_features' and 'output_features'"
_NAMES_A_MODEL = ("base_model", "pretrained_model_name_or_path")
_DATA_FLAGS = ("dataset", "training_set", "validation_set", "test_set")


def config_content(options: Namespace, default: ModelFolder | None = None) -> dict[str, Any]:
    if default and options.config is None and options.config_str is None:
        return default.stored_config()
    if (options.config is None) == (options.config_str is None):
        flag = "--preprocessing_config" if options.verb == "preprocess" else "--config"
        raise UserError(f"Give either {flag} FILE or {flag}_str YAML.")
    if options.config is not None:
        return read_yaml(options.config, "config", _KEYS)
    if not isinstance(content := parse_yaml(options.config_str, "--config_str"), dict):
        raise UserError(f"--config_str: a config is a YAML mapping with at least {_KEYS}.")
    return content


def with_exported_steps(value: Any, options: Namespace, console: Console, key: str = "") -> Any:
    """A config with a folder for each RUN@STEP. A saved model may need its base long after the step is pruned."""
    if isinstance(value, dict):
        return {name: with_exported_steps(one, options, console, name) for name, one in value.items()}
    if isinstance(value, list):
        return [with_exported_steps(one, options, console, key) for one in value]
    if key in _NAMES_A_MODEL and isinstance(value, str) and split_step(value):
        output = storage.lasting(getattr(options, "output_directory", "results"))
        return exported_step(value, storage.join(output, BASES), console.note)
    return value


def sources(options: Namespace) -> Sources:
    paths = {role: path for role in _DATA_FLAGS if (path := getattr(options, role))}
    if not ({"dataset", "training_set"} & paths.keys()) or ("dataset" in paths and len(paths) > 1):
        raise UserError("Give either --dataset, or --training_set with any --validation_set and --test_set.")
    return Sources(paths, options.data_format, options.header)


def loaded_model(options: Namespace) -> ModelFolder | None:
    return ModelFolder.find(options.model_load_path) if options.model_load_path else None


def metadata(
    options: Namespace, config: Config, loaded: ModelFolder | None = None, resumed: ModelFolder | None = None
) -> Metadata | None:
    """The metadata to encode with, if any is given. Saved weights fit only their own vocabularies."""
    if model := resumed or (None if config.model_type == "llm" else loaded):
        found, origin = model.metadata(), model.uri
    elif origin := options.training_set_metadata:
        if not storage.exists(origin):
            raise UserError(f"--training_set_metadata: there is no file {origin}.")
        found = storage.read_json(origin)
    else:
        return None
    require_compatible_metadata(config, found, origin)
    return found


def table_job(
    options: Namespace,
    config: Config,
    folder: ModelFolder,
    loaded: ModelFolder | None,
    resumed: ModelFolder | None,
    cluster: Cluster,
    console: Console,
) -> TableJob:
    """Load the data that the flags name, and make the job that trains on it."""
    own_seed, known = seed(options, resumed), metadata(options, config, loaded, resumed)
    use_cache = not options.skip_save_processed_input
    return TableJob(
        config,
        load_data(config, sources(options), own_seed, known, cluster.map, console, use_cache),
        own_seed,
        folder,
        initial_weights=loaded,
        saves_checkpoints=not options.skip_save_progress,
        saves_logs=not options.skip_save_log,
        threads=options.threads,
        gpu_memory_limit=options.gpu_memory_limit,
    )


def is_local(options: Namespace, config: Config) -> bool:
    return (options.backend or (config.backend.type if config.backend else "local")) == "local"


def seed(options: Namespace, resumed: ModelFolder | None = None) -> int:
    if options.random_seed is not None:
        return options.random_seed
    return resumed.seed() if resumed else _DEFAULT_SEED


def cluster_settings(options: Namespace, config: Config, console: Console) -> Settings:
    settings: dict[str, Any] = {}
    # On a machine without GPUs, the flags about them change nothing.
    gpus = [one for listed in options.gpus or () for one in listed.split(",") if one]
    if gpus == ["-1"]:
        settings["accelerator"] = "cpu"
    elif gpus and visible_gpus():
        settings["devices"] = gpus
    elif gpus:
        console.warn("--gpus has no effect, since this machine has none.")
    if (limit := options.gpu_memory_limit) is not None and not 0 < limit <= 1:
        raise UserError(f"--gpu_memory_limit is a fraction above 0 and up to 1, not {limit:g}.")
    if workers := config.backend and config.backend.trainer:
        settings |= {"workers": workers.num_workers} if workers.num_workers else {}
        if workers.use_gpu is not None and not (gpus or is_local(options, config)):
            settings["accelerator"] = "gpu" if workers.use_gpu else "cpu"
    return load_section(Settings, settings | {"gpu_memory_limit": limit}, "--gpus")
