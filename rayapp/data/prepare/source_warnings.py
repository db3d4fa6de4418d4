"""Warn of files and plain text that were probably not meant as they are read. Only samples are looked at."""

import csv
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rayapp.data.chat.record_notes import lost_text
from rayapp.data.languages.hops import unmarkable_verbs, warning_of_unmarkable
from rayapp.data.languages.rules import language
from rayapp.data.prepare.sources import Pieces
from rayapp.data.read import compression
from rayapp.data.read.field_paths import folded, value_at
from rayapp.data.read.files import InputFile, SourceFiles
from rayapp.data.read.formats import BadRecord
from rayapp.data.read.pieces import Piece
from rayapp.data.read.reader import ExampleOptions, ReadOptions, Span, SpanReader, first_bytes
from rayapp.data.read.sentences import sentences_in
from rayapp.data.shards.example_notes import describe_notes
from rayapp.data.tokenize.chat_encoding import chat_encoder
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError, first_few
from rayapp.recipe import Data, Recipe, Source

_BYPRODUCT = re.compile(
    r"(.*[._-])?((md5|sha\d*|b2|check)sums?(\.\w+)?)|.*\.(md5|sha\d+|crc|sfv|sig|torrent)|wget-log.*|nohup\.out"
    r"|.*(\.(bak|orig|tmp|lock|incomplete|crdownload|aria2|part|partial)|~)|cache-[0-9a-f]{16}.*\.arrow"
    r"|dataset_infos?\.json|dataset_dict\.json"
)
_DESCRIPTION = re.compile(r"(readme|licen[cs]e|copying|citation|notice|manifest)(\.\w+)?")
_TRAINING_NAME = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.I)
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|testing|validation|valid|val|dev|eval)(?![a-z])", re.I)
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^\n]*?"\s*:')
_HEADER = re.compile(rb'(\xef\xbb\xbf)?"?[a-zA-Z_]\w*+"?(?P<delimiter>[,;|\t])("?[a-zA-Z_]\w*+"?\2?)+\r?\n')
_SAMPLED_ROWS = 20
_SAMPLED_FILES = 32
_SAMPLED_SENTENCES = 2000
_FILES = 8
_RECORDS_OF_A_FILE = 2000
_SIZE_OF_A_FILE = 1 << 20
_PLAIN_TEXT = (
    "Note: this source is plain text, so all of it is trained and the chat template is not used. "
    "For conversations, give records with 'messages'."
)


def file_warnings(data: Data, found: dict[str, SourceFiles]) -> list[str]:
    return [
        f"{name}: {warning}"
        for name, files in found.items()
        if not files.in_place
        for warning in _warnings(data.sources[name], files)
    ]


def _warnings(source: Source, files: SourceFiles) -> Iterator[str]:
    names = (os.path.dirname(one.name) if one.format == "arrow" else one.name for one in files.left_out)
    if left_out := list(dict.fromkeys(names)):
        yield (
            f"of a saved data set, one split is read, and these are left out: {first_few(left_out)}. "
            "To use one, name it in 'path' or 'validation'."
        )
    for listed, use in ((files.train, "trained on"), (files.validation, "validated on")):
        if warning := warning_of_strays(listed, use):
            yield f"{warning} Leave them out with 'exclude'."
    # Source code has such names innocently.
    data_files = [one.name for one in files.train if one.format != "text" or ".txt" in one.name]
    if held_out := named_as_held_out(data_files):
        yield (
            f"these files are named as held-out data, but are trained on: {first_few(held_out)}. "
            "Name them in 'validation', or leave them out with 'exclude'."
        )
    if twice := _also_unpacked(files.train):
        yield (
            f"these files lie beside their unpacked copies, and both are trained on: {first_few(twice)}. "
            "Leave one out with 'exclude'."
        )
    every = [*files.train, *files.validation]
    if source.format == "auto" and not source.transform:
        texts = [file for file in every if file.format == "text" and file.size and not file.binary]
        heads = {one.name: first_bytes(one) for one in sorted(texts, key=lambda f: -f.size)[:_SAMPLED_FILES]}
        jsons = [name for name, head in heads.items() if _JSON.match(head)]
        tables = [name for name, head in heads.items() if _is_table(head)]
        for kind, formats, alike in ("JSON", "jsonl or json", jsons), ("tables", "csv or tsv", tables):
            if alike:
                yield (
                    f"these files look like {kind}, but are read as plain text: {first_few(alike)}. "
                    f"Set the source's 'format' to {formats}, or to text if that is meant."
                )
    if source.perturbation and not language(source.perturbation).rule:
        yield from _untagged_verbs(source, every[0])


