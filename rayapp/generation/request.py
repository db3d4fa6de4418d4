"""What to generate, and how. It imports no torch, so the driver can make requests."""

from typing import NamedTuple

import numpy as np

from rayapp.errors import UserError


class Request(NamedTuple):
    prompt: np.ndarray
    max_new_tokens: int
    seed: int
    """Completions depend on their own prompt and seed, never on the rest of the batch."""
    num_completions: int = 1

    def draws(self) -> np.ndarray:
        """A number in [0, 1) for each token of each completion."""
        return np.random.default_rng(self.seed).random((self.num_completions, self.max_new_tokens))


class Sampling(NamedTuple):
    """How tokens are picked. A model's `generation_config.json` is ignored."""

    stop_ids: tuple[int, ...]
    vocab_size: int | None = None
    """The tokenizer's size. A model's vocabulary may be padded beyond it."""
    temperature: float = 0.0
    """0 is greedy decoding."""
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    num_beams: int = 1
    refuse_nan: bool = False
    """Training leaves it off, because all workers must go on together, and the loss shows a divergence."""


def require_valid_options(max_new_tokens: int, temperature: float, top_p: float) -> None:
    if not (max_new_tokens >= 1 and temperature >= 0 and 0 < top_p <= 1):
        raise UserError(
            "max_new_tokens must be 1 or more, temperature 0 or more, and top_p above 0 and up to 1."
        )
