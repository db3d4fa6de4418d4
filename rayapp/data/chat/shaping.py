"""Whether a source holds examples or plain text, and what is to be made of its records."""

from contextlib import suppress
from dataclasses import replace

from rayapp.data.chat.shapes import Shaping, is_plain_text, question_in
from rayapp.data.read.files import SourceFiles
from rayapp.data.read.formats import Fields, Unreadable
from rayapp.data.read.records import Reading, Span, SpanReader
from rayapp.recipe import Recipe, Source


def shaping_of(recipe: Recipe, source: Source, files: SourceFiles, reading: Reading) -> Shaping | None:
    """None for a source of plain text, which SFT tells by its first record."""
    spec = recipe.train.spec
    if not spec.takes_examples or (
        spec.takes_conversations and (source.column != "text" or source.format == "ids")
    ):
        return None
    rewards = recipe.train.grpo.rewards.values() if spec.samples else ()
    answers = {
        (field, bool(one.numeric_answer))
        for one in rewards
        if (field := one.numeric_answer or one.exact_match)
    }
    columns = tuple(sorted(source.columns.items()))
    shaping = Shaping(
        spec.records, columns, source.system, tuple(sorted(answers)), objective=recipe.train.objective
    )
    if not spec.takes_conversations:
        return shaping
    spans = (
        Span(file, file.size)
        for file in files.train or files.validation
        if file.format != "text" or reading.transform
    )
    records = (one for span in spans for one in SpanReader(span, replace(reading, shaping=shaping)))
    first = next((record.value for record in records if isinstance(record, Fields)), "")
    with suppress(Unreadable):  # It is reported with its line when it is read.
        if question_in(first, shaping):
            return replace(shaping, question_tokens=recipe.data.sequence_length)
        if is_plain_text(first, shaping):
            return None
    return shaping
