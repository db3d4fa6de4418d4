"""The `tokenizer` and `model` sections."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, field_validator

from rayapp.recipe.section import NULL_IS_EMPTY, Beta, Paths, Section, Text, names_or_pattern, switchable

DEFAULT_VOCAB_SIZE = 4096
MIN_VOCAB_SIZE = 257  # Every byte, and the end of a text.
NULL_TOKENIZER = "null:"
OWN_ATTENTIONS = ("auto", "segments")
TORCH_ATTENTIONS = ("sdpa", "eager", "flex_attention")
ATTENTIONS = (*OWN_ATTENTIONS, *TORCH_ATTENTIONS, *(f"flash_attention_{n}" for n in (2, 3, 4)))
_DECIDES_WEIGHTS = re.compile(
    r"model_type|architectures|auto_map|quantization_config|num_labels|id2label|label2id|tie_word_embeddings"
    r"|hidden_size|n_embd|d_model|\w*intermediate_size|(num|n)_(hidden_)?layers?|\w*vocab_size\w*"
    r"|(\w+_)?heads?(_\w+)?|multi_query|new_decoder_architecture|rope_interleaved?"
)


def decides_weights(key: str) -> bool:
    """Whether a key of a Hugging Face config is known to decide the weights' shapes, or how they are read.

    The number of heads changes no shape and still spoils every weight. For other keys, building the model tells.
    """
    return bool(_DECIDES_WEIGHTS.fullmatch(key))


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


class Model(Section):
    pretrained: Text | None = None
    """The model to start from: a hub name, a folder, a finished run, `RUN@STEP` or an adapter."""
    architecture: dict[str, Any] | None = None
    """In place of `pretrained`, a Hugging Face config with a `model_type`, to train from scratch."""
    config: Annotated[dict[Text, Any], NULL_IS_EMPTY] = {}
    """Keys of the model's Hugging Face config to change, such as `rope_theta`. No weight's shape may change."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model or tokenizer, and kernels from the hub."""
    lora: Annotated[Lora | None, switchable(Lora)] = None
    """Train LoRA adapters on a pretrained model. `true` takes the defaults."""
    quantization: Literal["nf4", "int8"] | None = None
    """Hold the frozen linear layers of a LoRA run in 4 or 8 bits (QLoRA). The export merges into the original weights."""
    initial_weights: Text | None = None
    """A stored model that an `architecture` starts from, even with another vocabulary."""
    position_embeddings: bool = True
    """`false` trains a `gpt2` architecture without position embeddings."""
    attention: Annotated[Text, names_or_pattern(ATTENTIONS, "/")] = "auto"
    """The attention kernel: rayapp's `segments`, one of transformers', or one on the hub."""
    loader: Literal["auto", "causal_lm"] = "auto"
    """`causal_lm` loads a model with a vision tower through `AutoModelForCausalLM`."""

    @field_validator("attention")
    @classmethod
    def _known_attention(cls, name: str) -> str:
        if name not in ATTENTIONS and "/" not in name:
            raise ValueError(f"must be one of {', '.join(ATTENTIONS)}, or a kernel on the hub, not {name!r}.")
        return name

    def _conflicts(self) -> Iterator[str]:
        if (self.pretrained is None) == (self.architecture is None):
            yield "give either 'pretrained' (a hub name or folder) or 'architecture' (a config)."
        if self.architecture is not None and not isinstance(self.architecture.get("model_type"), str):
            yield "'architecture' needs a 'model_type', such as llama or gpt2."
        if "/" in self.attention and not self.trust_remote_code:
            yield f"the kernel {self.attention} is code from the hub, which needs 'trust_remote_code'."
        if self.lora and self.architecture:
            yield "'lora' adapts a 'pretrained' model, and would leave random weights frozen."
        if self.quantization and not self.lora:
            yield "'quantization' is for the frozen base of a LoRA run. Set model.lora=true, or see 'quantize' for a trained model."
        if self.initial_weights and self.pretrained:
            yield "'initial_weights' are for an 'architecture'. A 'pretrained' model has its own."
        if not self.position_embeddings and (self.architecture or {}).get("model_type") != "gpt2":
            yield "'position_embeddings' can be false only for an 'architecture' of the type gpt2."
