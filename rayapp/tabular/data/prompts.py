"""The rows of an llm as examples for SFT."""

import json
from typing import Any

from rayapp import storage
from rayapp.data.chat.shapes import Raw
from rayapp.tabular.config.schema import Config, LlmConfig
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.data.tokens import pretrained_tokenizer


def side_of(prompt: str, target: str | None) -> Raw:
    """A template's last space goes to the target, since most tokenizers join it to the word after it."""
    bare = prompt.rstrip(" ")
    return Raw(bare, target if target is None or bare == prompt else f" {target}")


def pairs_of(config: Config, rows: Rows) -> tuple[list[str], list[str]]:
    prompts, targets = (rows.columns[feature.name] for feature in config.features)
    return list(prompts), list(targets)


def write_examples(uri: str, config: LlmConfig, rows: Rows, length: int) -> None:
    tokenizer = pretrained_tokenizer(config.base_model)
    with storage.atomic_writer(uri) as file:
        for side in map(side_of, *pairs_of(config, rows)):
            file.write(json.dumps(_within(length, side, tokenizer)._asdict()).encode() + b"\n")


def _within(length: int, side: Raw, tokenizer: Any) -> Raw:
    """A long prompt loses its beginning, as it does when it is answered. SFT would leave the row out."""
    room = length - 1 - tokenizer.num_special_tokens_to_add()
    if len(f"{side.prompt}{side.completion}".encode()) < room:
        return side
    prompt, target = tokenizer(
        list(side),
        add_special_tokens=False,
        return_offsets_mapping=True,
        split_special_tokens=True,
        verbose=False,
    )["offset_mapping"]
    kept = max(room - len(target), 1)
    return side if len(prompt) <= kept else side._replace(prompt=side.prompt[prompt[-kept][0] :])
