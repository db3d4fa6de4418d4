"""Find out what kind of data some files hold, from a sample of their records."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from rayapp.data.chat.examples import is_plain_text, parse_record
from rayapp.data.chat.turns import RawText
from rayapp.data.read.columnar import texts_in
from rayapp.data.read.field_paths import value_at
from rayapp.data.read.file_types import DELIMITED
from rayapp.data.read.files import InputFile
from rayapp.data.read.formats import Fields, Unreadable
from rayapp.data.read.reader import ExampleOptions, ReadOptions, Span, SpanReader
from rayapp.data.shards.megatron_files import TokenFiles
from rayapp.errors import UserError, first_few
from rayapp.recipe.objectives import Records, default_objective

Kind = Records | Literal["tokens"]
KIND_NAMES: dict[Kind, str] = {
    "text": "plain text",
    "tokens": "Megatron's tokens",
    "conversations": "conversations",
    "pairs": "preference pairs",
    "labelled": "replies labelled good or bad",
    "prompts": "prompts with answers",
}

SAMPLED_FILES = 64
SAMPLED_CHARS = 2 << 20
_LEAST_RECORD_CHARS = 64  # What a record counts for at least, so that short ones are bounded too.
_SAMPLED_SPANS = 16
# The most specific first: a pair can also be read as each of the later kinds.
_EXAMPLE_KINDS: tuple[Records, ...] = ("pairs", "labelled", "conversations", "prompts")
# Among conversations a `label` may be a class, and among prompts an answer in text reads as a reply.
_ALSO_READ_AS = {("conversations", "labelled"), ("prompts", "conversations")}
_MARKED_ANSWER = re.compile(r"####\s*\W?\d|\\boxed")
_SHORT_FORMULA = re.compile(r"(?=.*\d)(?>\\[a-zA-Z]+|[a-zA-Z](?![a-zA-Z])|[\W\d_]){1,40}")
_PROSE = re.compile(r"[^\W\d]{2}\W+\w+\W+\w+\W+\w|[^\x00-\x7f]{8}")


@dataclass
class Sample:
    """What the start of one file holds."""

    file: InputFile
    kind: Kind
    complete: bool
    """Whether the sample is all of the file."""
    lengths: list[int]
    """The estimated tokens of each document or example."""
    column: str | None = None
    """The column that holds the text, in a file of records."""
    other_columns: list[str] = field(default_factory=list)
    """Columns that also hold sentences, but fewer."""
    has_turns: bool = False
    """Whether any example needs a chat template."""
    has_tools: bool = False
    """Whether any example has tools or reasoning, which many chat templates leave out."""
    numeric: bool = False
    """Whether the answers to prompts are numbers or formulas."""
    highest_id: int = 0
    """The highest token id that was seen, in Megatron's files."""


