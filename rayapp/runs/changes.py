"""Whether a recipe may continue a run: only if it would have taken the same steps so far."""

from collections.abc import Iterator
from typing import Any

from rayapp.data.megatron.order import IndexedOrder
from rayapp.data.order.blend import whole_number_phases
from rayapp.data.order.streaming import Order, order_of, weight_phases
from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.recipe.schedule import learning_rate
from rayapp.runs.folder import Frozen

_FREE_TO_CHANGE = (
    "name",
    "storage",
    "cluster",
    "sweep",
    "tracking",
    "evaluate",
    "quantize",
    "export",
    "model.trust_remote_code",
    "model.attention",
    "data.on_bad_record",
    "train.micro_batch_size",
    "train.compile",
    "train.activation_checkpointing",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "train.keep_checkpoints",
    "train.eval_every",
    "train.eval_rows",
    "train.grpo.log_every",
    "train.objective_traits.learning_rate",
    "train.objective_traits.source",
)
_MODEL = (
    "model",
    "tokenizer",
    "train.objective",
    "train.objective_traits",
    "data.chat_template",
    "data.end_of_turn",
    "data.template_arguments",
    "data.special_tokens",
    "data.markers",
)
_SCHEDULE = (
    "train.steps",
    "train.epochs",
    "train.schedule",
    "train.warmup_steps",
    "train.decay_fraction",
    "train.final_learning_rate_fraction",
)

Change = tuple[str, Any, Any]


def changes(old: Recipe, new: Recipe) -> list[Change]:
    """The key, old value and new value of each change that affects training."""
    differences = _differences("", old.model_dump(), new.continuing(old).model_dump())
    return [change for change in differences if not _under(change, _FREE_TO_CHANGE)]


def require_same_past(frozen: Frozen, new: Recipe, taken: int) -> None:
    old = frozen.recipe
    changed = changes(old, new)
    for change in changed:
        if not _under(change, (*_SCHEDULE, "data.sources")):
            raise _refusal(change, new, taken)
    for name in old.data.sources.keys() & new.data.sources.keys():
        if not old.data.sources[name].reads_like(new.data.sources[name]):
            own = (change for change in changed if _under(change, (f"data.sources.{name}",)))
            raise _refusal(next(change for change in own if not change[0].endswith(".weight")), new, taken)
    if old.data.order != "rayapp":
        _require_same_indices(frozen, new, changed, taken)
    elif _past_blend(old, frozen, taken) != _past_blend(new, frozen, taken):
        raise _refusal(next(change for change in changed if _under(change, ("data.sources",))), new, taken)
    if not _same_past_schedule(frozen, new, taken):
        raise _refusal(next(change for change in changed if _under(change, _SCHEDULE)), new, taken)


def model_change(old: Recipe, new: Recipe) -> Change | None:
    return next((change for change in changes(old, new) if _under(change, _MODEL)), None)


def _require_same_indices(frozen: Frozen, new: Recipe, changed: list[Change], taken: int) -> None:
    """Megatron's samples depend on the order of the sources, and on the epochs that the run's length takes."""
    old = frozen.recipe
    before, after = (
        [(name, one.weight) for name, one in r.data.sources.items() if one.path] for r in (old, new)
    )
    if before != after:
        raise _refusal(("data.sources", before, after), new, taken)
    longer = old.model_copy(update={"train": new.train})
    if IndexedOrder(old, frozen.corpus).identity != IndexedOrder(longer, frozen.corpus).identity:
        raise _refusal(next(change for change in changed if _under(change, _SCHEDULE)), new, taken)


def _past_blend(recipe: Recipe, frozen: Frozen, taken: int) -> object:
    if recipe.data.weighted:
        phases = weight_phases(recipe.data)
    else:
        known = Order(frozen.recipe, frozen.corpus).sources
        phases = {0: {name: known[name].train_rows if name in known else 1 for name in recipe.data.sources}}
    return whole_number_phases({start: weights for start, weights in phases.items() if start < taken})


def _same_past_schedule(frozen: Frozen, new: Recipe, taken: int) -> bool:
    old = frozen.recipe
    before, after = (
        order_of(old.model_copy(update={"train": one.train}), frozen.corpus) for one in (old, new)
    )
    rows = taken * before.batch_size
    # The curves are smooth between a few corners, so a thousand points tell them apart.
    steps = {*range(1, taken, taken // 1000 + 1), taken}
    return min(rows, before.total_rows) == min(rows, after.total_rows) and all(
        learning_rate(old.train, step, before.steps) == learning_rate(new.train, step, after.steps)
        for step in steps
    )


def _differences(prefix: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[Change]:
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict) and key != "weight":
            yield from _differences(f"{prefix}{key}.", before, after)
        elif before != after:
            yield f"{prefix}{key}", before, after


def _under(change: Change, sections: tuple[str, ...]) -> bool:
    return any(f"{change[0]}.".startswith(f"{section}.") for section in sections)


def _refusal(change: Change, recipe: Recipe, taken: int) -> UserError:
    key, before, after = change
    return UserError(
        f"Changing {key} from {before!r:.80} to {after!r:.80} would alter the {taken:,} steps that the run "
        f"{recipe.name!r} has taken. Choose another name to start afresh, and add "
        f"train.init_from={recipe.name}@{taken} to branch from there, with train.steps above {taken:,}."
    )
