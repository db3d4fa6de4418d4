"""A model's parameters and arithmetic, counted from its shapes."""

from typing import Any

from rayapp.models.build import blocks, create, hidden_matrices
from rayapp.recipe import Model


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
        weight.shape[1:].numel() * chosen if chosen and weight.ndim == 3 else weight.numel()
        for weight in hidden_matrices(model)
    )
    heads = getattr(text, "num_attention_heads", 0)
    width = heads and heads * (getattr(text, "head_dim", None) or text.hidden_size // heads)
    return 6 * multiplied + 12 * len(blocks(model)) * width * length


def count_parameters(model: Any) -> tuple[int, int]:
    """All, and those that are trained."""
    sizes = [(weight.numel(), weight.requires_grad) for weight in model.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained)
