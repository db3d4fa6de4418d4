"""How much memory training a model takes, estimated from its shapes alone."""

from dataclasses import dataclass, replace
from typing import Any

from rayapp.models.build import blocks, hidden_matrices
from rayapp.recipe import Recipe

_RUNTIME_BYTES = 1 << 30
# Larger micro-batches than these run no faster.
_ENOUGH_TOKENS = {"cpu": 2048, "cuda": 65536}


@dataclass(frozen=True)
class Footprint:
    parameters: int
    checkpoint_bytes: int
    fixed_bytes: int
    """Weights, gradients, optimizer state and the process itself."""
    bytes_per_row: int
    tokens_per_row: int

    @classmethod
    def of(cls, model: Any, recipe: Recipe, bfloat16: bool) -> "Footprint":
        """`model` may be on the meta device."""
        parameters = sum(weight.numel() for weight in model.parameters())
        matrices = hidden_matrices(model)
        one_moment = sum(weight.numel() for weight in matrices) if recipe.train.optimizer == "muon" else 0
        head_gradient = 4 * model.get_input_embeddings().weight.numel()
        checkpoint = 12 * parameters - 4 * one_moment
        fixed = checkpoint + (6 if bfloat16 else 4) * parameters + head_gradient + _RUNTIME_BYTES
        # For the backward pass, a token keeps about two copies of each linear map's input and output.
        values = 2 * sum(sum(weight.shape[-2:]) for weight in matrices)
        if recipe.train.activation_checkpointing and (depth := len(blocks(model))):
            values = values // depth + 2 * depth * model.get_input_embeddings().weight.shape[1]
        length = recipe.data.sequence_length
        return cls(parameters, checkpoint, fixed, values * (3 if bfloat16 else 4) * length, length)

    def with_logits(self, vocab_size: int, chunk_positions: int | None) -> "Footprint":
        """For a chunk of positions at a time or, if None, for all: a few float32 copies of each."""
        if chunk_positions:
            return replace(self, fixed_bytes=self.fixed_bytes + 8 * vocab_size * chunk_positions)
        return replace(self, bytes_per_row=self.bytes_per_row + 20 * vocab_size * self.tokens_per_row)

    def bytes_for(self, rows: int) -> int:
        return self.fixed_bytes + rows * self.bytes_per_row

    def micro_batch_rows(self, recipe: Recipe, workers: int, device_type: str, memory: int) -> int:
        """From the device's total memory, not its free memory, so that a rerun chooses the same."""
        share = -(-recipe.train.batch_size // workers)
        if recipe.train.micro_batch_size != "auto":
            return min(share, recipe.train.micro_batch_size)
        fitting = (int(0.85 * memory) - self.fixed_bytes) // max(1, self.bytes_per_row)
        most = max(1, min(fitting, _ENOUGH_TOKENS[device_type] // self.tokens_per_row))
        passes = -(-share // most)
        return -(-share // passes)
