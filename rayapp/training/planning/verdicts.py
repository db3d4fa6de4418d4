"""What `train` does with an estimate: choose the micro-batch, warn, or refuse. Needs no torch."""

from collections.abc import Callable, Mapping
from typing import Any

from rayapp.data.order.batches import BatchReader
from rayapp.data.order.factory import AnyOrder
from rayapp.errors import ModelTooLarge, TooFewWorkers
from rayapp.recipe import Recipe
from rayapp.training.cards import GIB
from rayapp.training.planning.estimate import Estimate, Request, estimate
from rayapp.training.planning.rough import RoughSize, micro_batch_sizes, surely_fits
from rayapp.training.planning.target import Target


def choose_micro_batch(
    recipe: Recipe,
    config: Mapping[str, Any],
    reader: BatchReader,
    target: Target,
    max_micro_batch: int | None,
    note: Callable[[str], None],
) -> int:
    """On a worker, before its model is made."""
    size = RoughSize.of(config, reader.tokenizer.vocab_size)
    sizes = micro_batch_sizes(recipe, target, size, max_micro_batch)
    if surely_fits(recipe, target, size, sizes[-1]) or (len(sizes) == 1 and not recipe.cluster.memory_check):
        return sizes[-1]
    found = estimate(Request(recipe, reader.tokenizer, target, max_micro_batch))
    refuse_if_hopeless(recipe, target, found, row_fill(recipe, reader.order))
    if not (found.fits or found.untraceable):
        note(
            f"Warning: this run may run out of memory. {shortfall(found)} `rayapp plan` names settings that fit."
        )
    return found.micro_batch_size


def row_fill(recipe: Recipe, order: AnyOrder | None) -> float:
    """How full the fullest source's rows are on average. Without an order, as far as is certain."""
    if order is None or not recipe.train.spec.takes_examples:
        return not recipe.train.spec.takes_examples
    means = (one.train_tokens / one.train_rows for one in order.sources.values() if one.train_rows)
    return min(1, max(means) / recipe.tokens_per_row)


def refuse_if_hopeless(recipe: Recipe, target: Target, found: Estimate, fill: float) -> None:
    """Compiled blocks may keep half of what was traced, and attention's share goes with the square of `fill`."""
    retryable = 0 if found.untraceable else (found.peak_bytes - found.lasting_bytes) * fill**2 / 2
    if not recipe.cluster.memory_check or found.lasting_bytes + retryable <= target.limit_bytes(recipe):
        return
    remedy = (
        f"It fits with {' '.join(found.suggestions[0])}" if found.suggestions else "`rayapp plan` shows more"
    )
    shards_more = recipe.cluster.parallelism != "ddp" and found.lasting_bytes > retryable
    raise (TooFewWorkers if shards_more else ModelTooLarge)(
        f"This run of {found.parameters:,} parameters does not fit {describe(target)}. {shortfall(found)} "
        f"{remedy}. To try all the same, set cluster.memory_check=false."
    )


def shortfall(found: Estimate) -> str:
    return (
        f"Each worker needs {found.peak_bytes / GIB:,.1f} GiB with a micro-batch of {found.micro_batch_size}, "
        f"and has room for {found.available_bytes / GIB:,.1f}."
    )


def describe(target: Target) -> str:
    return f"{target.workers:,} {f'x {target.card.name}' if target.card else 'CPU worker' + 's' * (target.workers > 1)}"
