"""Check a recipe's sources, decide how each is read, and cut it into pieces."""

import json
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rayapp import storage
from rayapp.data.chat.examples import is_plain_text, parse_record
from rayapp.data.chat.record_shapes import standard_fields
from rayapp.data.chat.tool_schemas import tool_schemas
from rayapp.data.curate.groups import scored_numbers
from rayapp.data.languages import rules as languages
from rayapp.data.read.file_types import DELIMITED
from rayapp.data.read.files import SourceFiles, identity
from rayapp.data.read.fingerprints import fingerprint_files
from rayapp.data.read.formats import Fields, Unreadable
from rayapp.data.read.pieces import Piece, cut_into_pieces
from rayapp.data.read.reader import ExampleOptions, ReadOptions, Span, SpanReader
from rayapp.data.read.rewriting import Rewriting
from rayapp.data.read.sentences import sentences_in
from rayapp.data.read.transforms import Transform
from rayapp.data.shards.corpus import SourceShards
from rayapp.errors import UserError
from rayapp.recipe import Data, Recipe, Source

Pieces = dict[tuple[str, str], list[Piece]]
"""Keyed by a source's name, and 'train' or 'validation'."""


def cut_sources(
    recipe: Recipe,
    files: dict[str, SourceFiles],
    tokens_folder: str,
    example_options: ExampleOptions | None = None,
) -> Pieces:
    """`example_options` replace those that the recipe implies."""
    pieces, data = {}, recipe.data
    for name, found in sorted(files.items()):
        source = data.sources[name]
        reading = ReadOptions(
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
        examples = example_options or _example_options(recipe, source, found, reading)
        reading = replace(reading, examples=examples)
        for part, patterns in ("train", source.path), ("validation", source.validation):
            listed = getattr(found, part)
            if source.perturbation:  # A running generator meets the files in this order.
                listed = sorted(listed, key=lambda file: file.uri.rpartition("/")[2])
            key = storage.digest(patterns, source.exclude)
            fingerprints = fingerprint_files(listed, storage.join(tokens_folder, f"fingerprints/{key}.json"))
            pieces[name, part] = cut_into_pieces(listed, fingerprints, reading, _rules(reading))
        _try_first_record(name, pieces[name, "train"] or pieces[name, "validation"])
    return pieces


def curatable(
    data: Data, names: list[str], files: dict[str, SourceFiles], note: Callable[[str], None]
) -> list[str]:
    """Those of the named sources that hold documents, and not tokens or sentences."""
    others = [name for name in names if files[name].in_place or not data.sources[name].has_documents]
    for name in others:
        if data.sources[name].has_rules:
            raise UserError(f"data.sources.{name} holds tokens, and its rules need text.")
        note(
            f"Warning: {name} holds no documents of text, so curation leaves it out, and finds no copies of it."
        )
    return [name for name in names if name not in others]


def to_tokenize(data: Data, pieces: Pieces, curated: Container[str]) -> Pieces:
    """A curated source is rewritten for training, and validated on some of its own pieces as they were read."""
    changed = {}
    for name in (name for name, part in pieces if part == "train" and name in curated):
        source, own = data.sources[name], pieces[name, "train"]
        changed[name, "train"] = [piece.rewritten(Rewriting.of(source)) for piece in own]
        if data.split_shares[1] and not source.validation:
            changed[name, "validation"] = [own[number] for number in scored_numbers(len(own))]
    return pieces | changed


def _example_options(
    recipe: Recipe, source: Source, files: SourceFiles, reading: ReadOptions
) -> ExampleOptions | None:
    """None for a source of plain text. Among conversations, a source's first record decides that."""
    train, spec = recipe.train, recipe.train.spec
    names_text = source.column != "text" or source.format == "ids"
    if not spec.takes_examples or (spec.takes_conversations and names_text):
        return None
    rewards = train.grpo.rewards.values() if spec.samples else ()
    compared = {(one.numeric_answer or one.exact_match, bool(one.numeric_answer)) for one in rewards}
    answers = tuple(sorted((field, numeric) for field, numeric in compared if field))
    columns = tuple(sorted(source.columns.items()))
    options = ExampleOptions(spec.records, columns, source.system, answers, objective=train.objective)
    if spec.samples and (functions := train.grpo.tools.functions):
        return replace(options, tools=json.dumps(tool_schemas(functions)))
    if not spec.takes_conversations:
        return options
    listed = (file for file in files.train or files.validation if file.format != "text" or reading.transform)
    readers = (SpanReader(Span(file, file.size), replace(reading, examples=options)) for file in listed)
    first = next((one.value for reader in readers for one in reader if isinstance(one, Fields)), "")
    with suppress(Unreadable):  # It is reported with its line when it is read.
        if isinstance(first, dict) and standard_fields(first, options).question:
            return replace(options, question_tokens=recipe.data.sequence_length)
        if is_plain_text(first, options):
            return None
    return options


def _rules(reading: ReadOptions) -> list[object]:
    """What decides a piece's tokens besides its content and its format."""
    rules: list[object] = [reading.examples.identity] if reading.examples else []
    if reading.perturbation:
        rules += languages.identity(reading.perturbation)
    if reading.transform:
        rules.append([reading.transform.name, reading.transform.digest, reading.column])
    return rules


def _try_first_record(name: str, pieces: list[Piece]) -> None:
    """Find a wrong column or an empty source now, before a cluster is started for it."""
    reading = pieces[0].reading

    def interpret(record: Any) -> Any:
        if reading.examples:
            return parse_record(record, reading.examples)
        if reading.perturbation:
            needs_tags = not languages.language(reading.perturbation).rule
            return sentences_in(record, reading.column, True, needs_tags)
        return record

    readers = (SpanReader(span, reading, interpret) for piece in pieces for span in piece.spans)
    if not any(next(iter(reader), None) for reader in readers):
        also = f", or the transform {reading.transform.name} returns none of it" if reading.transform else ""
        raise UserError(f"data.sources.{name} is empty: its files hold no text{also}.")


def refuse_leaks(data: Data, found: dict[str, SourceFiles], frozen: dict[str, SourceShards]) -> None:
    """`found` has the sources that were just listed, and `frozen` those that a run has had from its start."""
    if not found or len(data.sources) == 1:
        return
    train = {name: [file.name for file in files.train] for name, files in found.items()}
    validated_by = {identity(file.name): name for name, files in found.items() for file in files.validation}
    for name, shards in frozen.items():
        train[name] = list(dict.fromkeys(file for shard in shards.train for file in shard.files))
        own_files = [] if shards.splits_documents else shards.validation
        validated_by |= {identity(file): name for shard in own_files for file in shard.files}

    # Each source is split on its own, so only sources that are wholly alike hold out the same rows.
    splits = {
        name: data.split_shares[0] < 1 and not source.validation for name, source in data.sources.items()
    }
    curated = set(data.curated)  # These hold out documents, and the others rows.
    identities = {name: [identity(file) for file in files] for name, files in train.items()}
    likeness = {
        name: storage.digest(
            identities[name], source.documents, bool(source.transform), splits[name], name in curated
        )
        for name, source in data.sources.items()
        if name in train
    }
    owners: dict[tuple[str, str], str] = {}
    for name, files in train.items():
        for file, same in zip(files, identities[name], strict=True):
            other = validated_by.get(same) or owners.setdefault((same, data.sources[name].column), name)
            unlike = other in likeness and likeness[other] != likeness[name]
            if same in validated_by or (unlike and (splits[name] or splits[other])):
                raise UserError(
                    f"{file} is in the sources {other} and {name}, so one would train on what the other "
                    "holds out. Leave it out of one with 'exclude'."
                )
