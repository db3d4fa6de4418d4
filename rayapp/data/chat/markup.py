"""Signs that a text has been through a chat template already."""

import re

from rayapp.data.chat.template import any_of
from rayapp.data.tokenize.tokenizer import StoredTokenizer

_TURN_MARKERS = (
    *(
        "<|im_start|>",
        "<|start_header_id|>",
        "<|header_start|>",
        "<|start_of_role|>",
        "<start_of_turn>",
        "<|turn>",
    ),
    *("[INST]", "[/INST]", "<|user|>", "<|assistant|>", "<|message|>", "<|START_OF_TURN_TOKEN|>"),
    *(f"<\N{FULLWIDTH VERTICAL LINE}{role}\N{FULLWIDTH VERTICAL LINE}>" for role in ("User", "Assistant")),
)


def turn_markers(tokenizer: StoredTokenizer, special: dict[int, str], chat: str) -> re.Pattern[str]:
    """Those of well-known templates, and the special tokens in a `chat` that the tokenizer's own has rendered.

    Not those in data.special_tokens, which are meant to be there.
    """
    around_any_text = {tokenizer.end_id, tokenizer.bos_id}
    own = (one for number, one in special.items() if number not in around_any_text and one in chat)
    markers = {*_TURN_MARKERS, *(one for one in own if "think" not in one.lower())}
    return any_of(markers.difference(tokenizer.special_tokens))
