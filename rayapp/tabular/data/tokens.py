"""Splits cells into tokens, by a simple rule or with a pretrained tokenizer."""

import functools
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from rayapp.data.chat.turns import RawText
from rayapp.data.tokenize.tokenizer import load_pretrained
from rayapp.tabular.config.features import UNKNOWN

SPECIAL_TOKENS = ["<EOS>", "<SOS>", "<PAD>", UNKNOWN]
END, START, PAD, UNK = range(4)

_SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "space": str.split,
    "space_punct": re.compile(r"\w+|[^\w\s]").findall,
    "characters": list,
    "comma": lambda text: [part.strip() for part in text.split(",") if part.strip()],
    "underscore": lambda text: [part.strip() for part in text.split("_") if part.strip()],
}


def tokenize(cells: list[str | None], feature: Any) -> list[list[str]]:
    """Split each cell into tokens. A category or binary label is one token."""
    settings = feature.preprocessing
    split = _SPLITTERS[settings.tokenizer] if hasattr(settings, "tokenizer") else lambda text: [text]
    lower = getattr(settings, "lowercase", False)
    # macOS writes an accent after its letter, where it would end a word.
    texts = (cell and unicodedata.normalize("NFC", cell) for cell in cells)
    return [
        [] if text is None else [text] if text == UNKNOWN else split(text.lower() if lower else text)
        for text in texts
    ]


@functools.lru_cache(maxsize=8)
def pretrained_tokenizer(name: str) -> Any:
    return load_pretrained(name, trust_remote_code=False)


def pretrained_ids(cells: list[str | None], feature: Any, name: str, limit: int | None) -> list[list[int]]:
    """The ids of each cell, at least one. Text that spells a special token stays text."""
    tokenizer = pretrained_tokenizer(name)
    texts = ["" if cell in (None, UNKNOWN) else str(cell) for cell in cells]
    texts = [text.lower() for text in texts] if getattr(feature.preprocessing, "lowercase", False) else texts
    encoded = tokenizer(
        texts, truncation=bool(limit), max_length=limit, split_special_tokens=True, verbose=False
    )
    return [ids or [tokenizer.eos_token_id or 0] for ids in encoded["input_ids"]]


def sft_example(prompt: str, target: str | None) -> RawText:
    """A template's last space goes to the target, since most tokenizers join it to the word after it."""
    bare = prompt.rstrip(" ")
    return RawText(bare, target if target is None or bare == prompt else f" {target}")
