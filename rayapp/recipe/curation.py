"""The keys that decide which documents are trained on. See docs/curation.md."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    StrictBool,
    StrictInt,
    field_validator,
    model_validator,
)

from rayapp.recipe.section import Paths, Section, Text, matching, suggestion, switchable

Share = Annotated[float, Field(ge=0, le=1)] | None
Limit = Annotated[float, Field(ge=0)] | None
Count = NonNegativeInt | None
Function = Annotated[
    Text, matching(r"\w+(\.\w+)*(?<!\.py):\w+", "is MODULE:FUNCTION, as in clean:record for a file clean.py")
]
Scalar = StrictBool | StrictInt | float | str
Personal = Literal["email", "phone", "ip"]

PUBLISHED_FILTERS = ("gopher", "c4", "fineweb")
SOURCE_RULES = ("filters", "keep", "scores", "redact", "max_tokens")
DATA_RULES = ("deduplicate", "decontaminate")


class Gopher(Section):
    """Gopher's rules (Rae et al., 2021). Each key is `min_` or `max_` and a signal's name. Null turns one off."""

    min_words: Count = 50
    """The fewest words. Punctuation is no word."""
    max_words: Count = 100_000
    """The most words."""
    min_mean_word_length: Limit = 3
    """In letters and digits. Only for English."""
    max_mean_word_length: Limit = 10
    """In letters and digits. Only for English."""
    max_hash_ratio: Limit = 0.1
    """`#` signs for each word."""
    max_ellipsis_ratio: Limit = 0.1
    """Ellipses for each word."""
    max_bullet_lines: Share = 0.9
    """The share of lines that begin with a bullet."""
    max_ellipsis_lines: Share = 0.3
    """The share of lines that end with an ellipsis."""
    min_alphabetic_words: Share = 0.8
    """The share of words and lone symbols that have a letter."""
    min_stop_words: Annotated[int, Field(ge=0, le=8)] | None = 2
    """How many of the, be, to, of, and, that, have and with occur. Only for English."""
    max_duplicate_paragraphs: Share = 0.3
    """The share of paragraphs that repeat an earlier one."""
    max_duplicate_paragraph_characters: Share = 0.2
    """The share of characters in those."""
    max_duplicate_lines: Share = 0.3
    """The share of lines that repeat an earlier one."""
    max_duplicate_line_characters: Share = 0.2
    """The share of characters in those."""
    max_top_2gram: Limit = 0.2
    """The share of characters in the most repeated run of 2 words."""
    max_top_3gram: Limit = 0.18
    """The same for 3 words."""
    max_top_4gram: Limit = 0.16
    """The same for 4 words."""
    max_duplicate_5grams: Share = 0.15
    """The share of characters in runs of 5 words that repeat an earlier run."""
    max_duplicate_6grams: Share = 0.14
    """The same for 6 words."""
    max_duplicate_7grams: Share = 0.13
    """The same for 7 words."""
    max_duplicate_8grams: Share = 0.12
    """The same for 8 words."""
    max_duplicate_9grams: Share = 0.11
    """The same for 9 words."""
    max_duplicate_10grams: Share = 0.1
    """The same for 10 words."""


class C4(Section):
    """C4's rules (Raffel et al., 2020). The first three keys remove lines, so a change to them tokenizes again."""

    line_punctuation: bool = True
    """Remove lines that do not end as a sentence does."""
    line_words: NonNegativeInt = 3
    """Remove lines with fewer words."""
    longest_word: PositiveInt = 1000
    """Remove lines with a word of more characters."""
    max_lorem_ipsum: Count = 0
    """How often `lorem ipsum` may occur in what is left."""
    max_curly_brackets: Count = 0
    """How often `{` may occur in what is left."""
    min_sentences: Count = 5
    """The fewest sentences in what is left."""


class FineWeb(Section):
    """The rules that FineWeb added to those of Gopher and C4 (Penedo et al., 2024)."""

    min_punctuated_lines: Share = 0.12
    """The share of lines that end as a sentence does."""
    max_short_lines: Share = 0.67
    """The share of lines of up to 30 characters."""
    max_duplicate_line_characters: Share = 0.01
    """The share of characters in lines that repeat an earlier one."""
    max_newline_ratio: Limit = 0.3
    """Line breaks for each word."""


class Filters(Section):
    gopher: Annotated[Gopher | None, switchable(Gopher)] = None
    """Gopher's rules on quality and repetition. `true` takes the published thresholds."""
    c4: Annotated[C4 | None, switchable(C4)] = None
    """C4's rules, which also remove lines."""
    fineweb: Annotated[FineWeb | None, switchable(FineWeb)] = None
    """FineWeb's rules on lines."""
    functions: list[Function] = []
    """Your own filters, as `module:function`. Each is given a record, and returns whether to keep it."""


def filters_by_name(filters: Any) -> Any:
    """Turn the short form, a list such as `[gopher, {c4: {line_words: 5}}, my:filter]`, into keys."""
    if not isinstance(filters, str | list):
        return filters
    keys: dict[str, Any] = {}
    for item in [filters] if isinstance(filters, str) else filters:
        if isinstance(item, dict):
            keys |= {name: {} if settings is None else settings for name, settings in item.items()}
        elif item in PUBLISHED_FILTERS:
            keys[item] = {}
        elif ":" in str(item):
            keys["functions"] = [*keys.get("functions", ()), item]
        else:
            hint = suggestion(str(item), PUBLISHED_FILTERS)
            raise ValueError(f"a filter is gopher, c4, fineweb or MODULE:FUNCTION, not {item!r:.60}.{hint}")
    return keys


