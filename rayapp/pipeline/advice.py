"""What to do after a refused change or a divergence. Each piece of advice names overrides that are then accepted."""

import bisect
import itertools
import json
import math
import shlex
from collections.abc import Iterator

from rayapp import storage
from rayapp.data.order.streaming import order_of
from rayapp.errors import Diverged, UserError
from rayapp.pipeline.branching import with_branch_point
from rayapp.recipe import Recipe
from rayapp.recipe.schedule import warmup_steps
from rayapp.runs.best import Validations
from rayapp.runs.changes import Change, change_to_past, first_skip_changed, model_change
from rayapp.runs.folder import Frozen, RunFolder
from rayapp.runs.metrics import read_metrics
from rayapp.runs.results import RunResult

_LENGTHS = ("train.steps", "train.epochs", "train.tokens")
# A smaller rise in the validation loss may be noise.
_OVERFITTING = 0.01


def refusal(change: Change, run: RunFolder, frozen: Frozen, recipe: Recipe, taken: int) -> UserError:
    key, before, after = change
    return UserError(
        f"Changing {key} from {before!r:.80} to {after!r:.80} would alter the {taken:,} steps that the run "
        f"{recipe.name!r} has taken. {_way_on(key, run, frozen, recipe, taken)}"
    )


def _way_on(key: str, run: RunFolder, frozen: Frozen, recipe: Recipe, taken: int) -> str:
    afresh, schedule = "Choose another name to start afresh", order_of(*frozen).schedule
    if key in _LENGTHS and recipe.train.warmup_steps is None:  # The default depends on the length.
        warmup = warmup_steps(schedule.train, schedule.steps)
        fixed = recipe.model_copy(update={"train": recipe.train.model_copy(update={"warmup_steps": warmup})})
        if not change_to_past(frozen, fixed, taken):
            return f"To keep the warm-up that it had, add train.warmup_steps={warmup}."
    if recipe.train.init_from:
        afresh = f"Choose another name to branch from {recipe.train.init_from}"
    if key == "train.init_from" or recipe.train.cooldown or model_change(frozen.recipe, recipe):
        return f"{afresh}."
    latest, why = float(taken), ""
    if (first := first_skip_changed(frozen.recipe, recipe, frozen.branch_step)) <= taken:
        latest, why = first - 1, f" before step {first:,}"
    elif (constant := schedule.last_constant_step) and constant < taken and key in _LENGTHS:
        latest, why = constant, " before the decay"

    def has_steps_after(step: int) -> bool:
        branched = with_branch_point(frozen.corpus, frozen, step)
        return order_of(frozen.recipe.model_copy(update={"train": recipe.train}), branched).steps > step

    saved = run.checkpoints().steps()
    if key in _LENGTHS and saved and not has_steps_after(saved[-1]):
        saved = saved[: bisect.bisect_left(saved, True, key=lambda step: not has_steps_after(step))]
        why = why or " before the new end"
    if not (usable := [step for step in saved if step <= latest]):
        if not saved or first <= taken:
            return f"{afresh}: it has no checkpoint{why} to branch from."
        usable, why = saved, ""  # The jump in the learning rate will be announced.
    if not has_steps_after(usable[-1]):
        length = "tokens" if recipe.train.tokens else "epochs" if recipe.train.epochs else None
        why += f", with a larger train.{length}" if length else f", with train.steps above {usable[-1]:,}"
    return f"{afresh}, or branch from the last checkpoint{why}: {_branch(run, usable[-1])}"


def with_remedy(error: Diverged, run: RunFolder, recipe: Recipe) -> Diverged:
    train, saved, step = recipe.train, run.checkpoints().steps(), error.steps.stop - 1
    remedies = []
    if not train.skip_spikes and step > max(saved, default=0):
        skipped = json.dumps([*train.skip_steps, step], separators=(",", ":"))
        remedies.append(
            f"If that step's text is at fault (`rayapp peek {shlex.quote(run.uri)} --step {step}` shows it), "
            f"run again with {shlex.quote(f'train.skip_steps={skipped}')}, or with train.skip_spikes=true."
        )
    elif not train.skip_spikes and error.steps and len(saved) > 1:
        remedies.append("To go back and skip the last steps, run again with train.skip_spikes=true.")
    sound = {step: rate for step, rate in _sound_steps(run) if step + 1 <= error.steps.start}
    # The key is the peak, which a warm-up may not have reached, and a parent's may be higher.
    peak = min(train.learning_rate, max(sound.values(), default=math.inf))
    rate = f"train.learning_rate={peak / 2:.2g}"
    if train.cooldown:
        remedies.append(
            "A cooldown takes its parent's learning rate: branch from an earlier step under another name."
        )
    elif not saved:
        remedies.append(f"For a lower learning rate, run again with {rate}.")
    elif usable := [one for one in saved if one in sound]:
        remedies.append(f"For a lower learning rate, branch: {_branch(run, usable[-1])} {rate}")
    else:
        remedies.append(f"For a lower learning rate, start afresh: {_new_name(run)} {rate}")
    return Diverged(error.finding, " ".join([error.remedy, *remedies]).strip(), error.steps)


def _sound_steps(run: RunFolder) -> Iterator[tuple[int, float]]:
    """The steps, with their rates, whose update left the loss near its lowest."""
    lowest = math.inf
    for record, following in itertools.pairwise([*read_metrics(run), None]):
        assert record
        lowest = min(lowest, record.get("loss", math.inf))
        if (following or record).get("loss", math.inf) <= lowest + max(1, abs(lowest) / 2):
            yield record["step"], record["learning_rate"]


def _branch(run: RunFolder, step: int) -> str:
    return f"{_new_name(run)} {shlex.quote(f'train.init_from={run.name}@{step}')}"


def _new_name(run: RunFolder) -> str:
    names = (f"{run.name:.190}-{number}" for number in itertools.count(2))
    free = next(name for name in names if not storage.exists(storage.join(run.storage_root, name)))
    return shlex.quote(f"name={free}")


def closing_notes(run: RunFolder, frozen: Frozen, result: RunResult) -> Iterator[str]:
    """What a finished run's last line would hide: skipped steps, an early end, and a better step than the last."""
    train, skipped, losses = frozen.recipe.train, 0, {}
    validations = Validations(train.model_copy(update={"keep_best": True}))
    for record in read_metrics(run):
        if record["step"] > frozen.branch_step:
            skipped += record.get("skipped", False)
            if "validation_loss" in record:
                validations.add(record)
                losses[record["step"]] = record["validation_loss"]
    if skipped:
        yield f"{skipped:,} of {result.steps - frozen.branch_step:,} steps were skipped."
    if result.stopped_early:
        yield f"Stopped early at step {result.steps:,}, after {train.early_stop} validations without a gain."
    best, last = validations.best_step(), losses.get(result.steps, -math.inf)
    if result.best_step:
        yield f"The model is that of the best step, {result.best_step:,}."
    elif best and last - losses[best] > _OVERFITTING * abs(losses[best]):
        remedy = "Run again with train.keep_best=true to export that step."
        if not run.checkpoints().at(best):
            remedy = "That step has no checkpoint. train.keep_best=true keeps and exports a run's best."
        yield (
            f"Warning: the validation loss was lowest at step {best:,}, with {losses[best]:.3f}, and the "
            f"exported model has {last:.3f}. {remedy}"
        )
