"""Counts a model's parameters and FLOPs from its shapes."""

from statistics import fmean
from typing import Any

from rayapp.models.build import blocks, hidden_matrices
from rayapp.models.experts import experts_per_token
from rayapp.models.metadata import layer_configs
from rayapp.models.quantized_base import quantized_weights


def flops_per_token(model: Any, length: int) -> float:
    """The FLOPs of forward and backward, counted as in PaLM (Chowdhery et al., 2022, appendix B)."""
    chosen = experts_per_token(model.config)
    multiplied = model.get_input_embeddings().weight.numel() + sum(
        weight.shape[1:].numel() * chosen if chosen and weight.ndim == 3 else weight.numel()
        for weight in hidden_matrices(model)
    )
    return 6 * multiplied + 12 * len(blocks(model)) * attention_widths(model.config)[0] * length


def attention_widths(config: Any) -> tuple[float, float]:
    """The width of a token's queries and of its keys, averaged over the layers."""
    queries, keys = [], []
    for layer in layer_configs(config):
        heads = getattr(layer, "num_attention_heads", 0)
        head_width = heads and (getattr(layer, "head_dim", None) or layer.hidden_size // heads)
        queries.append(heads * head_width)
        keys.append((getattr(layer, "num_key_value_heads", None) or heads) * head_width)
    return fmean(queries), fmean(keys)


def count_parameters(model: Any) -> tuple[int, int]:
    """Returns the number of all parameters and of the trainable ones."""
    packed = quantized_weights(model)
    sizes = [(packed.get(weight, weight.numel()), weight.requires_grad) for weight in model.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained)
