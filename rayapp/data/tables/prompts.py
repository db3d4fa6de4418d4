"""The rows of an llm as examples for SFT."""

import json

from rayapp import storage
from rayapp.data.chat.shapes import Raw
from rayapp.data.tables.rows import Rows
from rayapp.recipe.tables.config import Config


def side_of(prompt: str, target: str | None) -> Raw:
    """A template's last space goes to the target, since most tokenizers join it to the word after it."""
    bare = prompt.rstrip(" ")
    return Raw(bare, target if target is None or bare == prompt else f" {target}")


def pairs_of(config: Config, rows: Rows) -> tuple[list[str], list[str]]:
    prompts, targets = (rows.columns[feature.name] for feature in config.features)
    return list(prompts), list(targets)


def write_examples(uri: str, config: Config, rows: Rows) -> None:
    with storage.atomic_writer(uri) as file:
        for side in map(side_of, *pairs_of(config, rows)):
            file.write(json.dumps(side._asdict()).encode() + b"\n")
