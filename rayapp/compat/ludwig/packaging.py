"""`export_mlflow`. The folder is plain files, so MLflow is not needed for writing it."""

import platform
import re
import shutil
from argparse import Namespace
from importlib import metadata
from pathlib import Path

import rayapp
from rayapp import storage
from rayapp.errors import UserError
from rayapp.recipe.loading import dump_yaml
from rayapp.tabular.console import Console
from rayapp.tabular.model_folder import ModelFolder

_LOADER = "rayapp.compat.ludwig.serving"
_NOT_FOR_SERVING = ("ray", "optuna", "matplotlib", "typer", "gigatoken", "fastokens")


def export_mlflow(options: Namespace, console: Console) -> None:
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
