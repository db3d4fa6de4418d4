"""Keeps a model from being validated on text that an earlier run has trained it on."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from rayapp import storage
from rayapp.data.order.sources import NOTHING_HELD_OUT
from rayapp.data.read.files import identity
from rayapp.data.shards.corpus import HeldOut, Shard, SourceShards
from rayapp.errors import UserError
from rayapp.pipeline.locating import completed_name
from rayapp.recipe import Recipe
from rayapp.recipe.data import shares_of
from rayapp.runs.folder import Frozen, RunFolder
from rayapp.runs.model_names import find_run
from rayapp.runs.start import Start, parent_of

_MOST_ANCESTORS = 20


def ancestors(recipe: Recipe, start: Start) -> list[Frozen]:
    """The runs that the model has been through, latest first, as far as their folders can still be read."""
    found: list[Frozen] = []
    run = start.run
    with suppress(UserError, OSError):
        while len(found) < _MOST_ANCESTORS and (earlier := _previous(recipe, run)):
            found.append(start.frozen if start.frozen and earlier == start.owner else earlier.frozen())
            recipe, run = found[-1].recipe, earlier
    return found


def _previous(recipe: Recipe, run: RunFolder) -> RunFolder | None:
    if recipe.train.init_from:
        return parent_of(recipe.train.init_from, run.storage_root)
    origin = recipe.model.pretrained or recipe.model.initial_weights
    return find_run(re.sub("(/model|/adapter)?/*$", "", completed_name(origin, recipe))) if origin else None


def unknown_run_notes(recipe: Recipe, start: Start) -> Iterator[str]:
    """A model that was exported or copied out of its run's folder does not say what it was trained on."""
    origin, data = recipe.model.pretrained or recipe.model.initial_weights, recipe.data
    splits_text = data.split_shares[1] and not all(one.validation for one in data.sources.values())
    if not origin or start.owner or not splits_text or recipe.train.spec.takes_examples:
        return
    if storage.find(storage.join(origin, storage.MANIFEST)) and not _previous(recipe, start.run):
        yield (
            f"Warning: {origin} does not say what its run held out. If that run trained on the same files, the "
            "validation loss may be too low. Name the run itself, or give the sources 'validation' files."
        )


def keeping_held_out(
    name: str, source: SourceShards, recipe: Recipe, earlier: list[Frozen], note: Callable[[str], None]
) -> SourceShards:
    """Hold out what an earlier run on the same tokens did. Where that cannot be done, warn."""
    trained = [(run, shards, _held_out(shards, run.recipe)) for run, shards in _trained_sources(earlier)]
    own, alike = _held_out(replace(source, held_out=None), recipe), []
    for run, shards, held_out in trained:
        same_cut = (run.recipe.data.order == "rayapp") == (recipe.data.order == "rayapp")
        if _same_tokens(shards.train, source.train) and (same_cut or shares_of(held_out.split)[0] == 1):
            alike.append((run, shards, held_out))
    # A branch with validation files keeps its parent's rows all the same, so as to go on in their order.
    if alike and (recipe.train.init_from or not source.validation):
        source = replace(source, held_out=alike[0][2])
    if (kept := source.held_out) and not source.validation:
        run_name = alike[0][0].recipe.name if alike else "an earlier run"
        if shares_of(kept.split)[0] == 1 and shares_of(own.split)[0] < 1:
            note(
                f"Warning: {run_name} trained on all of {name}, so none of it is validated. Give it 'validation' files."
            )
        elif shares_of(kept.split) != shares_of(own.split):
            note(
                f"{name}: holding out what {run_name} did, with a split of {kept.split}, in place of data.split."
            )
        elif kept.length != own.length and recipe.data.order == "rayapp" and not source.rows:
            note(
                f"{name}: holding out what {run_name} did, in rows of at most {min(kept.length, own.length):,} tokens."
            )

    scored = source.validation or (source.train if shares_of((kept or own).split)[1] else [])
    for run, shards, held_out in trained:
        safe = not source.validation and held_out == kept and any(shards is one for _, one, _ in alike)
        if source.curation and shards.curation and source.splits_documents:
            safe = source.curation.held_out_below <= shards.curation.held_out_below
        if not safe and (file := _shared_file(shards.train, scored)):
            note(
                f"Warning: the run {run.recipe.name} has trained this model on {file}, so the validation loss of "
                f"{name} may be too low. Give the source 'validation' files that the model has not seen."
            )
            break
    return source


def _trained_sources(runs: list[Frozen]) -> Iterator[tuple[Frozen, SourceShards]]:
    for run in runs:
        for name, source in run.recipe.data.sources.items():
            if any(source.weight_schedule.values()):
                yield run, run.corpus.sources[name]


def _held_out(source: SourceShards, recipe: Recipe) -> HeldOut:
    length = recipe.data.sequence_length - recipe.train.max_new_tokens
    # Only rows of text in rayapp's order leave anything out of a source that has validation files.
    if source.held_out and not (source.validation and (source.rows or recipe.data.order != "rayapp")):
        return source.held_out
    return HeldOut(length, NOTHING_HELD_OUT if source.validation else recipe.data.split)


def _same_tokens(first: list[Shard], second: list[Shard]) -> bool:
    """A tokenizer that was exported and loaded again gives shards of other names."""
    return len(first) == len(second) > 0 and all(
        one.used.id == other.used.id
        or (
            (one.used.tokens, one.used.documents) == (other.used.tokens, other.used.documents)
            and _files([one]) == _files([other])
        )
        for one, other in zip(first, second, strict=True)
    )


def _shared_file(trained: list[Shard], scored: list[Shard]) -> str | None:
    ids, files = {shard.id for shard in trained}, _files(trained) if scored else set()
    return next(
        (file for shard in scored for file in shard.files if shard.id in ids or identity(file) in files), None
    )


def _files(shards: list[Shard]) -> set[str]:
    return set(map(identity, {file for shard in shards for file in shard.files}))
