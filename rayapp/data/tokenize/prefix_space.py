"""Encode text that continues other text, with tokenizers that put a space mark before every text."""

from typing import Any

import numpy as np

from rayapp.data.tokenize.encoders import Encode, Encoded, Reference, read_definition, reference
from rayapp.data.tokenize.tokenizer import StoredTokenizer


def without_prefix_space(tokenizer: StoredTokenizer, tokens_folder: str) -> Encode | None:
    """An encoder that adds no prefix space. None if the tokenizer adds none anyway, or cannot do without it."""
    usual = reference(tokenizer, tokens_folder)
    if not tokenizer.standalone:
        return _after_a_line_break(usual)
    definition = read_definition(tokenizer, tokens_folder)
    steps = {key: _edited(definition[key]) for key in ("normalizer", "pre_tokenizer")}
    if all(step == definition[key] for key, step in steps.items()):
        return None
    unprefixed = Reference(tokenizer, tokens_folder, definition | steps)
    # One that drops spaces and prefixes every word, as T5's does, cannot do without.
    return unprefixed if unprefixed(["a the"]).ids[-1] == usual(["a the"]).ids[-1] else None


def has_prefix_space_after(token: str, usual: Reference, unprefixed: Encode) -> bool:
    """Whether text after this added token gets a prefix space. That differs by tokenizer and by token."""
    return usual.as_spelled(f"{token}the")[len(usual.as_spelled(token)) :] != unprefixed(["the"]).ids.tolist()


def _edited(step: Any) -> Any:
    if isinstance(step, list):
        return [_edited(one) for one in step]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    if step.get("prepend_scheme", "never") != "never":
        return step | {"prepend_scheme": "never", "add_prefix_space": False}
    if step.get("add_prefix_space"):
        return step | {"add_prefix_space": False}
    return {key: _edited(one) for key, one in step.items()}


def _after_a_line_break(usual: Reference) -> Encode | None:
    """For a tokenizer that cannot be edited: let a line break take the mark, and leave its ids out."""
    lead = usual(["\n"]).ids

    def one(text: str) -> np.ndarray:
        ids = usual([f"\n{text}"]).ids
        return ids[len(lead) :] if np.array_equal(ids[: len(lead)], lead) else usual([text]).ids

    def encode(texts: list[str]) -> Encoded:
        each = list(map(one, texts))
        return Encoded(np.concatenate(each), np.array(list(map(len, each)), np.int64))

    return None if np.array_equal(one("the"), usual(["the"]).ids) else encode
