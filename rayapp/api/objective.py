"""`objective`: turn a loss function of your own into a `train.objective`."""

from collections.abc import Callable
from typing import Any, Literal

from rayapp.errors import UserError
from rayapp.recipe.functions import require_arguments
from rayapp.recipe.objectives import ObjectiveSpec
from rayapp.recipe.section import Section


def objective(
    records: Literal["pairs", "conversations"],
    *,
    settings: type[Section] = Section,
    reference: bool = False,
    learning_rate: float = 1e-6,
) -> Callable[[Callable[[Any, Any], Any]], ObjectiveSpec]:
    """Decorates `loss(pairs, settings)` or `loss(tokens, settings)`, which returns a loss for each pair or token.

    `settings` is a subclass of `rayapp.Settings`, and `learning_rate` the default for a pretrained model.
    With `reference`, the loss also gets the log-probabilities of the model that the run began from.
    """
    if records not in ("pairs", "conversations"):
        raise UserError('write @rayapp.objective("pairs") or @rayapp.objective("conversations").')
    if not (isinstance(settings, type) and issubclass(settings, Section)):
        raise UserError("an objective's settings are a subclass of rayapp.Settings.")

    def decorate(loss: Callable[[Any, Any], Any]) -> ObjectiveSpec:
        require_arguments(loss, "pairs" if records == "pairs" else "tokens", "settings")
        return ObjectiveSpec(records, loss, settings, learning_rate, reference)

    return decorate
