"""Turns the rows of a `model_type: llm` config into prompt and completion examples for SFT."""

import json
from typing import Any

from rayapp import storage
from rayapp.data.chat.turns import RawText
from rayapp.tabular.config.schema import Config, LlmConfig
from rayapp.tabular.data.rows import Rows
from rayapp.tabular.data.tokens import pretrained_tokenizer


def sft_example(prompt: str, target: str | None) -> RawText:
    """A template's last space goes to the target, since most tokenizers join it to the word after it."""
    bare = prompt.rstrip(" ")
    return RawText(bare, target if target is None or bare == prompt else f" {target}")


def prompts_and_targets(config: Config, rows: Rows) -> tuple[list[str], list[str]]:
    prompts, targets = (rows.columns[feature.name] for feature in config.features)
    return list(prompts), list(targets)


def write_examples(uri: str, config: LlmConfig, rows: Rows, length: int) -> None:
    tokenizer = pretrained_tokenizer(config.base_model)
    with storage.atomic_writer(uri) as file:
        for example in map(sft_example, *prompts_and_targets(config, rows)):
            file.write(json.dumps(_truncate(length, example, tokenizer)._asdict()).encode() + b"\n")


def _truncate(length: int, example: RawText, tokenizer: Any) -> RawText:
    """Cut the start of a long prompt, as prediction does. SFT would otherwise leave the row out."""
    budget = length - 1 - tokenizer.num_special_tokens_to_add()
    if len(f"{example.prompt}{example.completion}".encode()) < budget:
        return example
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    prompt, target = tokenizer(list(example), return_offsets_mapping=True, **options)["offset_mapping"]
    kept = max(budget - len(target), 1)
    return example if len(prompt) <= kept else example._replace(prompt=example.prompt[prompt[-kept][0] :])
