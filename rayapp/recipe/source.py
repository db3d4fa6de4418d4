"""The keys of one source of data."""

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from pydantic import PositiveInt, WithJsonSchema, field_validator

from rayapp.recipe.curation import Filters, FiltersKey, Function, KeepKey, RedactKey, ScoresKey
from rayapp.recipe.languages import LanguageName
from rayapp.recipe.section import Paths, Section, Text, unknown_key

COLUMNS = (
    *("messages", "system", "tools", "instruction", "input", "output", "history"),
    *("prompt", "completion", "label", "chosen", "rejected", "margin", "answer", "reasoning"),
)
Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "wet", "conllu", "ids"]
_COLUMNS_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": ["string", "number", "null"]} for name in COLUMNS},
    "additionalProperties": {"type": "null"},
}


class Source(Section):
    path: Paths = []
    """A file, folder, glob or URI to train on, or a list of them."""
    validation: Paths = []
    """Files to validate on, in place of a share by `data.split`. Without `path`, the source is only scored."""
    exclude: Paths = []
    """Patterns for files or folders to leave out, such as `['*.png', tests]`."""
    weight: float | dict[int, float] | None = None
    """Its share of rows, or a schedule such as `{0: 1, 800: 3}`. Default: its size, or 1 if others have weights."""
    column: Text = "text"
    """The field or column that holds the text, or a dotted path to it, such as `meta.body`."""
    format: Literal["auto", Format] = "auto"
    """The format of all its files. `auto` goes by name or content. With `ids`, each line is decimal token ids."""
    documents: Literal["file", "paragraph", "line"] = "file"
    """What counts as one document in plain text."""
    quotes: bool = True
    """`false` reads quotation marks in CSV and TSV as ordinary text, for files that never quote a field."""
    header: list[Text] = []
    """The columns of CSV or TSV files that have no header, as in `[question, answer]`."""
    transform: Function | None = None
    """`module:function`, which turns each record into a record, several or none."""
    columns: Annotated[dict[Text, Text | None], WithJsonSchema(_COLUMNS_SCHEMA)] = {}
    """For conversations, our name for a field and the records' own, as in `{instruction: query}`."""
    system: Text | None = None
    """The system message of conversations that have none."""
    perturbation: LanguageName | None = None
    """A perturbed language, such as `reverse_full`, that its sentences are rewritten in."""
    filters: FiltersKey = Filters()
    """Rules that drop documents, as in `[gopher, c4, fineweb, module:function]`."""
    keep: KeepKey = {}
    """Conditions on signals, scores or the records' own fields, as in `{language: [en], words: {min: 50}}`."""
    scores: ScoresKey = {}
    """Signals of your own for `keep`, each from a classifier or a function."""
    redact: RedactKey = []
    """Replace `email`, `phone` or `ip` addresses with placeholders. `true` is all three."""
    max_tokens: PositiveInt | None = None
    """Keep a repeatable sample of whole documents, of up to this many tokens."""

    @field_validator("columns")
    @classmethod
    def _known_columns(cls, columns: dict[str, str | None]) -> dict[str, str | None]:
        # Any name may be mapped to null, which leaves that field out on purpose.
        for name in [name for name, theirs in columns.items() if theirs and name not in COLUMNS]:
            raise ValueError(
                f"{unknown_key(name, COLUMNS)} Write our name first, as in {{instruction: query}}."
            )
        return columns

    @field_validator("header", mode="wrap")
    @classmethod
    def _distinct_names(cls, header: Any, parse: Callable[[Any], list[str]]) -> list[str]:
        if not isinstance(header, list | tuple):
            raise ValueError(
                f"lists the columns of files without a header, as in [question, answer], not {header!r:.60}."
            )
        if len({name.strip() for name in parse(header)}) < len(header):
            raise ValueError(
                "names a column twice. Give each a name of its own, also those that are not used."
            )
        return parse(header)

    @field_validator("weight", mode="before")
    @classmethod
    def _number_or_schedule(cls, weight: Any) -> Any:
        if weight is None:
            return None
        schedule = weight if isinstance(weight, dict) else {0: weight}
        for step, value in schedule.items():
            if not str(step).isdecimal():
                raise ValueError(f"a schedule's keys are step counts, not {step!r}.")
            if type(value) not in (int, float) or not 0 <= value < math.inf:
                raise ValueError(f"a weight is a number of 0 or more, not {value!r}.")
        if 0 not in map(int, schedule):
            raise ValueError("a schedule starts at step 0, as in {0: 1, 800: 3}.")
        return weight

    def _conflicts(self) -> Iterator[str]:
        if not (self.path or self.validation):
            yield "'path' is required, or 'validation' for a source that is only scored."
        if not self.path and any(self.weight_schedule.values()):
            yield "a source without 'path' is for validation only, so it takes no weight."
        if self.perturbation and self.format == "ids":
            yield "a 'perturbation' rewrites sentences of text, and not ids."
        for name in [name for name in self.scores if name not in self.keep]:
            yield f"the score {name!r} decides nothing. Name it in 'keep', as in {{{name}: {{min: 3}}}}."
        if self.has_rules and not self.path:
            yield "no rule applies to validation files, and this source has no 'path'."
        if self.has_rules and not self.has_documents:
            yield "rules need documents of text, and so take no 'perturbation' and no ids."

    @property
    def has_rules(self) -> bool:
        return bool(self.filters != Filters() or self.keep or self.redact or self.max_tokens)

    @property
    def has_documents(self) -> bool:
        return not (self.perturbation or self.format == "ids")

    @property
    def weight_schedule(self) -> dict[int, float]:
        """Maps a number of steps taken to the weight from then on."""
        if isinstance(self.weight, dict):
            return self.weight
        return {0: int(bool(self.path)) if self.weight is None else self.weight}

    def weight_after(self, steps: int) -> float:
        schedule = self.weight_schedule
        return schedule[max(start for start in schedule if start <= steps)]

    def reads_like(self, other: "Source") -> bool:
        """Whether both give the same documents."""
        return self.model_dump(exclude={"weight"}) == other.model_dump(exclude={"weight"})
