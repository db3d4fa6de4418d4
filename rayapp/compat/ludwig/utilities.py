"""The small verbs: `init_config`, `render_config`, `synthesize_dataset`, `collect_summary`, `export_mlflow`."""

import platform
import re
import shutil
from argparse import Namespace
from importlib import metadata
from pathlib import Path
from typing import Any

import rayapp
from rayapp import storage
from rayapp.compat.ludwig import settings
from rayapp.errors import UserError
from rayapp.imports import quick_imports
from rayapp.recipe.loading import dump_yaml
from rayapp.reporting.text import printable
from rayapp.tabular.config.schema import read_config
from rayapp.tabular.console import Console
from rayapp.tabular.data.sheet import read_sheet
from rayapp.tabular.model_folder import ModelFolder
from rayapp.tabular.synthesis import read_columns, write_random_table
from rayapp.tabular.type_inference import infer_config

_LOADER = "rayapp.compat.ludwig.serving"
_NOT_FOR_SERVING = ("ray", "optuna", "matplotlib", "typer", "gigatoken", "fastokens")


def init_config(options: Namespace, console: Console) -> None:
    sheet = read_sheet(options.dataset, options.data_format, None, options.header)
    _write_yaml(infer_config(sheet, options.target, bool(options.header), console.warn), options.output)


def render_config(options: Namespace, console: Console) -> None:
    config = read_config(settings.config_content(options))
    console.warn_of_ignored_keys(config)
    _write_yaml(config.plain(), options.output)


def synthesize_dataset(options: Namespace, console: Console) -> None:
    output = storage.lasting(options.output_path)
    write_random_table(read_columns(options.features), options.dataset_size, output)
    console.note(f"Wrote {options.dataset_size:,} rows to {output}")


def collect_summary(options: Namespace, console: Console) -> None:
    if bool(options.model_path) == bool(options.pretrained_model):
        raise UserError("Give either --model_path FOLDER or --pretrained_model NAME.")
    folder = options.model_path and ModelFolder.find(options.model_path)
    with quick_imports():
        from rayapp.tabular.model.summary import pretrained_parameter_names, summarise_saved
    if folder:
        structure, names = summarise_saved(folder)
        print(printable(structure), end="\n\n")
    else:
        names = pretrained_parameter_names(options.pretrained_model)
    print(printable("\n".join(names)))


def _write_yaml(content: dict[str, Any], output: str | None) -> None:
    if output:
        storage.write_bytes(storage.lasting(output), dump_yaml(content).encode())
    else:
        print(dump_yaml(content), end="")


def export_mlflow(options: Namespace, console: Console) -> None:
    """The folder is plain files, so MLflow is not needed for writing it."""
    folder, output = ModelFolder.find(options.model_path), storage.lasting(options.output_path)
    if storage.exists(output):
        raise UserError(f"{options.output_path} exists. Choose another --output_path.")
    if storage.join(output, "").startswith(storage.join(folder.uri, "")):
        raise UserError(f"{options.output_path} is inside the model that is to be copied. Choose another.")
    if not (folder.has_weights() or getattr(folder.config().trainer, "type", None) == "none"):
        raise UserError(f"{options.model_path} has no weights: its training has not ended.")
    flavor = {
        "loader_module": _LOADER,
        "data": "model",
        "code": "code",
        "env": "conda.yaml",
        "python_version": platform.python_version(),
    }
    requirements = _requirements()
    environment = {
        "name": "rayapp",
        "channels": ["conda-forge"],
        "dependencies": [f"python={platform.python_version()}", "pip", {"pip": requirements}],
    }
    with storage.model_folder(output, overwrite=False) as staged:
        storage.download_folder(folder.uri, staged / "model")
        # rayapp is on no package index, so the environment could not install it by name.
        code, caches = Path(rayapp.__file__).parent, shutil.ignore_patterns("__pycache__")
        shutil.copytree(code, staged / "code" / "rayapp", ignore=caches)
        (staged / "conda.yaml").write_text(dump_yaml(environment), "utf-8")
        (staged / "requirements.txt").write_text("\n".join([*requirements, ""]), "utf-8")
        (staged / "MLmodel").write_text(dump_yaml({"flavors": {"python_function": flavor}}), "utf-8")
    console.note(f"Wrote {output}")


def _requirements() -> list[str]:
    required = [one for one in metadata.requires("rayapp") or () if "extra ==" not in one]
    names = [name for one in required if (name := re.split(r"[^\w.-]", one)[0]) not in _NOT_FOR_SERVING]
    return ["mlflow", *(f"{name}=={metadata.version(name).partition('+')[0]}" for name in names)]
