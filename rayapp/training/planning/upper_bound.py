"""An upper bound on a model's memory, from the numbers in its config. A run under it needs no trace."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rayapp.models.metadata import stored_config
from rayapp.recipe import Recipe
from rayapp.training.planning.target import Target

# Larger micro-batches than these run no faster.
_ENOUGH_TOKENS = {"cpu": 2048, "cuda": 65536}
# A wide model keeps a CPU busy with fewer tokens still.
_ENOUGH_CPU_BYTES = 2 << 30
# Weights, two moments, gradients and their copies, and a reference.
_BYTES_PER_PARAMETER = 32


@dataclass(frozen=True)
class ModelShape:
    layers: int
    width: int
    inner_width: int
    heads: int
    experts: int
    experts_per_token: int
    state_size: int
    """The state of a state-space layer, or 0."""
    vocab_size: int

    @classmethod
    def of(cls, config: Mapping[str, Any], vocab_size: int) -> "ModelShape | None":
        """Returns None if the config leaves its width or depth to the family's defaults."""
        numbers = {**config, **(config.get("text_config") or {}), **(config.get("ffn_config") or {})}

        def largest(pattern: str, otherwise: int = 0) -> int:
            values = (value for key, value in numbers.items() if re.fullmatch(pattern, key))
            listed = (one for value in values for one in (value if isinstance(value, list) else [value]))
            return max((one for one in listed if type(one) is int and one > 0), default=otherwise)

        layer_types = numbers.get("layer_types") or numbers.get("layers_block_type") or ()
        layers = largest("(num_hidden|num|n|decoder)_layers?") or len(layer_types)
        if not (layers and (width := largest("hidden_size|n_embe?d|d_model"))):
            return None
        heads = largest("(num_attention|num|n|decoder_attention)_heads?", width // 64 + 1)
        return cls(
            layers,
            max(width, heads * largest("head_dim")),
            largest(r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)|n_inner|d_ff", 4 * width),
            heads,
            largest(r"(moe_)?(num|n)_\w*experts", 1),
            largest("num_experts_per_tok|moe_top_?k|top_k_experts", 1),
            largest(r"state_size|\w*d_state|ssm_state_size"),
            max(vocab_size, largest("vocab_size")),
        )

    @property
    def _activations_per_token(self) -> int:
        """The values that a block keeps for the backward pass: about twice each matmul's input and output."""
        return 22 * self.width + 6 * self.inner_width * self.experts_per_token

    def max_bytes(self, recipe: Recipe, rows: int) -> int:
        """Assumes no sharding, no fused kernels and no activation checkpointing."""
        block = self.width * (4 * self.width + 3 * self.inner_width * self.experts)
        parameters = self.layers * block + 2 * self.vocab_size * self.width
        scores, states = 3 * self.heads * recipe.data.sequence_length, 12 * self.width * self.state_size
        values = self.layers * (self._activations_per_token + scores + states) + 4 * self.vocab_size
        return _BYTES_PER_PARAMETER * parameters + 4 * values * rows * recipe.tokens_per_row

    def with_activation_checkpointing(self) -> "ModelShape":
        """A shallower model that keeps as much: one block's activations and gradients, and all inputs."""
        return replace(self, layers=2 + -(-self.layers * self.width // self._activations_per_token))

    def enough_cpu_tokens(self, recipe: Recipe) -> int:
        kept = self.layers * self._activations_per_token
        if recipe.train.activation_checkpointing:
            kept = self._activations_per_token + 2 * self.layers * self.width
        return _ENOUGH_CPU_BYTES // (4 * kept)


def micro_batch_sizes(
    recipe: Recipe, target: Target, shape: ModelShape | None, max_micro_batch: int | None
) -> list[int]:
    """The sizes worth trying, smallest first: the most even one for each number of micro-batches."""
    rows = target.rows(recipe)
    if recipe.train.micro_batch_size != "auto":
        return [min(rows, recipe.train.micro_batch_size)]
    tokens = _ENOUGH_TOKENS[target.device_type]
    if shape and not target.card:
        tokens = min(tokens, shape.enough_cpu_tokens(recipe))
    tokens *= target.layout(recipe).context
    most = max(1, min(rows, tokens // recipe.tokens_per_row, max_micro_batch or rows))
    return sorted({-(-rows // -(-rows // limit)) for limit in range(1, most + 1)})


def bound_fits(recipe: Recipe, target: Target, shape: ModelShape | None, rows: int) -> bool:
    """A teacher counts as if it were trained too."""
    shapes = [shape, *([ModelShape.of(stored_config(name), 0)] if (name := recipe.train.teacher) else [])]
    needed = sum(one.max_bytes(recipe, rows) if one else math.inf for one in shapes)
    return needed <= target.available_bytes(recipe, 0)
