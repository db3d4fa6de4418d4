"""How each of a recipe's sources is read, and its pieces."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rayapp import storage
from rayapp.data.chat.shapes import Shaping, read_examples
from rayapp.data.chat.shaping import shaping_of
from rayapp.data.languages.rules import language
from rayapp.data.languages.sentences import sentences_in
from rayapp.data.read.files import SourceFiles
from rayapp.data.read.fingerprints import fingerprint_files
from rayapp.data.read.pieces import Piece, cut_into_pieces
from rayapp.data.read.records import Reading, SpanReader
from rayapp.data.read.transforms import Transform
from rayapp.errors import UserError
from rayapp.recipe import Recipe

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
            header=tuple(source.header),
            transform=Transform.named(source.transform) if source.transform else None,
        )
        if source.header and not any(
            one.format in ("csv", "tsv") for one in (*found.train, *found.validation)
        ):
            raise UserError(
                f"data.sources.{name}.header names the columns of CSV or TSV files, and the source has none. "
                "Set its 'format' to csv or tsv."
            )
        reading = replace(reading, shaping=shaping or shaping_of(recipe, source, found, reading))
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
        also = f", or the transform {reading.transform.name} returns none of it" if reading.transform else ""
        raise UserError(f"data.sources.{name} is empty: its files hold no text{also}.")
