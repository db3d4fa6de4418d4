"""Finds properties of a model that no config states reliably, by running it on a few tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayapp.errors import UserError
from rayapp.objectives.attention import packed
from rayapp.objectives.head import FusedHead, LogitTransform
from rayapp.objectives.packing import Inputs, reset_arguments
from rayapp.objectives.row_split import RowSplit
from rayapp.recipe.data import Resets

_TOKENS, _TOKENS_IN_SPAN = 6, 2
# The document 4, 5, 6 after two different ones, and at the start of a row.
_PACKED = [[1, 2, 3, 4, 5, 6], [7, 8, 9, 4, 5, 6], [4, 5, 6, 1, 2, 3]]
_SEGMENTS = [3] * 6
_FLOAT32_TOLERANCE, _BFLOAT16_TOLERANCE = 2e-5, 3e-2
# Tokens in other places are summed in another order, and a deep model magnifies that.
_MOVED_TOLERANCE = 5e-4


class NanOutputs(UserError):
    """The weights are NaN, or so large that the outputs are."""


def find_fused_head(model: Any) -> FusedHead | None:
    """Replaces the output layer's result with known values, to see how the model turns them into logits.

    Returns None unless by a scale and a cap. The model's own logits must then be used.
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
        logits = _logits(model, [list(range(_TOKENS))])
    if shapes != [known.shape] or logits.shape != known.shape:
        return None
    scale, largest = logits[0, 0, 0].item() / tiny, logits[0, 1, 0].item()
    transform = LogitTransform(scale, largest if largest < scale * huge / 2 else None)
    return FusedHead(layer, transform) if torch.allclose(transform(known), logits, 1e-5, 1e-5) else None


def is_causal(model: Any) -> bool:
    first, second = _logits(model, [[1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 8, 9]])[:, :3]
    if first.isnan().any():
        raise NanOutputs(
            f"This {type(model).__name__} gives values that are no numbers: its weights are damaged."
        )
    return _close(first, second)


def require_causal(model: Any, name: str) -> None:
    if not is_causal(model):
        raise UserError(f"{name} is a {type(model).__name__} that sees later tokens, so it cannot generate.")


def isolates_documents(model: Any) -> bool:
    """Whether restarting the positions makes a document's logits those it would have alone."""
    try:
        after, after_other, first = _logits(model, _PACKED, position_ids=_restarting_positions(model))
    except (TypeError, ValueError):
        return False
    # The same columns of two rows are rounded alike, so this shows leaks below bfloat16's tolerance.
    return not _differ(after[3:], after_other[3:]) and _close(after[3:], first[:3], _MOVED_TOLERANCE)


def runs_on_segments(model: Any) -> bool:
    """Whether the model takes segments in place of a mask."""
    with packed(_SEGMENTS) as packing:
        try:
            _logits(model, _PACKED)
        except (AttributeError, TypeError, ValueError, RuntimeError, IndexError):
            return False  # It computes with its mask.
    return bool(packing and packing.used)


def segments_isolate(model: Any, restarting: bool) -> bool:
    """Whether segments keep documents apart. They do not if the model also has, say, convolutions."""
    if not runs_on_segments(model):
        return False
    with packed(_SEGMENTS):
        return isolates_documents(model) if restarting else _ignores_previous(_logits(model, _PACKED))


def spans_agree(model: Any, split: RowSplit) -> bool:
    """Whether each context worker's span of a row gets the logits that it has in the whole row. All answer alike."""
    width = _TOKENS_IN_SPAN * split.context.size
    ids_1T = np.arange(width)[None] % 9 + 1
    own = split.own_inputs(Inputs(ids_1T, ids_1T > 0, np.full_like(ids_1T, width), {}))
    whole = _logits(model, ids_1T)
    positions_1T = torch.tensor(own.options["position_ids"], device=model.device)
    try:
        with packed(own.segments, context=split.context):
            found = _logits(model, own.ids_BT, position_ids=positions_1T)
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    return _close(whole, split.context.all_gather(found, 1), _MOVED_TOLERANCE)


def agree_when_moved(first: Tensor, second: Tensor) -> bool:
    """Whether the results for the same tokens, in other places of a micro-batch, differ only by rounding."""
    return _close(first, second, _MOVED_TOLERANCE)


def supports_resets(model: Any, resets: Resets) -> bool:
    if resets.positions == resets.attention:
        return not resets.attention or isolates_documents(model)
    try:
        logits = _logits(model, _PACKED, **reset_arguments(model, _restarting_positions(model), resets))
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    if resets.attention:
        return _ignores_previous(logits)
    return _differ(logits[0, 3:], logits[1, 3:], 0) and _differ(logits, _logits(model, _PACKED), 0)


def run_on_a_few_tokens(model: Any) -> int:
    """Returns the number of tokens."""
    _logits(model, [list(range(_TOKENS))])
    return _TOKENS


def _restarting_positions(model: Any) -> Tensor:
    return torch.tensor([[0, 1, 2, 0, 1, 2]] * len(_PACKED), device=model.device)


def _ignores_previous(logits: Tensor) -> bool:
    return not _differ(logits[0, 3:], logits[1, 3:])


@torch.no_grad()
def _logits(model: Any, rows: Any, **options: Any) -> Tensor:
    """Returns the last hidden states if the model has no head."""
    ids = torch.tensor(rows, device=model.device)
    output = model(input_ids=ids, use_cache=False, **options)
    return output.logits if "logits" in output else output.last_hidden_state


def _close(first: Tensor, second: Tensor, in_float32: float = _FLOAT32_TOLERANCE) -> bool:
    half_precision = torch.is_autocast_enabled(first.device.type)
    return not _differ(first, second, _BFLOAT16_TOLERANCE if half_precision else in_float32)


def _differ(first: Tensor, second: Tensor, tolerance: float = _FLOAT32_TOLERANCE) -> bool:
    return not (first - second).abs().max() <= tolerance * first.abs().max()
