"""Lists the layers and parameter names of a saved model or of a pretrained architecture."""

import importlib.util
import inspect
from pathlib import Path
from typing import Any

import safetensors

from rayapp import storage
from rayapp.errors import UserError
from rayapp.tabular.config.schema import LlmConfig
from rayapp.tabular.model.network import load_network
from rayapp.tabular.model_folder import ModelFolder


def summarise_saved(folder: ModelFolder) -> tuple[str, list[str]]:
    """The model's structure as text, and the names of its parameters as they are saved."""
    if not isinstance(config := folder.config(), LlmConfig):
        network = load_network(folder)
        return str(network), [name for name, _ in network.named_parameters()]
    from rayapp.tabular.model.pretrained import load_llm  # transformers is slow to import.

    model, names = load_llm(folder, config), []
    if config.trainer.type == "none":
        return str(model), [name for name, _ in model.named_parameters()]
    for file in sorted(Path(storage.local_copy(folder.llm_weights)).glob("*.safetensors")):
        with safetensors.safe_open(file, "pt") as weights:
            names += weights.keys()
    return str(model), names


def pretrained_parameter_names(name: str) -> list[str]:
    """The parameter names of a torchvision or Hugging Face model. No weight is downloaded or allocated."""
    from accelerate import init_empty_weights

    from rayapp.tabular.model.pretrained import load_bare_model

    has_torchvision = importlib.util.find_spec("torchvision")
    build = _torchvision_builder(name) if has_torchvision and name.isidentifier() else None
    try:
        with init_empty_weights():
            model = build() if build else load_bare_model(name, with_weights=False)
    except UserError as error:
        if has_torchvision or not name.isidentifier():
            raise
        advice = f"If {name} is an architecture of torchvision, install rayapp with its [vision] extra."
        raise UserError(f"{advice} {error}") from None
    return [name for name, _ in model.named_parameters()]


def _torchvision_builder(name: str) -> Any:
    from torchvision import models

    if name not in models.list_models():
        return None
    builder = models.get_model_builder(name)
    has_backbone = "weights_backbone" in inspect.signature(builder).parameters
    return lambda: builder(weights=None, **({"weights_backbone": None} if has_backbone else {}))
