"""A model and its tokenizer as a folder that transformers loads without rayapp."""

import tempfile
from pathlib import Path
from typing import Any

from rayapp import storage


def export(model: Any, tokenizer_uri: str, uri: str) -> None:
    with tempfile.TemporaryDirectory(prefix="rayapp-") as folder:
        model.save_pretrained(folder)
        for name in storage.list_names(tokenizer_uri):
            if not name.startswith("."):
                Path(folder, name).write_bytes(storage.read_bytes(storage.join(tokenizer_uri, name)))
        storage.upload_folder(folder, uri)
