"""How much memory and arithmetic training a model takes, estimated from its shapes alone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from rayapp.models.build import blocks, create, hidden_matrices
from rayapp.recipe import Model, Recipe

_RUNTIME_BYTES = 1 << 30
# Larger micro-batches than these run no faster.
_ENOUGH_TOKENS = {"cpu": 2048, "cuda": 65536}
# A wide model keeps a CPU busy with fewer tokens still.
_ENOUGH_CPU_BYTES = 2 << 30


@dataclass(frozen=True)
class Footprint:
    parameters: int
    trained: int
    checkpoint_bytes: int
    fixed_bytes: int
    """Weights, gradients, optimizer state and the process itself."""
    bytes_per_row: int
    tokens_per_row: int

    @classmethod
    def of(
        cls, model: Any, recipe: Recipe, bfloat16: bool, device_type: str, workers: int, shards: int
    ) -> "Footprint":
        """`model` may be on the meta device. `shards` of the workers hold one copy of it between them."""
        parameters = _count(model.parameters())
        matrices, train, lora = hidden_matrices(model), recipe.train, recipe.model.lora
        trained = (
            _count(weight for weight in model.parameters() if weight.requires_grad) if lora else parameters
        )
        one_moment = _count(one for one in matrices if one.requires_grad) if train.optimizer == "muon" else 0
        head_gradient = 4 * model.get_input_embeddings().weight.numel()
        checkpoint = 12 * trained - 4 * one_moment
        frozen = (
            (2 if bfloat16 else 4) * (parameters - trained) if lora else 4 * parameters * train.has_reference
        )
        fixed = (
            (checkpoint + frozen + (6 if bfloat16 else 4) * trained) // shards
            + head_gradient
            + _RUNTIME_BYTES
        )
        if shards > 1:  # Two blocks and all that is outside the blocks are whole at once, with gradients.
            sizes = [_count(block.parameters()) for block in blocks(model)]
            fixed += 8 * (parameters - sum(sizes) + 2 * max(sizes, default=0))
        if device_type == "cpu":  # The copy that is being saved.
            fixed += checkpoint // workers
        # For the backward pass, a token keeps about two copies of each linear map's input and output.
        values = 2 * sum(sum(weight.shape[-2:]) for weight in matrices)
        if recipe.train.activation_checkpointing and (depth := len(blocks(model))):
            values = values // depth + 2 * depth * model.get_input_embeddings().weight.shape[1]
        length = recipe.data.sequence_length * (2 if train.objective in ("dpo", "reward") else 1)
        return cls(parameters, trained, checkpoint, fixed, values * (3 if bfloat16 else 4) * length, length)

    def with_logits(self, vocab_size: int, chunk_positions: int | None) -> "Footprint":
        """For a chunk of positions at a time or, if None, for all: a few float32 copies of each."""
        if chunk_positions:
            return replace(self, fixed_bytes=self.fixed_bytes + 8 * vocab_size * chunk_positions)
        return replace(self, bytes_per_row=self.bytes_per_row + 20 * vocab_size * self.tokens_per_row)

    def bytes_for(self, rows: int) -> int:
        return self.fixed_bytes + rows * self.bytes_per_row

    def micro_batch_rows(
        self, recipe: Recipe, workers: int, device_type: str, memory: int, most_rows: int | None = None
    ) -> int:
        """From the device's total memory, not its free memory, so that a rerun chooses the same."""
        share = -(-recipe.train.batch_size // workers)
        share *= recipe.train.grpo.group_size if recipe.train.objective == "grpo" else 1
        if recipe.train.micro_batch_size != "auto":
            return min(share, recipe.train.micro_batch_size)
        room = int(0.85 * memory) - self.fixed_bytes
        room = min(room, _ENOUGH_CPU_BYTES) if device_type == "cpu" else room
        fitting = room // max(1, self.bytes_per_row)
        most = max(1, min(fitting, _ENOUGH_TOKENS[device_type] // self.tokens_per_row, most_rows or share))
        passes = -(-share // most)
        return -(-share // passes)


def outline_of(config: Any, settings: Model) -> Any:
    """The model as it will be trained, with shapes and no values."""
    model = create(config, settings, "meta")
    if settings.lora:
        from rayapp.models.lora import adapt

        adapt(model, settings.lora, seed=0)
    return model


def flops_per_token(model: Any, length: int) -> float:
    """Of a forward and a backward pass, counted as in PaLM (Chowdhery et al., 2022, appendix B)."""
    text = model.config.get_text_config()
    chosen = getattr(text, "num_experts_per_tok", None)
    multiplied = model.get_input_embeddings().weight.numel() + sum(
        weight[0].numel() * chosen if chosen and weight.ndim == 3 else weight.numel()
        for weight in hidden_matrices(model)
    )
    heads = getattr(text, "num_attention_heads", 0)
    width = heads and heads * (getattr(text, "head_dim", None) or text.hidden_size // heads)
    return 6 * multiplied + 12 * len(blocks(model)) * width * length


def _count(weights: Iterable[Any]) -> int:
    return sum(weight.numel() for weight in weights)
