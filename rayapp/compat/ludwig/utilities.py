"""`init_config`, `render_config`, `synthesize_dataset` and `collect_summary`."""

from argparse import Namespace
from typing import Any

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
