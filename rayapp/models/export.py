"""Exporting a trained or loaded model, and any adapter, as folders that load without rayapp."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rayapp import storage
from rayapp.data.adapter_folders import ADAPTER_CONFIG, bases_of, file_of
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError, brief
from rayapp.models.config import from_pretrained
from rayapp.models.pretrained import Note, load_pretrained, stored_weights
from rayapp.models.state import Weights, local, named_weights
from rayapp.models.writer import ModelWriter, require_float16_range
from rayapp.recipe import Model


def export_trained(
    model: Any,
    weights: Weights,
    settings: Model,
    tokenizer: StoredTokenizer,
    tokens_folder: str,
    uri: str,
    adapter_uri: str | None = None,
    dtype: str = "float32",
) -> None:
    """With any adapter merged in, and by itself at `adapter_uri`."""
    base, trust = settings.pretrained, settings.trust_remote_code
    if settings.lora and base:
        from rayapp.models.merging import Merger

        plain = without_adapter(base, trust)
        merger = Merger(model, stored_weights(plain, trust, model.original_config, new_head=True))
        weights = merger.merged(weights)
    with staged(uri) as folder:
        writer = ModelWriter(model, settings, dtype)
        writer.describe(folder, tokenizer, tokens_folder)
        writer.write_weights(weights, folder)
    if settings.lora and base and adapter_uri:
        with staged(adapter_uri) as folder:
            writer.describe(folder, tokenizer, tokens_folder)
            (folder / "config.json").unlink()  # With it, transformers would look for the base here.
            if plain != base:  # peft cannot stack adapters.
                shutil.copytree(plain, folder / "base")
            merger.write_adapter(base if plain == base else storage.join(adapter_uri, "base"), folder)


def rehearse_export(
    model: Any, settings: Model, tokenizer: StoredTokenizer, tokens_folder: str, dtype: str
) -> None:
    """Everything but writing the weights, so that no run trains to its end and then fails."""
    try:
        writer = ModelWriter(model, settings, dtype)
        with tempfile.TemporaryDirectory(prefix="rayapp-") as folder:
            writer.describe(Path(folder), tokenizer, tokens_folder)
            from_pretrained(settings.model_copy(update={"pretrained": folder}))
        writer.require_round_trip()
        for name, weight in model.named_parameters() if dtype == "float16" else ():
            require_float16_range(name, local(weight))
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise UserError(f"model: this {type(model).__name__} could not be exported: {brief(error)}") from None


def write_loaded(model: Any, settings: Model, dtype: str, folder: Path) -> None:
    """Of a model as it was loaded from `settings.pretrained`."""
    writer = ModelWriter(model, settings, dtype)
    writer.describe(folder)
    writer.write_weights(named_weights(model), folder)


def without_adapter(location: str, trust_remote_code: bool, note: Note = lambda _: None) -> str:
    """For an adapter, a folder of this node in which it is merged, so that workers can read their parts of it."""
    if len(chain := [location, *bases_of(location)]) == 1:
        return location
    from filelock import FileLock

    folders = (storage.local_copy(one) for one in chain)
    stamps = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns)
        for folder in filter(os.path.isdir, folders)
        for file in sorted(Path(folder).glob("*.*"))
    ]
    snapshots = [
        file_of(one, name) for one in chain for name in (ADAPTER_CONFIG, "config.json")
    ]  # On the hub.
    merged = Path(storage.cached_files(location, (), [chain, stamps, snapshots]), "merged")
    with FileLock(f"{merged}.lock"):
        if not merged.exists():
            model = load_pretrained(location, trust_remote_code, note=note)
            with storage.model_folder(str(merged), overwrite=False) as folder:
                write_loaded(
                    model, Model(pretrained=location, trust_remote_code=trust_remote_code), "float32", folder
                )
    return str(merged)


@contextmanager
def staged(uri: str) -> Iterator[Path]:
    """A local folder whose files then replace those at `uri`. The system's temporary folder may be too small."""
    beside = Path(uri).parent if storage.is_local(uri) else None
    if beside:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".rayapp-", beside) as folder:
        yield Path(folder)
        # Of an earlier export in more files or in fewer.
        for name in set(storage.list_names(uri)) - set(os.listdir(folder)):
            if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?", name):
                storage.remove(storage.join(uri, name))
        storage.upload_model(folder, uri)
