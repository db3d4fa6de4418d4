"""Facts about a model that no config states reliably, found by running it on a few tokens."""

from typing import Any

import torch
from torch import Tensor

from rayapp.objectives.head import FusedHead, LogitTransform
from rayapp.objectives.resets import resetting_inputs
from rayapp.recipe.schema import Resets

_TOKENS = 6
_FLOAT32_ROUNDING, _BFLOAT16_ROUNDING = 2e-5, 3e-2
# Inputs of other shapes are summed in another order, and a deep model magnifies that.
_RESHAPED_ROUNDING = 5e-4


@torch.no_grad()
def find_fused_head(model: Any) -> FusedHead | None:
    """Feeds known values out of the output layer and sees what the model makes of them.

    None unless that is a scale and a cap, in which case the model's own logits must be used.
    """
    layer = model.get_output_embeddings()
    if type(layer) is not torch.nn.Linear:
        return None
    tiny, huge = 2.0**-12, 2.0**40
    known = torch.linspace(-90, 90, _TOKENS * layer.out_features, device=model.device).view(1, _TOKENS, -1)
    known[0, 0, 0], known[0, 1, 0] = tiny, huge
    shapes = []

    def replace(_: Any, inputs: Any, output: Tensor) -> Tensor:
        shapes.append(output.shape)
        return known.clone() if output.shape == known.shape else output

    with layer.register_forward_hook(replace):
        logits = _logits(model, range(_TOKENS))
    if shapes != [known.shape] or logits.shape != known.shape:
        return None
    scale, largest = logits[0, 0, 0].item() / tiny, logits[0, 1, 0].item()
    transform = LogitTransform(scale, largest if largest < scale * huge / 2 else None)
    return FusedHead(layer, transform) if torch.allclose(transform(known), logits, 1e-5, 1e-5) else None


@torch.no_grad()
def is_causal(model: Any) -> bool:
    first, second = (_logits(model, [1, 2, 3, *ending])[:, :3] for ending in ([4, 5, 6], [7, 8, 9]))
    return _alike(first, second)


@torch.no_grad()
def isolates_documents(model: Any, **options: Any) -> bool:
    """Whether restarting the positions makes a document's logits those it would have alone."""
    positions = torch.tensor([[0, 1, 2, 0, 1, 2]], device=model.device)
    try:
        packed, other = (
            _logits(model, [*first, 4, 5, 6], position_ids=positions, **options)[:, 3:]
            for first in ([1, 2, 3], [7, 8, 9])
        )
    except (TypeError, ValueError):
        return False
    # Inputs of one shape are rounded alike, so a leak shows that bfloat16's allowance would hide.
    return not _differ(packed, other) and _alike(packed, _logits(model, [4, 5, 6]), _RESHAPED_ROUNDING)


@torch.no_grad()
def honours(model: Any, resets: Resets) -> bool:
    if resets.positions == resets.attention:
        return not resets.attention or isolates_documents(model)
    try:
        options = resetting_inputs(model, torch.tensor([[0, 1, 2, 0, 1, 2]], device=model.device), resets)
        packed, other = (
            _logits(model, [*first, 4, 5, 6], **options)[:, 3:] for first in ([1, 2, 3], [7, 8, 9])
        )
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    if resets.attention:
        return not _differ(packed, other)
    return _differ(packed, other, 0) and _differ(packed, _logits(model, range(1, 7))[:, 3:], 0)


def _logits(model: Any, ids: Any, **options: Any) -> Tensor:
    """Or the last hidden states, of a model without a head."""
    output = model(input_ids=torch.tensor([list(ids)], device=model.device), use_cache=False, **options)
    return output.logits if "logits" in output else output.last_hidden_state


def _alike(first: Tensor, second: Tensor, in_float32: float = _FLOAT32_ROUNDING) -> bool:
    halved = torch.is_autocast_enabled(first.device.type)
    return not _differ(first, second, _BFLOAT16_ROUNDING if halved else in_float32)


def _differ(first: Tensor, second: Tensor, rounding: float = _FLOAT32_ROUNDING) -> bool:
    return not (first - second).abs().max() <= rounding * first.abs().max()