class Condition(Section):
    min: float | str | None = None
    """The lowest value that is kept. It is a number, or a date such as `2020-01-31`."""
    max: float | str | None = None
    """The highest value that is kept."""
    one_of: list[Scalar] = []
    """The values that are kept. A list or a value in place of the condition means this."""
    none_of: list[Scalar] = []
    """The values that are dropped."""

    @field_validator("min", "max")
    @classmethod
    def _number_or_date(cls, bound: float | str | None) -> float | str | None:
        if isinstance(bound, str):
            if re.fullmatch(r"-?\d+(\.\d+)?", bound):
                return float(bound)
            try:
                datetime.fromisoformat(bound)
            except ValueError:
                raise ValueError(f"is a number, or a date such as 2020-01-31, not {bound!r:.60}.") from None
        return bound

    def _conflicts(self) -> Iterator[str]:
        low: Any = self.min
        high: Any = self.max
        if low is not None and high is not None:
            if type(low) is not type(high):
                yield "'min' and 'max' are both numbers, or both dates."
            elif (low[: len(high)] if isinstance(low, str) else low) > high:  # A date includes its times.
                yield "'min' is above 'max', so nothing would be kept."


def conditions_by_name(keep: Any, prefix: str = "") -> Any:
    """Spell out the short forms: a list for `one_of`, and `{metadata: {score: ...}}` for a dotted name."""
    if not isinstance(keep, dict):
        return keep
    conditions: dict[str, Any] = {}
    for name, one in keep.items():
        if one in ([], {"one_of": []}):
            raise ValueError(f"{prefix}{name} lists no value, so nothing would be kept.")
        nested = isinstance(one, dict) and one and one.keys().isdisjoint(Condition.model_fields)
        if nested and (name == "metadata" or all(isinstance(inner, dict | list) for inner in one.values())):
            conditions |= conditions_by_name(one, f"{prefix}{name}.")
        elif isinstance(one, dict):
            conditions[f"{prefix}{name}"] = one
        elif one is not None:
            conditions[f"{prefix}{name}"] = {"one_of": one if isinstance(one, list) else [one]}
    return conditions


class Score(Section):
    classifier: Text | None = None
    """A Hugging Face model for sequence classification: a hub name or a folder. It may stand alone for the score."""
    label: Text | None = None
    """The label whose probability is the score. Default: a model's only output, or the second of two."""
    function: Function | None = None
    """`module:function`, which is given a record and returns a number."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, score: Any) -> Any:
        return {"classifier": score} if isinstance(score, str) else score

    def _conflicts(self) -> Iterator[str]:
        yield from self._exactly_one_of("classifier", "function")
        if self.label and self.function:
            yield "'label' is for a classifier."


class Deduplicate(Section):
    method: Literal["exact", "near"] = "near"
    """`exact` drops equal texts, and `near` also those that MinHash finds alike."""
    ngram: Annotated[int, Field(ge=1, le=64)] = 5
    """The words in each of the runs that MinHash compares."""
    bands: Annotated[int, Field(ge=1, le=512)] = 14
    """Two documents are copies if they agree in one band. More bands find less similar ones."""
    rows: Annotated[int, Field(ge=1, le=64)] = 8
    """The hashes in a band. More rows find only more similar documents."""


class Decontaminate(Section):
    files: Annotated[Paths, Field(min_length=1)]
    """Files, folders, globs or URIs of the text that is not to be trained on, or names of lm-eval's tasks."""
    data: Text | None = None
    """A folder with those tasks' data. Default: that of `evaluate.tasks`, or else the hub."""
    words: Annotated[int, Field(ge=3, le=200)] = 13
    """The length of a shared run of words for which a document is dropped."""


def deduplicate_keys(value: Any) -> Any:
    return (
        {"method": value}
        if isinstance(value, str)
        else {}
        if value is True
        else None
        if value is False
        else value
    )


def decontaminate_keys(value: Any) -> Any:
    return None if value == [] else {"files": value} if isinstance(value, str | list) else value


def _kinds_to_redact(value: Any) -> Any:
    if isinstance(value, bool | None):
        return ["email", "phone", "ip"] if value else []
    return [value] if isinstance(value, str) else value


FiltersKey = Annotated[Filters, BeforeValidator(filters_by_name, Filters | Text | list[Text | Filters])]
KeepKey = Annotated[
    dict[Text, Condition],
    BeforeValidator(
        lambda keep: conditions_by_name({} if keep is None else keep),
        dict[Text, Condition | list[Scalar] | Scalar] | None,
    ),
]
ScoresKey = Annotated[
    dict[Text, Score],
    BeforeValidator(lambda scores: {} if scores is None else scores, dict[Text, Score | Text] | None),
]
RedactKey = Annotated[
    list[Personal], BeforeValidator(_kinds_to_redact, bool | Personal | list[Personal] | None)
]
DeduplicateKey = Annotated[
    Deduplicate | None,
    BeforeValidator(deduplicate_keys, Deduplicate | Literal["exact", "near"] | bool | None),
]
DecontaminateKey = Annotated[
    Decontaminate | None, BeforeValidator(decontaminate_keys, Decontaminate | Paths | None)
]
