"""A model's folder as one that MLflow serves, with no pickle in it."""

import json
import os
import shutil
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rayapp.data.chat.setup import load_encoder
from rayapp.errors import UserError
from rayapp.models import served
from rayapp.models.config import context_length, from_pretrained
from rayapp.recipe import Model

_MODULE = "rayapp_served"


def save_for_mlflow(model: Path, target: Path, chats: bool) -> None:
    """`chats` is whether a template, if the model has one, is used by default. Writes beside `model` too."""
    config = json.loads((model / "config.json").read_bytes())
    quantized = config.get("quantization_config")
    if any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        raise UserError("MLflow's format serves text, and a reward model writes none.")
    experts = quantized and any(value and key.endswith("_experts") for key, value in config.items())
    if experts or "Conv1D" in json.dumps(quantized) or "auto_map" in config:
        raise UserError(
            "MLflow's format is for models that transformers loads as they are, which this one is not."
        )
    needed = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    with patch.dict(os.environ, {"MLFLOW_DISABLE_TELEMETRY": "true"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        import mlflow.pyfunc
        from mlflow.models import ModelSignature
        from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

        options = [
            ParamSpec("max_new_tokens", "long", 100),
            ParamSpec("temperature", "double", 0.0),
            ParamSpec("chat", "boolean", chats),
        ]
        texts = Schema([ColSpec("string")])
        mlflow.pyfunc.save_model(
            str(target),
            loader_module=_MODULE,
            data_path=str(model),
            code_paths=[str(shutil.copyfile(served.__file__, model.with_name(f"{_MODULE}.py")))],
            model_config=_limits(model),
            signature=ModelSignature(texts, texts, ParamSchema(options)),
            pip_requirements=needed + ["compressed-tensors"] * bool(quantized),
        )


def _limits(model: Path) -> dict[str, Any]:
    """Where `rayapp generate` stops, as far as the folder does not say."""
    turn_ends: list[int] = []
    with suppress(UserError):  # transformers may render a template in which we find no replies.
        turn_ends += load_encoder(str(model), trust_remote_code=False).tokenizer.stop_ids
    return {
        "turn_ends": turn_ends,
        "context": context_length(from_pretrained(Model(pretrained=str(model))))[1],
    }
