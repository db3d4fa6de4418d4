"""Where a branch takes up its parent's data, and what the user should know of how it differs."""

import math
from collections.abc import Iterator
from dataclasses import replace

from rayapp.data.order.streaming import order_of
from rayapp.data.prepare.sources import cut_sources, to_tokenize
from rayapp.data.prepare.tasks import tasks_for
from rayapp.data.read.files import find_sources
from rayapp.data.shards.corpus import Corpus
from rayapp.errors import UserError
from rayapp.recipe import Recipe
from rayapp.recipe.schedule import UNUSED_IN_COOLDOWN
from rayapp.runs.changes import first_skip_changed
from rayapp.runs.folder import Frozen, RunFolder


def with_branch_point(corpus: Corpus, parent: Frozen, step: int) -> Corpus:
    contents = {name: source.content for name, source in corpus.sources.items() if source.train}
    return replace(corpus, branch=order_of(*parent).branch_point(step).following_renames(contents))


def branch_notes(recipe: Recipe, corpus: Corpus, parent: Frozen) -> Iterator[str]:
    order, before, train = order_of(recipe, corpus), parent.recipe, recipe.train
    branch, schedule = order.branch, order.schedule
    for name, position in order.positions.items():
        earlier = branch.sources.get(name)
        if (
            earlier
            and earlier.epochs
            and (earlier.content, earlier.order) != (position.content, position.order)
        ):
            changed = (
                "its kept documents have"
                if any(
                    one and one.curation for one in (corpus.sources[name], parent.corpus.sources.get(name))
                )
                else "its files have"
            )
            cause = changed if earlier.content != position.content else "its rows or their order have"
            yield f"{name} begins a new epoch, as {cause} changed. It may repeat text that {before.name} has seen."
    if schedule.steps <= branch.step:
        return
    if not math.isclose(schedule.learning_rate(branch.step), branch.learning_rate, rel_tol=1e-3):
        yield (
            f"Warning: the learning rate jumps from {branch.learning_rate:.3g} at step {branch.step:,} "
            f"to {schedule.learning_rate(branch.step + 1):.3g} at step {branch.step + 1:,}."
        )
    if train.cooldown:
        yield f"Cooling down from a learning rate of {branch.learning_rate:.3g}, until step {schedule.steps:,}."
        for key in UNUSED_IN_COOLDOWN:
            if getattr(train, key) not in (None, getattr(before.train, key)):
                yield f"Warning: train.{key} has no effect in a cooldown. To use it, set train.cooldown=null."
    both = train.model_copy(update={"skip_steps": [*before.train.skip_steps, *train.skip_steps]})
    if (step := first_skip_changed(before, recipe.model_copy(update={"train": both}), 0)) <= branch.step:
        yield f"Warning: train.skip_steps cannot change step {step:,}, which {before.name} took. Branch earlier."


def changed_input_notes(names: list[str], parent: Frozen, run: RunFolder) -> Iterator[str]:
    """`names` are the sources whose shards the branch takes over."""
    recipe, corpus = parent
    for name in names:
        source = corpus.sources[name]
        if any(
            shard.prefix for shard in (*source.train, *source.validation)
        ):  # Checked when they are opened.
            continue
        try:
            pieces = cut_sources(
                recipe, find_sources(recipe.data, [name], run.storage_root), run.tokens_folder
            )
        except UserError:
            yield f"The input of {name} cannot be read now. The branch keeps the shards of {recipe.name}."
            continue
        pieces = to_tokenize(recipe.data, pieces, [name] if source.curation else [])
        parts = [("train", source.train), ("validation", source.validation)]
        for part, shards in parts if recipe.data.sources[name].validation else parts[:1]:
            tasks = tasks_for(pieces[name, part], corpus.tokenizer, run.tokens_folder)
            if len(tasks) != len(shards) or any(
                # Examples from before checksums have ids that cannot be worked out again.
                shard.id not in (task.shard_id, task.unchecked_id) and (shard.checksum or not source.rows)
                for task, shard in zip(tasks, shards, strict=True)
            ):
                yield (
                    f"Warning: the input of {name} has changed since {recipe.name} began, and the branch keeps the old "
                    "shards. To train on new files, give them a source with a new name."
                )
                break
