"""`render_config` and `collect_summary`."""

from argparse import Namespace

from rayapp.compat.ludwig import settings
from rayapp.compat.ludwig.console import Console
from rayapp.errors import UserError
from rayapp.imports import quick_imports
from rayapp.recipe.loading import dump_yaml
from rayapp.reporting.text import printable
from rayapp.tabular.config.schema import read_config
from rayapp.tabular.model_folder import ModelFolder


def render_config(options: Namespace, console: Console) -> None:
    config = read_config(settings.config_content(options))
    settings.warn_of_ignored_keys(config, console)
    settings.write_yaml(dump_yaml(config.plain()), options.output)


def collect_summary(options: Namespace, console: Console) -> None:
    if bool(options.model_path) == bool(options.pretrained_model):
        raise UserError("Give either --model_path FOLDER or --pretrained_model NAME.")
    folder = options.model_path and ModelFolder.find(options.model_path)
    with quick_imports():
        from rayapp.tabular.model.summary import names_of_published, summarise_saved
    if folder:
        structure, names = summarise_saved(folder)
        print(printable(structure), end="\n\n")
    else:
        names = names_of_published(options.pretrained_model)
    print(printable("\n".join(names)))
