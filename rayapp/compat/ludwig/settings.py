"""From the flags to a config, and to the machines that it runs on."""

import copy
from argparse import Namespace
from typing import Any

from rayapp import storage
from rayapp.cluster.devices import visible_gpus
from rayapp.compat.ludwig.console import Console
from rayapp.errors import UserError
from rayapp.recipe.loading import load_section, parse_yaml, read_yaml
from rayapp.recipe.schema import Cluster as Settings
from rayapp.runs.folder import locate_model
from rayapp.tabular.config.parts import ignored_keys
from rayapp.tabular.config.schema import Config, LlmConfig, read_config
from rayapp.tabular.model_folder import ModelFolder

_DEFAULT_SEED = 42
_KEYS = "'input_features' and 'output_features'"
_KEYS_NAMED = 12


def config_content(options: Namespace) -> dict[str, Any]:
    if (options.config is None) == (options.config_str is None):
        flag = "--preprocessing_config" if options.verb == "preprocess" else "--config"
        raise UserError(f"Give either {flag} FILE or {flag}_str YAML.")
    if options.config is not None:
        return read_yaml(options.config, "config", _KEYS)
    if not isinstance(content := parse_yaml(options.config_str, "--config_str"), dict):
        raise UserError(f"--config_str: a config is a YAML mapping with at least {_KEYS}.")
    return content


def trainable_config(content: dict[str, Any]) -> Config:
    """With the folders of pretrained models as absolute paths, for other processes and for later commands."""
    config = read_config(content)
    config.require_trainable()
    if isinstance(config, LlmConfig):
        return config.model_copy(update={"base_model": locate_model(config.base_model)})
    inputs = copy.copy(config.input_features)
    for number, feature in enumerate(inputs):
        if name := config.tokenizer_of(feature):
            encoder = feature.encoder.model_copy(update={"pretrained_model_name_or_path": locate_model(name)})
            inputs[number] = feature.model_copy(update={"encoder": encoder})
    return config.model_copy(update={"input_features": inputs})


def warn_of_ignored_keys(config: Config, console: Console) -> None:
    if keys := list(dict.fromkeys(ignored_keys(config))):
        more = f" and {len(keys) - _KEYS_NAMED} more" * (len(keys) > _KEYS_NAMED)
        console.warn(
            f"These keys are not supported, and have no effect: {', '.join(keys[:_KEYS_NAMED])}{more}."
        )


def is_local(options: Namespace, config: Config) -> bool:
    return (options.backend or (config.backend.type if config.backend else "local")) == "local"


def seed(options: Namespace, resumed: ModelFolder | None = None) -> int:
    if options.random_seed is not None:
        return options.random_seed
    return resumed.seed() if resumed else _DEFAULT_SEED


def threads(options: Namespace) -> int | None:
    return 1 if options.disable_parallel_threads else None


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
    if options.gpu_memory_limit is not None and not 0 < options.gpu_memory_limit <= 1:
        raise UserError(
            f"--gpu_memory_limit is a fraction above 0 and up to 1, not {options.gpu_memory_limit:g}."
        )
    if workers := config.backend and config.backend.trainer:
        settings |= {"workers": workers.num_workers} if workers.num_workers else {}
        if workers.use_gpu is not None and not (gpus or is_local(options, config)):
            settings["accelerator"] = "gpu" if workers.use_gpu else "cpu"
    return load_section(Settings, settings | {"gpu_memory_limit": options.gpu_memory_limit}, "--gpus")


def write_yaml(text: str, output: str | None) -> None:
    if output:
        storage.write_bytes(storage.lasting(output), text.encode())
    else:
        print(text, end="")
