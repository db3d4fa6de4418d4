"""Whether a recipe may continue a run: only if it would have taken the same steps so far."""

import math
from collections.abc import Iterator
from typing import Any

from rayapp.data.order.blend import whole_number_phases
from rayapp.data.order.streaming import AnyOrder, Order, order_of, weight_phases
from rayapp.recipe import Recipe
from rayapp.recipe.model import decides_weights
from rayapp.recipe.objective_settings import CALL_KEYS
from rayapp.recipe.train_values import as_ranges
from rayapp.runs.folder import Frozen

_FREE_TO_CHANGE = (
    "name",
    "storage",
    "cluster",
    "sweep",
    "scaling",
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
    "train.keep_best",
    "train.early_stop",
    "train.skip_spikes",
    "train.eval_every",
    "train.eval_rows",
    "train.samples",
    "train.grpo.log_every",
    "train.grpo.tools.concurrency",
    "train.grpo.tools.timeout",
    "train.objective_traits.learning_rate",
    "train.objective_traits.source",
)
_MODEL = (
    "model",
    "tokenizer",
    "train.objective",
    "train.objective_traits",
    "train.distill.teacher",
    "data.chat_template",
    "data.end_of_turn",
    "data.template_arguments",
    "data.special_tokens",
    "data.markers",
    "train.grpo.tools.functions",
)
_CONFIG = ("model.architecture", "model.config")
_SCHEDULE = (
    "train.steps",
    "train.epochs",
    "train.tokens",
    "train.cooldown",
    "train.batch_size",
    "train.schedule",
    "train.warmup_steps",
    "train.decay_fraction",
    "train.final_learning_rate_fraction",
)

Change = tuple[str, Any, Any]


def changes(old: Recipe, new: Recipe) -> list[Change]:
    """The key, old value and new value of each change that affects training."""
    differences = _differences("", old.model_dump(), new.continuing(old).model_dump())
    return [change for change in differences if not (_under(change, _FREE_TO_CHANGE) or _is_of_calls(change))]


def _is_of_calls(change: Change) -> bool:
    """After a reward has failed, the run must be able to go on with a longer `timeout`, say."""
    return _under(change, ("train.grpo.rewards",)) and any(
        key in CALL_KEYS for key in change[0].split(".")[4:]
    )


def change_to_past(frozen: Frozen, new: Recipe, taken: int) -> Change | None:
    """A change that would have altered one of the first `taken` steps, or made their validations incomparable."""
    old = frozen.recipe
    changed = changes(old, new)

    def first_under(*sections: str) -> Change:
        return next(change for change in changed if _under(change, sections))

    for change in changed:
        if not _under(change, (*_SCHEDULE, "data.sources", "train.skip_steps")):
            return change
    for name in old.data.sources.keys() & new.data.sources.keys():
        if not old.data.sources[name].reads_like(new.data.sources[name]):
            own = (change for change in changed if _under(change, (f"data.sources.{name}",)))
            return next(change for change in own if not change[0].endswith(".weight"))
    if first_skip_changed(old, new, frozen.branch_step) <= taken:
        return first_under("train.skip_steps")
    if (new.train.keep_best or new.train.early_stop) and old.train.eval_rows != new.train.eval_rows:
        return "train.eval_rows", old.train.eval_rows, new.train.eval_rows

    if old.data.order != "rayapp":  # Megatron's samples depend on the order of the sources too.
        listed = [
            [(name, one.weight) for name, one in r.data.sources.items() if one.path] for r in (old, new)
        ]
        if listed[0] != listed[1]:
            return "data.sources", listed[0], listed[1]
    elif _past_blend(old, frozen, taken) != _past_blend(new, frozen, taken):
        return first_under("data.sources")

    before, after = (order_of(old.model_copy(update={"train": r.train}), frozen.corpus) for r in (old, new))
    if before.batches.sizes_until(taken) != after.batches.sizes_until(taken):
        return first_under("train.batch_size")
    if _past_schedule(before, taken) != _past_schedule(after, taken):
        return first_under(*_SCHEDULE)
    return None


def first_skip_changed(old: Recipe, new: Recipe, after: int) -> float:
    """The first step after `after` that only one of the recipes skips."""
    before, now = (
        {
            end
            for one in as_ranges(r.train.skip_steps)
            if one.stop > after + 1
            for end in (max(one.start, after + 1), one.stop)
        }
        for r in (old, new)
    )
    return min(before ^ now, default=math.inf)


def model_change(old: Recipe, new: Recipe) -> Change | None:
    """A change that no branch can make. With a reference, another config would change that model too."""
    allowed = [] if old.train.has_reference else config_changes(old, new)
    return next((one for one in changes(old, new) if _under(one, _MODEL) and one not in allowed), None)


def config_changes(old: Recipe, new: Recipe) -> list[Change]:
    """The changes to the model's config that may leave the weights as they are. Building the model tells."""
    changed = (change for change in changes(old, new) if _under(change, _CONFIG))
    return [
        (key, before, after)
        for key, before, after in changed
        if key not in _CONFIG and not any(map(decides_weights, key.split(".")))
    ]


def _past_blend(recipe: Recipe, frozen: Frozen, taken: int) -> object:
    if recipe.data.weighted:
        phases = weight_phases(recipe.data)
    else:
        known = Order(frozen.recipe, frozen.corpus).sources
        phases = {0: {name: known[name].train_rows if name in known else 1 for name in recipe.data.sources}}
    return whole_number_phases({start: weights for start, weights in phases.items() if start < taken})


def _past_schedule(order: AnyOrder, taken: int) -> object:
    first, schedule = order.branch.step + 1, order.schedule
    # The curves are smooth between a few corners, so a thousand points tell them apart.
    steps = (*range(first, taken, (taken - first) // 1000 + 1), taken) if taken <= order.steps else ()
    return (
        min(order.batches.rows_after(taken), order.total_rows),
        order.blend_until(taken) if isinstance(order, Order) else order.identity,
        list(map(schedule.learning_rate, steps)),
    )


def _differences(prefix: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[Change]:
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict) and key not in ("weight", "batch_size"):
            yield from _differences(f"{prefix}{key}.", before, after)
        elif before != after:
            yield f"{prefix}{key}", before, after
        elif (key in old) != (key in new) and prefix.startswith(_CONFIG):  # There, null is not the default.
            yield f"{prefix}{key}", old.get(key, "unset"), new.get(key, "unset")


def _under(change: Change, sections: tuple[str, ...]) -> bool:
    return any(f"{change[0]}.".startswith(f"{section}.") for section in sections)
