"""Tokens that are written as decimal ids, and Megatron's null tokenizer, which reads all text so."""

import re

import numpy as np

from rayapp.data.read.formats import Unreadable

_NO_ID = re.compile(r"[^0-9\s]\S*|[0-9]{10,}", re.ASCII)


def read_ids(vocab_size: int, text: str) -> np.ndarray:
    if found := _NO_ID.search(text):
        raise Unreadable(f"token ids are whole numbers between spaces, and {found[0]!r:.40} is none")
    ids = np.array(text.split(), np.int64)
    if ids.max(initial=0) >= vocab_size:
        raise Unreadable(f"the id {ids.max()} lies outside the tokenizer's {vocab_size:,} tokens")
    return ids
