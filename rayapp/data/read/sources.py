"""Decide how each of a recipe's sources is read, and cut it into pieces."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from rayapp import storage
from rayapp.data.chat.shapes import is_plain_text, is_squad, read_examples
from rayapp.data.languages import rules as languages
from rayapp.data.languages.rules import language
from rayapp.data.languages.sentences import sentences_in
from rayapp.data.read.file_types import DELIMITED
from rayapp.data.read.files import SourceFiles
from rayapp.data.read.fingerprints import fingerprint_files
from rayapp.data.read.formats import Fields, Unreadable
from rayapp.data.read.pieces import Piece, cut_into_pieces
from rayapp.data.read.records import Reading, Shaping, Span, SpanReader
from rayapp.data.read.transforms import Transform
from rayapp.errors import UserError
from rayapp.recipe import Recipe, Source

Pieces = dict[tuple[str, str], list[Piece]]
"""Keyed by a source's name, and 'train' or 'validation'."""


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
            skip_bad_records=data.on_bad_record == "skip",
            quotes=source.quotes,
            perturbation=source.perturbation,
            header=tuple(source.header),
            transform=Transform.named(source.transform) if source.transform else None,
        )
        if source.header and not any(one.format in DELIMITED for one in (*found.train, *found.validation)):
            raise UserError(
                f"data.sources.{name}.header names the columns of CSV or TSV files, and the source has none. "
                "Set its 'format' to csv or tsv."
            )
        reading = replace(reading, shaping=shaping or _shaping(recipe, source, found, reading))
        for part, patterns in ("train", source.path), ("validation", source.validation):
            listed = getattr(found, part)
            if source.perturbation:  # A running generator meets the files in this order.
                listed = sorted(listed, key=lambda file: file.uri.rpartition("/")[2])
            key = storage.digest(patterns, source.exclude)
            fingerprints = fingerprint_files(listed, storage.join(tokens_folder, f"fingerprints/{key}.json"))
            pieces[name, part] = cut_into_pieces(listed, fingerprints, reading, _rules(reading))
        _try_first_record(name, pieces[name, "train"] or pieces[name, "validation"])
    return pieces


def _shaping(recipe: Recipe, source: Source, files: SourceFiles, reading: Reading) -> Shaping | None:
    """None for a source of plain text. Among conversations, a source's first record decides that."""
    train, spec = recipe.train, recipe.train.spec
    names_text = source.column != "text" or source.format == "ids"
    if not spec.takes_examples or (spec.takes_conversations and names_text):
        return None
    rewards = train.grpo.rewards.values() if spec.samples else ()
    compared = {(one.numeric_answer or one.exact_match, bool(one.numeric_answer)) for one in rewards}
    answers = tuple(sorted((field, numeric) for field, numeric in compared if field))
    columns = tuple(sorted(source.columns.items()))
    options = Shaping(spec.records, columns, source.system, answers, objective=train.objective)
    if not spec.takes_conversations:
        return options
    listed = (file for file in files.train or files.validation if file.format != "text" or reading.transform)
    readers = (SpanReader(Span(file, file.size), replace(reading, shaping=options)) for file in listed)
    first = next((one.value for reader in readers for one in reader if isinstance(one, Fields)), "")
    with suppress(Unreadable):  # It is reported with its line when it is read.
        if is_squad(first, options):
            return replace(options, question_tokens=recipe.data.sequence_length)
        if is_plain_text(first, options):
            return None
    return options


def _rules(reading: Reading) -> list[object]:
    """What decides a piece's tokens besides its content and its format."""
    rules: list[object] = [reading.shaping.identity] if reading.shaping else []
    if reading.perturbation:
        rules += languages.identity(reading.perturbation)
    if reading.transform:
        rules.append([reading.transform.name, reading.transform.digest, reading.column])
    return rules


def _try_first_record(name: str, pieces: list[Piece]) -> None:
    """Find a wrong column or an empty source now, before a cluster is started for it."""
    reading = pieces[0].reading

    def interpret(record: Any) -> Any:
        if reading.shaping:
            return read_examples(record, reading.shaping)
        if reading.perturbation:
            return sentences_in(record, reading.column, True, not language(reading.perturbation).rule)
        return record

    readers = (SpanReader(span, reading, interpret) for piece in pieces for span in piece.spans)
    if not any(next(iter(reader), None) for reader in readers):
        also = f", or the transform {reading.transform.name} returns none of it" if reading.transform else ""
        raise UserError(f"data.sources.{name} is empty: its files hold no text{also}.")