def sample_files(files: list[InputFile]) -> list[Sample]:
    """Sample files of every format, spread over the list. They must all hold one kind of data."""
    files = list({file.uri: file for file in files if file.size}.values())
    spread = files[:: len(files) // SAMPLED_FILES + 1] + list({file.format: file for file in files}.values())
    chosen = list(dict.fromkeys(spread))
    samples = [sample for file in chosen if (sample := _sample(file, SAMPLED_CHARS // len(chosen)))]
    if not samples:
        raise UserError("These files are empty: they hold no text and no records.")
    if other := next((one for one in samples if one.kind != samples[0].kind), None):
        raise _mixed(samples[0].file.name, samples[0].kind, other.file.name, other.kind)
    return samples


def _mixed(place: str, kind: Kind, other_place: str, other_kind: Kind) -> UserError:
    return UserError(
        f"{place} holds {KIND_NAMES[kind]}, but {other_place} holds {KIND_NAMES[other_kind]}. "
        "`rayapp init` writes a recipe for one kind of data, so give it the files of each kind apart."
    )


def _sample(file: InputFile, chars: int) -> Sample | None:
    """None for a file without records."""
    if file.format == "megatron":
        return _sample_tokens(file, chars)
    reading = ReadOptions(documents="line", examples=ExampleOptions("conversations"), may_skip=False)
    records, complete = _read(file, reading, chars)
    if not records:
        return None
    if all(isinstance(record.value, str) for record in records):
        return Sample(file, "text", complete, [_estimated_tokens(record.value) for record in records])

    kinds = [_kind_of(record.value) for record in records]
    commonest = Counter(kinds).most_common(1)[0][0]
    kind = commonest or "text"
    for record, other in zip(records, kinds, strict=True):
        # A bad record, or one that lacks its reply, is reported when it is read again.
        if other not in (kind, None, "prompts") and (kind, other) not in _ALSO_READ_AS:
            first = records[kinds.index(commonest)]
            raise _mixed(f"{file.name}:{first.line}", kind, f"{file.name}:{record.line}", other)
    if kind == "text":
        return _sample_text(file, records, complete, has_text_column=commonest == "text")
    return _sample_examples(file, records, complete, kind)


def _read(file: InputFile, reading: ReadOptions, chars: int) -> tuple[list[Fields], bool]:
    """The first records, up to about `chars` characters, and whether those are all."""
    records: list[Fields] = []
    for record in SpanReader(Span(file, file.size), reading):
        if chars <= 0:
            return records, False
        records.append(Fields(*record))
        chars -= max(_LEAST_RECORD_CHARS, sum(map(len, texts_in(records[-1].value))))
    return records, True


def _reread(
    file: InputFile, count: int, reading: ReadOptions, interpret: Callable[[Any], Any] | None = None
) -> list[Any]:
    """Read the sample as training will, so that a bad record gets the same message."""
    reader = SpanReader(Span(file, file.size), reading, interpret)
    return [value for _, value in itertools.islice(reader, count)]


def _kind_of(record: Any) -> Records | None:
    with suppress(Unreadable, RecursionError):
        if is_plain_text(record, ExampleOptions("conversations")):
            return "text"
    for kind in _EXAMPLE_KINDS:
        with suppress(Unreadable, RecursionError):
            parse_record(record, ExampleOptions(kind))
            return "text" if kind == "prompts" and _is_document(record) else kind
    return None


def _is_document(record: Any) -> bool:
    """Generated text is often stored beside its prompt."""
    return isinstance(value_at(record, "text"), str) and value_at(record, "answer") is None


def _sample_text(file: InputFile, records: list[Fields], complete: bool, has_text_column: bool) -> Sample:
    if not (columns := ["text"] if has_text_column else _prose_columns(records)):
        raise _unrecognised(file, records[0])
    column, *others = columns
    if file.format in DELIMITED and (len(column.split()) > 5 or column[-1] in ".?!。？！"):
        raise UserError(
            f"{file.name} seems to have no header: its first line holds {column!r:.60}. "
            "Add a line that names the columns."
        )
    texts = _reread(file, len(records), ReadOptions(column, may_skip=False))
    if not texts:
        raise UserError(f"{file.name}: the column {column!r} is empty.")
    return Sample(file, "text", complete, list(map(_estimated_tokens, texts)), column, others)


def _prose_columns(records: list[Fields]) -> list[str]:
    """The dotted paths that hold sentences in most records, the one with the most text first."""
    chars, counts = Counter[str](), Counter[str]()
    for record in records:
        for path, value in _leaves(record.value):
            if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
                return []  # A conversation that could not be read.
            if isinstance(value, str) and path.strip() and "://" not in value[:10]:
                chars[path] += len(value)
                counts[path] += bool(_PROSE.search(value[:1000]))
    return [path for path, _ in chars.most_common() if 2 * counts[path] >= len(records)]


def _leaves(record: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items() if isinstance(record, dict) else ():
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _unrecognised(file: InputFile, record: Fields) -> UserError:
    cause = ""
    try:
        parse_record(record.value, ExampleOptions("conversations", objective="a conversation"))
    except (Unreadable, RecursionError) as error:
        cause = f": {error}"
    message = f"{file.name}:{record.line}: found no column of sentences, and no conversation{cause}."
    if file.format in DELIMITED:
        message += " To predict a column of a table, see `rayapp ludwig init_config`."
    return UserError(message)


def _sample_examples(file: InputFile, records: list[Fields], complete: bool, kind: Records) -> Sample:
    def read(kind: Records, answers: tuple[tuple[str, bool], ...] = ()) -> list[Any]:
        """The examples that are not dropped."""
        example_options = ExampleOptions(kind, answers=answers, objective=default_objective(kind))
        reading = ReadOptions(examples=example_options, may_skip=False)
        found = _reread(file, len(records), reading, partial(parse_record, options=example_options))
        return [one.example for some in found for one in some if not isinstance(one.example, int)]

    has_math = all(_is_math(value_at(record.value, "answer")) for record in records)
    if kind == "conversations" and (has_math or not read(kind)):
        kind = "prompts"
    examples, numeric = read(kind), False
    if not examples:
        raise UserError(f"{file.name} holds no example to learn from: each lacks a question or a reply.")
    if kind == "prompts":
        answers = [example.metadata["record"].get("answer") for example in examples]
        if all(answer is None for answer in answers):
            names = first_few([repr(key) for key, _ in _leaves(records[0].value)], 12)
            raise UserError(
                f"{file.name} holds prompts, but no replies and no answers (found: {names}). Call that "
                "column 'output' or 'answer', or write a recipe that maps it with the source's 'columns'."
            )
        numeric = 2 * sum(map(_is_math, answers)) > len(answers)
        examples = read(kind, (("answer", numeric),))

    sides = [side for example in examples for side in example.sides]
    dialogues = [side for side in sides if not isinstance(side, RawText)]
    plain = (one.keys() <= {"role", "content", "weight"} for side in dialogues for one in side.turns)
    return Sample(
        file,
        kind,
        complete,
        [max(map(_estimated_tokens, example.sides)) for example in examples],
        has_turns=bool(dialogues),
        has_tools=any(side.tools for side in dialogues) or not all(plain),
        numeric=numeric,
    )


def _is_math(answer: Any) -> bool:
    """Whether it is a number or a short formula, or marks one as GSM8K and MATH do."""
    return bool(_SHORT_FORMULA.fullmatch(str(answer)) or _MARKED_ANSWER.search(str(answer)))


def _estimated_tokens(content: Any) -> int:
    """A rough count for an English tokenizer, which spends more on other scripts. Each text gets markers too."""
    tokens = 0.0
    for text in texts_in(content):
        english = len(text.encode("ascii", "ignore"))
        tokens += 2 + english / 3.5 + (len(text.encode(errors="replace")) - english) / 1.5
    return round(tokens)


def _sample_tokens(file: InputFile, count: int) -> Sample | None:
    if not (total := (files := TokenFiles.open(file.uri)).tokens):
        return None
    stride, length = -(-total // _SAMPLED_SPANS), -(-min(count, total) // _SAMPLED_SPANS)
    ids = files.read([(start, min(start + length, total)) for start in range(0, total, stride)])
    return Sample(file, "tokens", len(ids) == total, [total], highest_id=int(ids.max()))
