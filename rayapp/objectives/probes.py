"""Facts about a model that no config states reliably, found by running it on a few tokens."""

from typing import Any

import torch
from torch import Tensor

from rayapp.errors import UserError
from rayapp.objectives.attention import packed
from rayapp.objectives.head import FusedHead, LogitTransform
from rayapp.objectives.resets import resetting_inputs
from rayapp.recipe.schema import Resets

_TOKENS = 6
# One document after another, after a third, and first in its row.
_PACKED = [[1, 2, 3, 4, 5, 6], [7, 8, 9, 4, 5, 6], [4, 5, 6, 1, 2, 3]]
_SEGMENTS = [3] * 6
_FLOAT32_ROUNDING, _BFLOAT16_ROUNDING = 2e-5, 3e-2
# Tokens in other places are summed in another order, and a deep model magnifies that.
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
        logits = _logits(model, [range(_TOKENS)])
    if shapes != [known.shape] or logits.shape != known.shape:
        return None
    scale, largest = logits[0, 0, 0].item() / tiny, logits[0, 1, 0].item()
    transform = LogitTransform(scale, largest if largest < scale * huge / 2 else None)
    return FusedHead(layer, transform) if torch.allclose(transform(known), logits, 1e-5, 1e-5) else None


@torch.no_grad()
def is_causal(model: Any) -> bool:
    first, second = _logits(model, [[1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 8, 9]])[:, :3]
    if first.isnan().any():
        raise UserError(
            f"This {type(model).__name__} gives values that are no numbers: its weights are damaged."
        )
    return _alike(first, second)


def require_causal(model: Any, name: str) -> None:
    if not is_causal(model):
        raise UserError(f"{name} is a {type(model).__name__} that sees later tokens, so it cannot generate.")


@torch.no_grad()
def isolates_documents(model: Any) -> bool:
    """Whether restarting the positions makes a document's logits those it would have alone."""
    try:
        after, after_other, first = _logits(model, _PACKED, position_ids=_restarting_positions(model))
    except (TypeError, ValueError):
        return False
    # In one place of two rows they are rounded alike, so a leak shows that bfloat16's allowance would hide.
    return not _differ(after[3:], after_other[3:]) and _alike(after[3:], first[:3], _RESHAPED_ROUNDING)


@torch.no_grad()
def runs_on_segments(model: Any) -> bool:
    """Whether the model takes segments in place of a mask."""
    with packed(_SEGMENTS) as packing:
        try:
            _logits(model, _PACKED)
        except (
            AttributeError,
            TypeError,
            ValueError,
            RuntimeError,
            IndexError,
        ):  # It computes with its mask.
            return False
    return bool(packing and packing.used)


@torch.no_grad()
def segments_isolate(model: Any, restarting: bool) -> bool:
    """They do not in a model that also mixes tokens in another way, such as a convolution."""
    with packed(_SEGMENTS):
        return isolates_documents(model) if restarting else _ignores_first(_logits(model, _PACKED))


@torch.no_grad()
def honours(model: Any, resets: Resets) -> bool:
    if resets.positions == resets.attention:
        return not resets.attention or isolates_documents(model)
    try:
        logits = _logits(model, _PACKED, **resetting_inputs(model, _restarting_positions(model), resets))
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    if resets.attention:
        return _ignores_first(logits)
    return _differ(logits[0, 3:], logits[1, 3:], 0) and _differ(logits, _logits(model, _PACKED), 0)


def run_on_a_few_tokens(model: Any) -> int:
    """Returns how many."""
    _logits(model, [range(_TOKENS)])
    return _TOKENS


def _restarting_positions(model: Any) -> Tensor:
    return torch.tensor([[0, 1, 2, 0, 1, 2]] * len(_PACKED), device=model.device)


def _ignores_first(logits: Tensor) -> bool:
    return not _differ(logits[0, 3:], logits[1, 3:])


def _logits(model: Any, rows: Any, **options: Any) -> Tensor:
    """Or the last hidden states, of a model without a head."""
    ids = torch.tensor([list(row) for row in rows], device=model.device)
    output = model(input_ids=ids, use_cache=False, **options)
    return output.logits if "logits" in output else output.last_hidden_state


def _alike(first: Tensor, second: Tensor, in_float32: float = _FLOAT32_ROUNDING) -> bool:
    halved = torch.is_autocast_enabled(first.device.type)
    return not _differ(first, second, _BFLOAT16_ROUNDING if halved else in_float32)


def _differ(first: Tensor, second: Tensor, rounding: float = _FLOAT32_ROUNDING) -> bool:
    return not (first - second).abs().max() <= rounding * first.abs().max()
