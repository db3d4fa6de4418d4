"""What became of a source's examples, counted and in words."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from rayapp.data.chat.shapes import Dropped
from rayapp.data.chat.spans import Remark
from rayapp.data.shards.corpus import Rows

TOO_LONG = "too long"
RAW_NOTE = "are plain strings, which do not go through the model's chat template."
RENDERED_REMEDY = "Give the turns as 'messages', or name the markers in data.special_tokens."
TOKEN_REMEDY = "To keep one a token, name it in data.special_tokens."
_REASONS = {
    Dropped.NO_REPLY: "no reply",
    Dropped.EQUAL_SIDES: "equal sides",
    Dropped.NO_QUESTION: "no user turn to answer",
    Dropped.UNDESIRABLE: "labelled undesirable",
}

_LEFT_OUT = {
    "reasoning": "the chat template leaves out the earlier reasoning of",
    "last_reasoning": "the chat template leaves out the reasoning of the last reply in",
    "message": "the chat template leaves out the text or a tool call of a message in",
    "tools": "the chat template leaves out the tool definitions of",
    "system": "the chat template leaves out the system message of",
    "generation_prompt": "the chat template's generation prompt is not what precedes the last reply in",
    "column": "a field that 'columns' names is missing from",
    "passage": "data.sequence_length cuts off the end of the passage in",
}
_REMEDIES = {
    "last_reasoning": "To train it, set data.chat_template to one that writes it, such as chatml.",
    "generation_prompt": "The model will be prompted otherwise than it is trained. See whether "
    "data.template_arguments, such as enable_thinking, suit the records.",
}
_MOST_NAMES = 12


def drop_counts(table: np.ndarray, usable: np.ndarray) -> dict[str, int]:
    codes = Counter(table["dropped"][~usable].tolist())
    return {_REASONS.get(code, TOO_LONG): count for code, count in codes.most_common()}


def left_out_counts(table: np.ndarray, notes: Iterable[Mapping[str, int]] = ()) -> dict[str, int]:
    """`notes` are those of the shards' footers."""
    counts = Counter(
        {str(one.name).lower(): int(np.count_nonzero(table["remarks"] & int(one))) for one in Remark}
    )
    for some in notes:
        counts.update(some)
    return {what: count for what, count in counts.items() if count}


def remarks_on(rows: Rows) -> list[str]:
    cut = [f"{rows.cut:,} cut to data.sequence_length"] if rows.cut else []
    return describe_losses(rows.kept, cut, rows.dropped, rows.left_out)


def describe_losses(
    kept: int, cut: list[str], dropped: dict[str, int], left_out: dict[str, int], remedies: bool = True
) -> list[str]:
    """The remedies are for recipes."""
    losses = [*cut, *(f"{count:,} dropped ({reason})" for reason, count in dropped.items())]
    counted = [f"examples: {', '.join([f'{kept:,} kept', *losses])}."] * bool(losses)
    return counted + describe_notes(left_out, remedies=remedies)


def describe_notes(counts: Mapping[str, int], unit: str = "examples", remedies: bool = True) -> list[str]:
    """A key is a remark's name, a note's such as `raw`, or a kind and a name with a colon between them."""
    return [f"{note} {remedy * remedies}".rstrip() for note, remedy in _notes_and_remedies(counts, unit)]


def _notes_and_remedies(counts: Mapping[str, int], unit: str) -> Iterator[tuple[str, str]]:
    def named(kind: str) -> str:
        own = [(key.partition(":")[2], count) for key, count in counts.items() if key.startswith(f"{kind}:")]
        own.sort(key=lambda pair: (-pair[1], pair[0]))
        listed = [f"{name!r} in {count:,} {unit}" for name, count in own[:_MOST_NAMES]]
        return ", ".join(listed) + " and more" * (len(own) > _MOST_NAMES)

    if fields := named("unread without prompt"):
        yield (
            f"Warning: there is no prompt, and no shape reads these fields, so they are left out: {fields}.",
            "Map the prompt and the reply with the source's 'columns', as in {instruction: FIELD, output: FIELD}.",
        )
    if fields := named("unread"):
        yield (
            f"Warning: no shape reads these fields, so they are left out: {fields}.",
            "Map one with the source's 'columns', as in {input: FIELD}, or hide it there with {FIELD: null}.",
        )
    if fields := named("overruled"):
        yield (
            f"Warning: 'columns' names these fields, but others of the record are read instead: {fields}.",
            "Hide the others there, as in {messages: null}.",
        )
    if fields := named("setting"):
        yield (
            f"Warning: a record's own settings for the chat template are not used: {fields}.",
            "Give them for all records in data.template_arguments, or hide them in 'columns' with {FIELD: null}.",
        )
    if count := counts.get("empty"):
        yield f"Warning: {count:,} {unit} have an empty reply, so the model learns to say nothing there.", ""
    if count := counts.get("repeated prompt"):
        yield (
            f"Warning: in {count:,} {unit}, both sides begin with the prompt, so it is there twice.",
            "If they are whole texts, hide it in the source's 'columns' with {prompt: null}.",
        )
    for what, words in _LEFT_OUT.items():
        if what in counts:
            yield f"Warning: {words} {counts[what]:,} {unit}.", _REMEDIES.get(what, "")
    if count := counts.get("rendered"):
        yield (
            f"Warning: {count:,} {unit} look already rendered by a chat template, and their turn markers are "
            "read as ordinary text.",
            RENDERED_REMEDY,
        )
    if tokens := named("token"):
        yield (
            f"Note: the spelling of a special token is read as text: {tokens}.",
            TOKEN_REMEDY,
        )
    if count := counts.get("raw"):
        yield (
            f"Note: {count:,} {unit} {RAW_NOTE}",
            "To make turns of them, map the prompt with the source's 'columns', as in {instruction: prompt}.",
        )
