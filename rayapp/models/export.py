"""A model and its tokenizer as a folder that transformers loads without rayapp."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from rayapp import storage
from rayapp.data.tokenizer import TEMPLATE_FILE, StoredTokenizer
from rayapp.models.build import stop_ids
from rayapp.models.config import is_reward_model
from rayapp.models.weights import stored_weights
from rayapp.recipe import Model

_FILE_SIZE = "5GB"


def export_trained(
    model: Any,
    weights: Iterator[tuple[list[str], Tensor]],
    settings: Model,
    tokenizer: StoredTokenizer,
    tokens_folder: str,
    uri: str,
    adapter_uri: str | None = None,
) -> None:
    """With any adapter merged in."""
    if not (settings.lora and settings.pretrained):
        export(model, weights, tokenizer, tokens_folder, uri)
        return
    from rayapp.models.lora import Merger

    merger = Merger(model, stored_weights(settings.pretrained, settings.trust_remote_code, model.config))
    export(model, merger.merged(weights), tokenizer, tokens_folder, uri)
    if adapter_uri:
        merger.save_adapter(settings.pretrained, adapter_uri)


def export(
    model: Any,
    weights: Iterator[tuple[list[str], Tensor]],
    tokenizer: StoredTokenizer,
    tokens_folder: str,
    uri: str,
) -> None:
    """`weights` gives each whole weight in turn, in float32, with its names."""
    sharded = type(model.get_input_embeddings().weight.data) is not Tensor
    model.config = getattr(model, "original_config", model.config)
    _set_special_ids(model, tokenizer)
    with tempfile.TemporaryDirectory(prefix="rayapp-") as folder:
        state: dict[str, Tensor] = {}
        for number, (names, weight) in enumerate(weights):
            if sharded:
                weight = _moved_to_disk(weight, Path(folder, "gathered", str(number)))
            state |= dict.fromkeys(names, weight if sharded else weight.cpu())
        model.save_pretrained(folder, state_dict=state, max_shard_size=_FILE_SIZE)
        config = Path(folder, "config.json")  # It has the type of the live weights, which LoRA may halve.
        config.write_text(json.dumps(json.loads(config.read_bytes()) | {"dtype": "float32"}, indent=2) + "\n")
        tokenizer_uri = storage.join(tokens_folder, tokenizer.folder)
        for name in storage.list_names(tokenizer_uri):
            if not name.startswith("."):
                Path(folder, name).write_bytes(storage.read_bytes(storage.join(tokenizer_uri, name)))
        if tokenizer.chat:
            Path(folder, TEMPLATE_FILE).write_bytes(tokenizer.chat.template.encode())
        storage.upload_folder(folder, uri)


def _set_special_ids(model: Any, tokenizer: StoredTokenizer) -> None:
    if is_reward_model(model.config):
        # transformers scores the last token that is not the pad id, and would pass over a final stop token.
        if (text := model.config.get_text_config()).pad_token_id in tokenizer.stop_ids:
            text.pad_token_id = None
    elif tokenizer.chat:
        model.generation_config.eos_token_id = list(stop_ids(model, tokenizer.stop_ids))
        model.generation_config._from_model_config = False  # Or loading would take the config's id instead.


def _moved_to_disk(weight: Tensor, path: Path) -> Tensor:
    """Mapped from a file, as a sharded model may be larger than this worker's memory."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(safetensors.torch.save({"weight": weight.cpu().contiguous()}))
    return safetensors.torch.load_file(path)["weight"]
