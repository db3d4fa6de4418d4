"""Notes on sources of plain text. They come from the beginnings of some files, so that tokenizing stays fast."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rayapp.data.chat.encoding import side_encoder
from rayapp.data.chat.record_notes import lost_text
from rayapp.data.examples.remarks import describe_notes
from rayapp.data.read.field_paths import folded, value_at
from rayapp.data.read.formats import BadRecord
from rayapp.data.read.pieces import Piece
from rayapp.data.read.records import Reading, Shaping, SpanReader
from rayapp.data.read.sources import Pieces
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError
from rayapp.recipe import Recipe

_FILES = 8
_RECORDS_OF_A_FILE = 2000
_SIZE_OF_A_FILE = 1 << 20
_PLAIN_TEXT = (
    "Note: this source is plain text, so all of it is trained and the chat template is not used. "
    "For conversations, give records with 'messages'."
)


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
                counts.update(side_encoder(tokenizer, tokens_folder).notes_on_text(text[:_SIZE_OF_A_FILE]))
        if among_chats and source.column == "text":
            hidden = {"text", *(folded(ours) for ours, theirs in source.columns.items() if not theirs)}
            for record in _sample(listed, replace(reading, shaping=Shaping("conversations"))):
                if isinstance(record, dict):
                    unused = lost_text(record, [str(value_at(record, "text"))], hidden, has_prompt=False)
                    counts.update(f"unread without prompt:{field[:60]}" for field in unused)
        plain = [_PLAIN_TEXT] if among_chats and tokenizer.chat else []
        notes[name] = (*plain, *describe_notes(counts, "sampled documents"))
    return notes


def _sample(pieces: list[Piece], reading: Reading) -> Iterator[Any]:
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
