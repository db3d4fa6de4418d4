"""Keeps a run within its workers' memory: chooses the micro-batch size, warns, or refuses. Needs no torch."""

from collections.abc import Callable, Mapping
from typing import Any

from rayapp.data.order.batches import BatchReader
from rayapp.data.order.streaming import AnyOrder
from rayapp.errors import ModelTooLarge, TooFewWorkers
from rayapp.recipe import Recipe
from rayapp.training.planning.estimate import Choice, Estimate
from rayapp.training.planning.planner import Request, estimate
from rayapp.training.planning.target import Target
from rayapp.training.planning.upper_bound import ModelShape, bound_fits, micro_batch_sizes


def choose_layout(
    recipe: Recipe,
    config: Mapping[str, Any],
    reader: BatchReader,
    target: Target,
    max_micro_batch: int | None,
) -> tuple[Choice, Estimate | None]:
    """For `cluster.parallelism: auto`. A run that surely fits needs no estimate."""
    shape = ModelShape.of(config, reader.tokenizer.vocab_size)
    sizes = micro_batch_sizes(recipe, target, shape, max_micro_batch)
    if (
        bound_fits(recipe, target, shape, sizes[-1])
        and target.layout(recipe).data <= recipe.train.max_batch_size
    ):
        keys: Any = ("parallelism", "ddp"), *recipe.cluster.degrees.items()
        return Choice(
            keys, recipe.train.activation_checkpointing, f"on {target} the model fits with room to spare"
        ), None
    found = estimate(Request(recipe, reader.tokenizer, target, max_micro_batch))
    assert found.choice
    return found.choice, found


def choose_micro_batch(
    recipe: Recipe,
    config: Mapping[str, Any],
    reader: BatchReader,
    target: Target,
    max_micro_batch: int | None,
    note: Callable[[str], None],
    found: Estimate | None = None,
) -> int:
    """Returns the largest micro-batch size that fits. A worker calls it before building its model."""
    if not found:
        shape = ModelShape.of(config, reader.tokenizer.vocab_size)
        sizes = micro_batch_sizes(recipe, target, shape, max_micro_batch)
        if bound_fits(recipe, target, shape, sizes[-1]) or (
            len(sizes) == 1 and not recipe.cluster.memory_check
        ):
            return sizes[-1]
        found = estimate(Request(recipe, reader.tokenizer, target, max_micro_batch))
    refuse_if_too_large(recipe, target, found, reader.order)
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
