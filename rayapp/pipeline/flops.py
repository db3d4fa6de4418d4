"""The size of a recipe's model and the cost of its tokens, from a model without weights."""

import functools
import threading
from contextlib import suppress
from typing import NamedTuple

from rayapp.cluster import Fitter, TrialFunction
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.recipe import Recipe
from rayapp.runs.events import EventHandler, FlopsCounted
from rayapp.runs.results import RunResult
from rayapp.sweeps.plans import TrialPlan


class ModelSize(NamedTuple):
    parameters: int
    flops_per_token: float


def model_size(recipe: Recipe, tokenizer: StoredTokenizer) -> ModelSize:
    from rayapp.models import build
    from rayapp.models.config import config_for_tokenizer
    from rayapp.models.counting import count_parameters, flops_per_token

    model = build.create(config_for_tokenizer(recipe, tokenizer), recipe.model, "meta")
    return ModelSize(count_parameters(model)[0], flops_per_token(model, recipe.data.sequence_length))


def counting_flops(function: TrialFunction[RunResult], plan: TrialPlan) -> TrialFunction[RunResult]:
    """Count in the trial's process and after its training, so that a sweep's driver needs no torch."""
    return functools.partial(_run_and_count, function, plan.recipe, plan.corpus.tokenizer)


def _run_and_count(
    function: TrialFunction[RunResult],
    recipe: Recipe,
    tokenizer: StoredTokenizer,
    cluster: Fitter,
    on_event: EventHandler,
    stop: threading.Event,
) -> RunResult | None:
    try:
        return function(cluster, on_event, stop)
    finally:
        size = None
        with suppress(Exception):  # A model that cannot be built has failed its trial with a better message.
            size = model_size(recipe, tokenizer)
        if size:
            on_event(FlopsCounted(size.flops_per_token))
