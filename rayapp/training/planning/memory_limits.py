"""Keeps a run within its workers' memory: chooses the micro-batch size, warns, or refuses. Needs no torch."""

from collections.abc import Callable, Mapping
from typing import Any

from rayapp.data.order.streaming import AnyOrder
from rayapp.errors import ModelTooLarge, TooFewWorkers
from rayapp.recipe import Recipe
from rayapp.training.planning.estimate import Choice, Estimate
from rayapp.training.planning.planner import Request, estimate
from rayapp.training.planning.target import Target
from rayapp.training.planning.upper_bound import ModelShape, bound_fits, micro_batch_sizes


def sizes_by_bound(request: Request, config: Mapping[str, Any]) -> tuple[list[int], bool]:
    """The micro-batch sizes worth trying, and whether the numbers in the config show that the largest fits."""
    shape = ModelShape.of(config, request.tokenizer.vocab_size if request.tokenizer else 0)
    sizes = micro_batch_sizes(request.recipe, request.target, shape, request.max_micro_batch)
    return sizes, bound_fits(request.recipe, request.target, shape, sizes[-1])


def choose_layout(request: Request, config: Mapping[str, Any]) -> tuple[Choice, Estimate | None]:
    """For `cluster.parallelism: auto`. A run that surely fits needs no estimate."""
    recipe, target = request.recipe, request.target
    _, surely_fits = sizes_by_bound(request, config)
    if surely_fits and target.layout(recipe).data <= recipe.train.max_batch_size:
        keys: Any = ("parallelism", "ddp"), *recipe.cluster.degrees.items()
        reason = f"on {target} the model fits with room to spare"
        return Choice(keys, recipe.train.activation_checkpointing, reason), None
    found = estimate(request)
    assert found.choice
    return found.choice, found


def choose_micro_batch(
    request: Request,
    config: Mapping[str, Any],
    order: AnyOrder,
    note: Callable[[str], None],
    found: Estimate | None,
) -> int:
    """Returns the largest micro-batch size that fits. A worker calls it before building its model."""
    if not found:
        sizes, surely_fits = sizes_by_bound(request, config)
        if surely_fits or (len(sizes) == 1 and not request.recipe.cluster.memory_check):
            return sizes[-1]
        found = estimate(request)
    refuse_if_too_large(request.recipe, request.target, found, order)
    if not (found.fits or found.trace_error):
        advice = "`rayapp plan` names settings that fit."
        note(f"Warning: this run may run out of memory. {found.shortfall} {advice}")
    return found.micro_batch_size


def refuse_if_too_large(recipe: Recipe, target: Target, found: Estimate, order: AnyOrder | None) -> None:
    """Raises ModelTooLarge if the run cannot fit even on the most favourable assumptions."""
    state = found.model_state_bytes
    # Compiled blocks may keep half of what was traced, and attention shrinks with the square of the fill.
    activations = 0 if found.trace_error else (found.peak_bytes - state) * _row_fill(recipe, order) ** 2 / 2
    if not recipe.cluster.memory_check or state + activations <= target.limit_bytes(recipe):
        return
    remedy = (
        f"It fits with {' '.join(found.suggestions[0])}" if found.suggestions else "`rayapp plan` shows more"
    )
    more_shards_help = bool(found.choice) or (recipe.cluster.parallelism != "ddp" and state > activations)
    raise (TooFewWorkers if more_shards_help else ModelTooLarge)(
        f"This run of {found.parameters:,} parameters does not fit {target}. {found.shortfall} "
        f"{remedy}. To try all the same, set cluster.memory_check=false."
    )


def _row_fill(recipe: Recipe, order: AnyOrder | None) -> float:
    """The mean share of a row that holds tokens, in the fullest source. Without an order, a lower bound."""
    if order is None or not recipe.train.spec.takes_examples:
        return not recipe.train.spec.takes_examples
    means = (one.train_tokens / one.train_rows for one in order.sources.values() if one.train_rows)
    return min(1, max(means) / recipe.tokens_per_row)
