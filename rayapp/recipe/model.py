"""The `tokenizer` and `model` sections."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from rayapp.recipe.section import Beta, Paths, Section

DEFAULT_VOCAB_SIZE = 4096
MIN_VOCAB_SIZE = 257  # Every byte, and the end of a text.
NULL_TOKENIZER = "null:"


class TokenizerTraining(Section):
    vocab_size: Annotated[int, Field(ge=MIN_VOCAB_SIZE, le=1_000_000)] = DEFAULT_VOCAB_SIZE
    """The most tokens that it may have."""


class TrainedTokenizer(Section):
    train: TokenizerTraining
    """Train a byte-level BPE tokenizer on the sources."""


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    """The inner size of each adapter."""
    alpha: PositiveFloat = 32.0
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: Beta = 0.0
    """Dropout on an adapter's input, in pretraining and SFT."""
    targets: Paths = []
    """The ends of the adapted layers' names, such as `[q_proj, v_proj]`. Default: every linear layer and expert."""
    embeddings: bool = False
    """Also train the embeddings and the output layer, whole. Not for objectives with a reference model."""
    experts: Literal["auto", True, False] = "auto"
    """Whether stacked experts get adapters. `auto` is `true`, unless the run began without."""
