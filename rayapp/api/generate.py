"""`generate`: continue a text with a trained model."""

import os

from rayapp.data import tokenizer
from rayapp.errors import UserError
from rayapp.imports import quick_imports
from rayapp.runs.folder import locate_model


def generate(
    model: str | os.PathLike[str],
    prompt: str = "",
    *,
    max_new_tokens: int = 100,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> str:
    """The text that follows the prompt. `model` is a run's folder, a model's folder or a hub name.

    A temperature of 0 always takes the likeliest token.
    """
    if not (max_new_tokens >= 1 and temperature >= 0 and 0 < top_p <= 1):
        raise UserError(
            "max_new_tokens must be 1 or more, temperature 0 or more, and top_p above 0 and up to 1."
        )
    location = locate_model(os.fspath(model))
    with quick_imports():
        import torch

        from rayapp.models import build, weights
        from rayapp.models.generate import continue_text
    build.silence_transformers()
    network = weights.load_pretrained(location, trust_remote_code)
    network.to("cuda" if torch.cuda.is_available() else "cpu")
    vocabulary = tokenizer.load_pretrained(location, trust_remote_code)
    return continue_text(network, vocabulary, prompt, max_new_tokens, float(temperature), top_p, seed)
