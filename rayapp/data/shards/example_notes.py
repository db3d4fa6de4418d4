"""Count the examples that were dropped or lost something, and describe them for the user."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from rayapp.data.chat.examples import Dropped
from rayapp.data.chat.reply_spans import LeftOut
from rayapp.data.shards.corpus import Rows

TOO_LONG = "too long"
_REASONS = {
    Dropped.NO_REPLY: "no reply",
    Dropped.EQUAL_SIDES: "equal sides",
    Dropped.NO_QUESTION: "no user turn to answer",
    Dropped.UNDESIRABLE: "labelled undesirable",
}
_LEAVES_OUT = "Warning: the chat template leaves out"
# Each note's text, with $ for its counts, and its remedy. Shards and runs hold the keys.
_NOTES = {
    "unread without prompt": (
        "Warning: there is no prompt, and no shape reads these fields, so they are left out: $.",
        "Map the prompt and the reply with the source's 'columns', as in {instruction: FIELD, output: FIELD}.",
    ),
    "unread": (
        "Warning: no shape reads these fields, so they are left out: $.",
        "Map one with the source's 'columns', as in {input: FIELD}, or hide it there with {FIELD: null}.",
    ),
    "overruled": (
        "Warning: 'columns' names these fields, but others of the record are read instead: $.",
        "Hide the others there, as in {messages: null}.",
    ),
    "setting": (
        "Warning: a record's own settings for the chat template are not used: $.",
        "Give them for all records in data.template_arguments, or hide them in 'columns' with {FIELD: null}.",
    ),
    "empty": ("Warning: $ have an empty reply, so the model learns to say nothing there.", ""),
    "repeated prompt": (
        "Warning: in $, both sides begin with the prompt, so it is there twice.",
        "If they are whole texts, hide it in the source's 'columns' with {prompt: null}.",
    ),
    "reasoning": (f"{_LEAVES_OUT} the earlier reasoning of $.", ""),
    "last_reasoning": (
        f"{_LEAVES_OUT} the reasoning of the last reply in $.",
        "To train it, set data.chat_template to one that writes it, such as chatml.",
    ),
    "message": (f"{_LEAVES_OUT} the text or a tool call of a message in $.", ""),
    "tools": (f"{_LEAVES_OUT} the tool definitions of $.", ""),
    "system": (f"{_LEAVES_OUT} the system message of $.", ""),
    "generation_prompt": (
        "Warning: the chat template's generation prompt is not what precedes the last reply in $.",
        "The model will be prompted otherwise than it is trained. See whether "
        "data.template_arguments, such as enable_thinking, suit the records.",
    ),
    "column": ("Warning: a field that 'columns' names is missing from $.", ""),
    "passage": ("Warning: data.sequence_length cuts off the end of the passage in $.", ""),
    "rendered": (
        "Warning: $ look already rendered by a chat template, and their turn markers are read as ordinary text.",
        "Give the turns as 'messages', or name the markers in data.special_tokens.",
    ),
    "token": (
        "Note: the spelling of a special token is read as text: $.",
        "To keep one a token, name it in data.special_tokens.",
    ),
    "raw": (
        "Note: $ are plain strings, which do not go through the model's chat template.",
        "To make turns of them, map the prompt with the source's 'columns', as in {instruction: prompt}.",
    ),
}
_MOST_NAMES = 12


def drop_counts(table: np.ndarray, usable: np.ndarray) -> dict[str, int]:
    codes = Counter(table["dropped"][~usable].tolist())
    return {_REASONS.get(code, TOO_LONG): count for code, count in codes.most_common()}


def left_out_counts(table: np.ndarray, notes: Iterable[Mapping[str, int]] = ()) -> dict[str, int]:
    """Count the examples by what was left out of them. `notes` are from the shards' footers."""
    flags = table["left_out"]
    counts = Counter({str(one.name).lower(): int(np.count_nonzero(flags & int(one))) for one in LeftOut})
    for some in notes:
        counts.update(some)
    return dict(+counts)


def describe_rows(rows: Rows) -> list[str]:
    cut = [f"{rows.cut:,} cut to data.sequence_length"] if rows.cut else []
    return describe_losses(rows.kept, cut, rows.dropped, rows.left_out)


def describe_losses(
    kept: int, cut: list[str], dropped: dict[str, int], left_out: dict[str, int], remedies: bool = True
) -> list[str]:
    """Describe what was cut, dropped and left out. The remedies name keys of a recipe."""
    losses = [*cut, *(f"{count:,} dropped ({reason})" for reason, count in dropped.items())]
    counted = [f"examples: {', '.join([f'{kept:,} kept', *losses])}."] * bool(losses)
    return counted + describe_notes(left_out, remedies=remedies)


def describe_notes(counts: Mapping[str, int], unit: str = "examples", remedies: bool = True) -> list[str]:
    """A key of `counts` is a kind of note, alone or with a colon and the name of a field or a token."""
    notes = []
    for kind, (text, remedy) in _NOTES.items():
        named = sorted((-n, key.partition(":")[2]) for key, n in counts.items() if key.startswith(f"{kind}:"))
        listed = ", ".join(f"{name!r} in {-n:,} {unit}" for n, name in named[:_MOST_NAMES])
        listed += " and more" * (len(named) > _MOST_NAMES)
        if counted := f"{counts[kind]:,} {unit}" if counts.get(kind) else listed:
            notes.append(f"{text.replace('$', counted)} {remedy * remedies}".rstrip())
    return notes