def warning_of_strays(files: list[InputFile], use: str) -> str | None:
    """Warn of checksums and the like, a folder's own description, and plain text among files of records."""
    texts = [file for file in files if file.format == "text"]
    mostly_records = 2 * sum(file.size for file in texts) < sum(file.size for file in files)
    among_records = mostly_records or 2 * len(texts) < len(files)
    names = [
        file.name
        for file in files
        if file.binary
        or _BYPRODUCT.fullmatch(os.path.basename(file.inner_path).lower())
        or _DESCRIPTION.fullmatch(file.inner_path.lower())
        or (among_records and file.format == "text")
    ]
    warning = f"these files do not look like data, but are {use}: {first_few(names)}."
    return warning if names and len(files) > 1 else None


def named_as_held_out(paths: list[str]) -> list[str]:
    """The paths named as held-out data, if others are named for training. Folders that all share do not count."""
    parents = zip(*(path.rstrip("/").split("/")[:-1] for path in paths), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, parents)
    start = sum(len(names[0]) + 1 for names in shared)
    others = [path for path in paths if not _TRAINING_NAME.search(path[start:])]
    if len(others) == len(paths):
        return []
    return [path for path in dict.fromkeys(others) if _HELD_OUT_NAME.search(path[start:])]


def _also_unpacked(files: list[InputFile]) -> list[str]:
    names = {file.name for file in files}
    stems = ((file.name, *os.path.splitext(file.name)) for file in files if file.compression)
    return [name for name, stem, end in stems if end.lower() in compression.EXTENSIONS and stem in names]


def _is_table(head: bytes) -> bool:
    """Whether it begins with the names of columns, and rows that have as many cells."""
    if not (header := _HEADER.match(head)):
        return False
    lines = head.decode(errors="replace").splitlines()[:_SAMPLED_ROWS]
    with suppress(csv.Error):
        widths = [len(row) for row in csv.reader(lines, delimiter=header["delimiter"].decode()) if row]
        return len(widths) > 3 and len(set(widths[:-1])) == 1  # The last may be cut off.
    return False


def _untagged_verbs(source: Source, file: InputFile) -> Iterator[str]:
    span, reading = Span(file, file.size), ReadOptions(source.column, perturbation=source.perturbation)
    reader = SpanReader(span, reading, lambda one: sentences_in(one, source.column, True, needs_tags=True))
    with suppress(UserError):  # It is reported when the file is tokenized.
        sentences: Iterator[Any] = (one for record in reader for one in record[1])
        sample = list(itertools.islice(sentences, _SAMPLED_SENTENCES))
        if count := sum(unmarkable_verbs(one.words) for one in sample):
            yield warning_of_unmarkable(count, f"the first {len(sample):,} sentences of {file.name}")


def notes_on_text(
    recipe: Recipe, pieces: Pieces, tokenizer: StoredTokenizer, tokens_folder: str
) -> dict[str, tuple[str, ...]]:
    """The notes on each source of plain text, by its name."""
    notes, among_chats = {}, recipe.train.spec.takes_conversations
    for name in dict.fromkeys(name for name, _ in pieces):
        source, listed = recipe.data.sources[name], pieces[name, "train"] or pieces[name, "validation"]
        reading = listed[0].reading
        if reading.whole or tokenizer.decimal or source.format == "ids":
            continue
        counts: Counter[str] = Counter()
        for text in _sample(listed, reading):
            if "<" in text or "[" in text:  # Most text has neither, and needs no tokenizer.
                counts.update(chat_encoder(tokenizer, tokens_folder).notes_on_text(text[:_SIZE_OF_A_FILE]))
        if among_chats and source.column == "text":
            hidden = {"text", *(folded(ours) for ours, theirs in source.columns.items() if not theirs)}
            for record in _sample(listed, replace(reading, examples=ExampleOptions("conversations"))):
                if isinstance(record, dict):
                    unused = lost_text(record, [str(value_at(record, "text"))], hidden, has_prompt=False)
                    counts.update(f"unread without prompt:{field[:60]}" for field in unused)
        plain = [_PLAIN_TEXT] if among_chats and tokenizer.chat else []
        notes[name] = (*plain, *describe_notes(counts, "sampled documents"))
    return notes


def _sample(pieces: list[Piece], reading: ReadOptions) -> Iterator[Any]:
    spans = [span for piece in pieces for span in piece.spans if not span.start]
    for span in spans[:: -(-len(spans) // _FILES)]:
        if span.end and span.file.format != "parquet":
            span = replace(span, end=min(span.end, _SIZE_OF_A_FILE))
        size = 0
        with suppress(UserError):  # It is reported when the file is tokenized.
            for count, record in enumerate(SpanReader(span, replace(reading, skip_bad_records=True)), 1):
                if not isinstance(record, BadRecord):
                    yield record[1]
                    size += len(str(record[1]))
                if count >= _RECORDS_OF_A_FILE or size >= _SIZE_OF_A_FILE:
                    break
