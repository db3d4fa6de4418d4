"""From the files of some sources to their shards: what is there already, and what is left to do."""

import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rayapp import storage
from rayapp.data import shards
from rayapp.data.chat.shapes import Shaping, is_plain_text, question_in, read_examples
from rayapp.data.corpus import Shard, SourceShards
from rayapp.data.files import SourceFiles
from rayapp.data.fingerprints import fingerprint_files
from rayapp.data.footers import FooterCache
from rayapp.data.formats import Fields, Unreadable
from rayapp.data.languages.rules import language
from rayapp.data.languages.sentences import sentences_in
from rayapp.data.pieces import Piece, cut_into_pieces
from rayapp.data.records import Reading, Span, SpanReader
from rayapp.data.tokenizer import StoredTokenizer
from rayapp.data.tokenizing import Map, ShardTask, tasks_for, try_first_example, with_generators
from rayapp.errors import UserError
from rayapp.recipe import Recipe, Source

Pieces = dict[tuple[str, str], list[Piece]]
"""By source, and by 'train' or 'validation'."""


def cut_sources(
    recipe: Recipe, files: dict[str, SourceFiles], tokens_folder: str, shaping: Shaping | None = None
) -> Pieces:
    """`shaping` replaces the one that the recipe implies."""
    pieces, data = {}, recipe.data
    for name, found in sorted(files.items()):
        source = data.sources[name]
        reading = Reading(
            source.column,
            source.documents,
            data.on_bad_record == "skip",
            source.quotes,
            None,
            source.perturbation,
        )
        reading = replace(reading, shaping=shaping or _shaping(recipe, source, found, reading))
        for part, listed, patterns in (
            ("train", found.train, source.path),
            ("validation", found.validation, source.validation),
        ):
            if source.perturbation:  # The order in which a running generator meets them.
                listed = sorted(listed, key=lambda file: file.uri.rpartition("/")[2])
            cache = storage.join(
                tokens_folder, "fingerprints", f"{storage.digest(patterns, source.exclude)}.json"
            )
            pieces[name, part] = cut_into_pieces(listed, fingerprint_files(listed, cache), reading)
        _try_first_record(name, pieces[name, "train"] or pieces[name, "validation"])
    return pieces


def _shaping(recipe: Recipe, source: Source, files: SourceFiles, reading: Reading) -> Shaping | None:
    """None for a source of plain text, which SFT tells by its first record."""
    objective = recipe.train.objective
    if objective == "pretrain" or (
        objective == "sft" and (source.column != "text" or source.format == "ids")
    ):
        return None
    rewards = recipe.train.grpo.rewards.values() if objective == "grpo" else ()
    answers = {
        (field, bool(one.numeric_answer))
        for one in rewards
        if (field := one.numeric_answer or one.exact_match)
    }
    shaping = Shaping(objective, tuple(sorted(source.columns.items())), source.system, tuple(sorted(answers)))
    if objective != "sft":
        return shaping
    spans = (Span(file, file.size) for file in files.train or files.validation if file.format != "text")
    records = (one for span in spans for one in SpanReader(span, replace(reading, shaping=shaping)))
    first = next((record.value for record in records if isinstance(record, Fields)), "")
    with suppress(Unreadable):  # It is reported with its line when it is read.
        if question_in(first, shaping):
            return replace(shaping, question_tokens=recipe.data.sequence_length)
        if is_plain_text(first, shaping):
            return None
    return shaping


def _try_first_record(name: str, pieces: list[Piece]) -> None:
    """A wrong column or an empty source is found here, before a cluster is started for it."""
    reading = pieces[0].reading
    interpret: Callable[[Any], Any] | None = None
    if reading.shaping:
        interpret = functools.partial(read_examples, shaping=reading.shaping)
    elif reading.perturbation:
        needs_tags = not language(reading.perturbation).rule
        interpret = functools.partial(
            sentences_in, column=reading.column, whole_lines=True, needs_tags=needs_tags
        )
    readers = (SpanReader(span, reading, interpret) for piece in pieces for span in piece.spans)
    if not any(next(iter(reader), None) for reader in readers):
        raise UserError(f"data.sources.{name} is empty: its files hold no text.")


