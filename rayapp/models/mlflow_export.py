"""Wraps a model folder as an MLflow model, without pickles."""

import json
import shutil
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rayapp.data.tokenize.chat_setup import load_encoder
from rayapp.errors import UserError
from rayapp.models import mlflow_model
from rayapp.models.config import context_length, from_pretrained
from rayapp.models.patching import environment_flag
from rayapp.recipe import Model

_MODULE = "rayapp_served"


def save_for_mlflow(model: Path, target: Path, chats: bool) -> None:
    """`chats` is the default for using the chat template. Also writes a file beside `model`."""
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
    with environment_flag("MLFLOW_DISABLE_TELEMETRY"), warnings.catch_warnings():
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
            code_paths=[str(shutil.copyfile(mlflow_model.__file__, model.with_name(f"{_MODULE}.py")))],
            model_config=_stopping_rules(model),
            signature=ModelSignature(texts, texts, ParamSchema(options)),
            pip_requirements=needed + ["compressed-tensors"] * bool(quantized),
        )


def _stopping_rules(model: Path) -> dict[str, Any]:
    """The stop tokens and context length that `rayapp generate` uses and the folder does not state."""
    turn_ends: list[int] = []
    with suppress(UserError):  # transformers may render a template in which we find no replies.
        turn_ends += load_encoder(str(model), trust_remote_code=False).tokenizer.stop_ids
    return {
        "turn_ends": turn_ends,
        "context": context_length(from_pretrained(Model(pretrained=str(model))))[1],
    }
