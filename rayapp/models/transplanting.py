"""Stored weights in a model whose vocabulary is another."""

from typing import Any

import torch

from rayapp.errors import UserError


@torch.no_grad()
def grow_vocabulary(model: Any, size: int) -> None:
    """New tokens start as the mean of the others, which leaves the model's predictions nearly as they were."""
    known = model.config.get_text_config().vocab_size
    if size > known:
        resize_vocabulary(model, size)
        for weight in _of_vocabulary(model):
            weight[known - size :] = weight[:known].mean(0)


def resize_vocabulary(model: Any, size: int) -> None:
    """Some families, such as Mllama, have more embeddings than outputs, and keep as many more."""
    text = model.config.get_text_config()
    spare = model.get_input_embeddings().num_embeddings - text.vocab_size
    model.resize_token_embeddings(size + spare, mean_resizing=False)
    if spare:
        head = model.get_output_embeddings()
        head.weight, head.out_features = torch.nn.Parameter(head.weight.data[:size].clone()), size
        text.vocab_size = size


class Donor:
    """A model of the same shape, whose tokens mean something else if it has another number of them."""

    def __init__(self, model: Any, name: str) -> None:
        self._name, self._weights = name, dict(model.named_parameters(remove_duplicate=False))
        self._shape = _depth_and_heads(model)
        self._given: set[str] = set()

    @torch.no_grad()
    def give(self, model: Any, part: torch.nn.Module) -> None:
        """To the weights of a part of the model that have got none yet."""
        if _depth_and_heads(model) != self._shape:
            raise UserError(
                f"model.initial_weights: the architecture has {_depth_and_heads(model)}, and {self._name} has {self._shape}."
            )
        own, vocabulary = set(part.parameters()), _of_vocabulary(model)
        tables = {one.weight for one in model.modules() if isinstance(one, torch.nn.Embedding)}
        for name, weight in model.named_parameters():
            if weight not in own or name in self._given:
                continue
            self._given.add(name)
            stored = self._weights.get(name)
            fixed = slice(int(weight in tables or weight in vocabulary), None)
            if stored is None or stored.shape[fixed] != weight.shape[fixed]:
                found = "none" if stored is None else f"the shape {list(stored.shape)}"
                raise UserError(
                    f"model.initial_weights: the architecture's {name} has the shape {list(weight.shape)}, "
                    f"and {self._name} has {found}."
                )
            if stored.shape == weight.shape:
                weight.copy_(stored)
            elif weight not in vocabulary:  # Positions, which mean the same in any model.
                weight[: len(stored)] = stored[: len(weight)]


def _depth_and_heads(model: Any) -> str:
    """The shapes of the weights show neither."""
    config = model.config.get_text_config()
    return f"{config.num_hidden_layers} layers of {getattr(config, 'num_attention_heads', 'no')} heads"


def _of_vocabulary(model: Any) -> set[torch.nn.Parameter]:
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return {weight for layer in layers if layer is not None for weight in layer.parameters()}