class Preparation:
    """Holds the tasks that are still to run, and lists the sources' shards when none are."""

    def __init__(
        self, pieces: Pieces, tokenizer: StoredTokenizer, tokens_folder: str, stored: dict[str, int]
    ) -> None:
        """`stored` has the size of each file in the folder."""
        self._tasks = {key: tasks_for(listed, tokenizer, tokens_folder) for key, listed in pieces.items()}
        unique = {task.shard_id: task for listed in self._tasks.values() for task in listed}
        self._cache = FooterCache(tokens_folder, [tokenizer.fingerprint, sorted(pieces)], stored)
        finished = [task for shard_id, task in unique.items() if shards.shard_name(shard_id) in stored]
        footers = self._cache.read([task.shard_id for task in finished])
        # A shard that skipped records does not serve a recipe that wants to hear of them.
        self._footers = {
            task.shard_id: footer
            for task, footer in zip(finished, footers, strict=True)
            if task.piece.reading.skip_bad_records or not footer.skipped
        }
        self.pending = [task for shard_id, task in unique.items() if shard_id not in self._footers]
        for listed in self._tasks.values():
            if listed and listed[0].shard_id not in self._footers:
                try_first_example(listed[0])
        self.of_examples = {
            name for (name, _), listed in pieces.items() if listed and listed[0].reading.shaping
        }
        self.skip_notes: list[str] = []
        self.sample_files = list(
            dict.fromkeys(
                task.piece.spans[0].file.uri
                for listed in self._tasks.values()
                for task in listed[:1] + listed[-1:]
            )
        )
        """For finding out whether another node sees the input."""

    def ready(self, map: Map) -> list[ShardTask]:
        """The pending tasks, with what they must know of those before them."""
        ready = {task.shard_id: task for task in self.pending}
        for listed in self._tasks.values():
            last = max((number for number, task in enumerate(listed) if task.shard_id in ready), default=-1)
            ready |= {
                one.shard_id: one for one in with_generators(listed[: last + 1], map) if one.shard_id in ready
            }
        return list(ready.values())

    def finish(self, written: Iterable[tuple[str, shards.Footer]]) -> dict[str, SourceShards]:
        self._footers.update(written)
        self._cache.keep(self._footers)
        names = dict.fromkeys(name for name, _ in self._tasks)
        return {
            name: SourceShards(self._list(name, "train"), self._list(name, "validation")) for name in names
        }

    def _list(self, name: str, part: str) -> list[Shard]:
        listed, lines_before, first_skipped = [], 0, None
        for task in self._tasks[name, part]:
            footer, spans = self._footers[task.shard_id], task.piece.spans
            lines_before = lines_before if spans[0].start else 0
            names = [span.file.name for span in spans]
            plain_text = [span.file.format == "text" and not task.reads_ids for span in spans]
            listed.append(
                Shard(
                    task.shard_id,
                    footer.tokens,
                    footer.documents,
                    footer.skipped,
                    names,
                    plain_text,
                    lines_before,
                )
            )
            if footer.first_skipped and not first_skipped:
                file, line, cause = footer.first_skipped
                first_skipped = f"{names[file]}:{lines_before + line}: {cause}."
            lines_before += footer.lines
        if first_skipped:
            count = sum(shard.skipped for shard in listed)
            self.skip_notes.append(f"{name}: skipped {count:,} bad records. The first: {first_skipped}")
        if listed and not any(shard.documents for shard in listed):
            key = "validation" if part == "validation" else "path"
            raise UserError(
                f"data.sources.{name}.{key} is empty: its files hold no text. {first_skipped or ''}".strip()
            )
        return listed
