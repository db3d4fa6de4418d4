"""`evaluator`: make a scoring function of your own into an entry of `evaluate.custom`."""

import functools
from collections.abc import Callable

from rayapp.errors import UserError
from rayapp.evaluation.custom import Evaluator, ScoreFunction
from rayapp.recipe.section import Section


def evaluator(
    function: ScoreFunction | None = None, *, settings: type[Section] = Section
) -> Evaluator | Callable[[ScoreFunction], Evaluator]:
    """Decorates `score(model, examples, settings)`, which returns a dict of scores for each example.

    `model` is a `rayapp.LanguageModel`, `examples` a batch of records, and `settings` an instance of the
    given subclass of `rayapp.Settings`.
    """
    if not (isinstance(settings, type) and issubclass(settings, Section)):
        raise UserError("an evaluator's settings are a subclass of rayapp.Settings.")
    decorate = functools.partial(Evaluator, settings=settings)
    return decorate if function is None else decorate(function)
