"""A source's keys as a list of rules, each a condition on one signal."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayapp.data.curate.contamination import CLEAN, Contamination
from rayapp.data.curate.fields import (
    BETWEEN_ITEMS,
    Field,
    FilterFunction,
    ScoreFunction,
    as_number,
    as_text,
    as_year,
)
from rayapp.data.curate.language import Language, OtherLanguage, known_languages
from rayapp.data.curate.measure import Identity, Measure, WordCounts
from rayapp.data.curate.quality import C4Quality, FineWebQuality, GopherQuality
from rayapp.data.curate.repetition import LineRepetition, WordRepetition
from rayapp.data.curate.signals import Signals
from rayapp.data.read.transforms import Transform
from rayapp.errors import UserError
from rayapp.recipe import Source
from rayapp.recipe.curation import PUBLISHED_FILTERS, Condition

BUILT_IN: dict[str, Measure] = {
    signal: kind()
    for kind in (
        Identity,
        WordCounts,
        Language,
        GopherQuality,
        LineRepetition,
        WordRepetition,
        C4Quality,
        FineWebQuality,
    )
    for signal in kind.signals
}
DECONTAMINATE, EMPTY = "decontaminate", "empty"
_FOR_ENGLISH = ("mean_word_length", "stop_words")
# YAML reads these words as booleans, and one of them is the code of Norwegian.
_ALSO_SPELT = {"true": "yes", "false": "no"}


@dataclass(frozen=True)
class Rule:
    name: str
    signal: str
    measure: Measure
    condition: Condition
    spares: tuple[Measure, str] | None = None
    """The signal that marks the documents which the rule was not made for."""

    @property
    def identity(self) -> list[object]:
        spared = self.spares and self.spares[0].identity
        return [self.name, self.measure.identity, self.condition.model_dump(), spared]

    @property
    def measures(self) -> list[Measure]:
        # A published rule that drops other languages is warned of, even if it spares none.
        return [self.measure, *(self.spares or ())[:1], *[OtherLanguage()] * self.published]

    @property
    def published(self) -> bool:
        return self.name != self.signal and self.name.partition(".")[0] in PUBLISHED_FILTERS

    @property
    def bounds(self) -> tuple[float | None, float | None]:
        low, high = self.condition.min, self.condition.max
        return as_year(low) if isinstance(low, str) else low, as_year(high, end_of_day=True) if isinstance(
            high, str
        ) else high

    @property
    def on_text(self) -> bool:
        """Whether the signal is compared as text."""
        return self.signal == "language" or (isinstance(self.measure, Field) and self.bounds == (None, None))

    def values(self, signals: Signals) -> np.ndarray:
        columns = signals.of(self.measure)
        if not isinstance(self.measure, Field):
            return columns["value" if "value" in columns else self.signal]
        if isinstance(self.condition.min or self.condition.max, str):
            return np.array([self._year(text, signals, index) for index, text in enumerate(columns["text"])])
        return columns["text" if self.on_text else "value"]

    def _year(self, text: str, signals: Signals, index: int) -> float:
        try:
            return as_year(text) if text else np.nan
        except (ValueError, OverflowError):  # Day and month may be in either order.
            raise UserError(
                f"{signals.place(index)}: {self.signal} is {text!r:.60}, and is compared with a date. "
                "Write dates as 2020-01-31, if need be with the source's 'transform'."
            ) from None

    def lacking(self, values: np.ndarray) -> np.ndarray:
        return values == "" if self.on_text else np.isnan(values)

    def accepts(self, values: np.ndarray) -> np.ndarray:
        """A document that lacks the signal fails every condition except `none_of`."""
        condition, accepted = self.condition, np.ones(len(values), bool)
        low, high = self.bounds
        if low is not None:
            accepted &= values >= low
        if high is not None:
            accepted &= values <= high
        if condition.one_of:
            accepted &= self._among(values, condition.one_of)
        return accepted & ~self._among(values, condition.none_of) if condition.none_of else accepted

    def fails(self, signals: Signals) -> tuple[np.ndarray, np.ndarray]:
        """Which documents it drops, and which it would drop if it did not spare them."""
        failed = ~self.accepts(self.values(signals))
        spared = failed & (signals.of(self.spares[0])[self.spares[1]] if self.spares else False)
        return failed & ~spared, spared

    def _among(self, values: np.ndarray, listed: list[Any]) -> np.ndarray:
        if not self.on_text:
            return np.isin(
                values, np.array(list(map(as_number, listed))).astype(np.result_type(values, np.float16))
            )
        texts = set(map(as_text, listed))
        texts |= {_ALSO_SPELT[as_text(one)] for one in listed if isinstance(one, bool)}
        texts |= {f"{as_text(one)}.0" for one in listed if type(one) in (int, float)}  # As pandas writes it.
        return np.array([not texts.isdisjoint(one.split(BETWEEN_ITEMS)) for one in values], bool)


def rules_of(
    key: str, source: Source, classifiers: Mapping[str, Measure], contamination: Contamination | None
) -> list[Rule]:
    """In the order in which they apply. `classifiers` has the source's, by the name of their score."""
    rules = [*_published(source), *map(_own_filter, source.filters.functions)]
    for name, condition in source.keep.items():
        if name in source.scores:
            function = source.scores[name].function
            measure = ScoreFunction(Transform.named(function, "score")) if function else classifiers[name]
        else:
            measure = BUILT_IN.get(name) or Field(name)
        rules.append(rule := Rule(name, name, measure, condition))
        _require_fitting(f"{key}.keep.{name}", rule)
    rules.append(Rule(EMPTY, "characters", Identity(), Condition(min=1)))
    if contamination:
        rules.append(Rule(DECONTAMINATE, "benchmark", contamination, Condition(min=CLEAN)))
    return rules


def _published(source: Source) -> Iterator[Rule]:
    for family in PUBLISHED_FILTERS:
        for key, limit in getattr(source.filters, family) or ():
            end, _, signal = key.partition("_")
            if end in ("min", "max") and limit is not None:
                spares: tuple[Measure, str] | None = None
                if signal in _FOR_ENGLISH:
                    spares = OtherLanguage(), "other_language"
                elif signal in WordRepetition.signals:  # A few Chinese characters repeat by chance.
                    spares = WordCounts(), "unspaced"
                yield Rule(f"{family}.{key}", signal, BUILT_IN[signal], Condition(**{end: limit}), spares)


def _own_filter(name: str) -> Rule:
    return Rule(name, name, FilterFunction(Transform.named(name, "filter")), Condition(min=1))


def _require_fitting(key: str, rule: Rule) -> None:
    condition = rule.condition
    listed = [*condition.one_of, *condition.none_of]
    bounds = [one for one in (condition.min, condition.max) if one is not None]
    if isinstance(rule.measure, Field):
        return
    if rule.signal != "language":
        for value in (one for one in itertools.chain(listed, bounds) if isinstance(one, str)):
            raise UserError(f"{key}: {rule.signal} is a number, and cannot be compared with {value!r:.60}.")
    elif bounds:
        raise UserError(
            f"{key} lists languages, as in [en, de]. For the model's confidence, use language_score."
        )
    elif unknown := [one for one in listed if one is not False and one not in known_languages()]:
        raise UserError(
            f"{key}: {unknown[0]!r:.40} is none of the model's languages: {', '.join(known_languages())}. "
            "For the records' own field, write metadata.language."
        )
