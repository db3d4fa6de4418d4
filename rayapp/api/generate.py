"""`generate`: continue a text, or chat, with a trained model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from rayapp.pipeline.generate import Writer


def generate(
    model: str | os.PathLike[str],
    prompt: str | Sequence[Mapping[str, Any]] = "",
    *,
    max_new_tokens: int = 100,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    trust_remote_code: bool = False,
    chat: bool | None = None,
    system: str | None = None,
    stop: str | Sequence[str] = (),
) -> str:
    """Return the text that follows the prompt. `model` is a run, `RUN@STEP`, a model's folder or a hub name.

    A model with a chat template replies to the prompt, which may be a list of messages, unless `chat` is
    False or it is a run of pretraining. A temperature of 0 always takes the likeliest token.
    """
    chat = True if chat is None and not isinstance(prompt, str) else chat
    writer = Writer(model, max_new_tokens, temperature, top_p, seed, trust_remote_code, chat, system, stop)
    return writer.write(prompt)
