"""Add up a source's verdicts, and find what the user should be warned of."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rayapp.data.curate.documents import Batches
from rayapp.data.curate.fields import OWN_FIELDS, Field, FilterFunction, field_of
from rayapp.data.curate.groups import KEPT, DocumentSplit, Member, scored_numbers
from rayapp.data.curate.rules import BUILT_IN, EMPTY, Rule
from rayapp.data.curate.verdicts import DEDUPLICATE, MAX_TOKENS, reason_names
from rayapp.data.shards.corpus import SourceShards
from rayapp.data.shards.curation import Curation, Histogram, RuleCount
from rayapp.data.shards.selection import Selection
from rayapp.errors import UserError, first_few
from rayapp.recipe import Data
from rayapp.recipe.section import suggestion

_NEARLY_ALL = 0.9
_FEWEST_TO_WARN, _NOTABLE_SHARE = 10, 0.15


class NothingLeft(UserError):
    """The rules keep no document of a source to train on."""


@dataclass(frozen=True)
class Outcome:
    """What became of one source."""

    name: str
    rules: Sequence[Rule]
    split: DocumentSplit
    has_validation_files: bool
    members: Sequence[Member]
    """Its pieces that have documents."""
    results: Sequence[dict[str, Any]]
    """What `VerdictTask` gave for each."""

    @property
    def reasons(self) -> list[str]:
        return reason_names(self.rules)

    def _total(self, key: str) -> Any:
        return np.sum([one[key] for one in self.results], axis=0).tolist() if key in self.results[0] else None

    def summary(
        self, data: Data, benchmarks: list[str], histograms: list[Histogram], warnings: list[str]
    ) -> Curation:
        documents, tokens = self._total("documents"), self._total("tokens")
        asked_for = {DEDUPLICATE: data.deduplicate, MAX_TOKENS: data.sources[self.name].max_tokens}
        asked_for |= {rule.name: rule.name != EMPTY for rule in self.rules}
        counts = [
            RuleCount(name, documents[number], _left(documents, number), tokens and _left(tokens, number))
            for number, name in enumerate(self.reasons)
            if number != KEPT and (documents[number] or asked_for.get(name))
        ]
        matches = sum((Counter(one["contaminated"]) for one in self.results), Counter[str]())
        contaminated = {file: matches[str(number)] for number, file in enumerate(benchmarks)}
        warnings = [
            *warnings,
            *self._drastic_rules(counts),
            *self._lacking_fields(sum(documents)),
            *self._other_languages(),
        ]
        totals = sum(documents), tokens and sum(tokens)
        held_out = self._total("held_out"), self.split.validation_below
        return Curation(*totals, counts, *held_out, contaminated, histograms, warnings)

    def selected(self, shards: SourceShards, curation: Curation) -> SourceShards:
        """`shards` are the source's before curation."""
        pairs = list(zip(self.members, self.results, strict=True))
        train = {member.number: Selection(**result["train"]) for member, result in pairs}
        if not any(one.documents for one in train.values()):
            worst = max(curation.rules, key=lambda one: one.dropped, default=None)
            cause = (
                f"{worst.rule} drops {worst.dropped:,} of its {curation.documents:,} documents"
                if worst
                else ""
            )
            held_out = f", and the {curation.kept:,} that are left are held out" * bool(curation.kept)
            raise NothingLeft(
                f"data.sources.{self.name} has nothing to train on: {cause}{held_out}. "
                "See them with `rayapp peek RECIPE --dropped`."
            )
        validation = shards.validation if self.has_validation_files else []
        if self.split.validation_below:
            own = {
                member.number: Selection(**result["validation"]) for member, result in pairs if member.scored
            }
            numbers = scored_numbers(len(shards.train))
            validation = [
                replace(one, selection=own.get(n)) for n, one in zip(numbers, shards.validation, strict=True)
            ]
        listed = [replace(shard, selection=train.get(number)) for number, shard in enumerate(shards.train)]
        return replace(shards, train=listed, validation=validation, curation=curation)

    def require_fields(self) -> None:
        """A field that no record has is a misspelling."""
        documents = sum(self._total("documents"))
        for rule, lacking in zip(self.rules, self._total("lacking"), strict=True):
            if isinstance(rule.measure, Field) and lacking == documents:
                raise UserError(
                    f"data.sources.{self.name}.keep.{rule.name}: {_why_lacking(rule, self.members[0])}"
                )

    def _drastic_rules(self, counts: list[RuleCount]) -> Iterator[str]:
        families: dict[str, list[RuleCount]] = {}
        published = {rule.name for rule in self.rules if rule.published}
        for count in (one for one in counts if one.rule != MAX_TOKENS):
            families.setdefault(
                count.rule.partition(".")[0] if count.rule in published else count.rule, []
            ).append(count)
        for name, own in families.items():
            dropped, worst = sum(one.dropped for one in own), max(own, key=lambda one: one.dropped)
            if dropped and dropped >= _NEARLY_ALL * (before := dropped + own[-1].documents):
                most = f", most of them by {worst.rule}" * (name != worst.rule)
                yield (
                    f"{name} drops nearly everything: {dropped:,} of {before:,} documents{most}. "
                    f"See them with `rayapp peek RECIPE --dropped {name}`."
                )
        for rule, dropped in zip(self.rules, self._total("documents")[1:], strict=False):
            if isinstance(rule.measure, FilterFunction) and not dropped:
                yield f"{rule.name} drops no document. It is given the whole record, and not its text alone."

    def _lacking_fields(self, documents: int) -> Iterator[str]:
        for rule, lacking in zip(self.rules, self._total("lacking"), strict=True):
            if lacking:
                kept = rule.accepts(np.array([""], object) if rule.on_text else np.array([np.nan]))[0]
                what, fate = "value" if rule.on_text else "number", "it keeps" if kept else "it drops"
                yield f"{rule.name} has no {what} in {lacking:,} of {documents:,} documents, and {fate} those.{self._first_without_number(rule)}"

    def _first_without_number(self, rule: Rule) -> str:
        for member, result in zip(self.members, self.results, strict=True):
            if example := result["no_number"].get(rule.name):
                text, file, line = example
                return f" {member.piece.spans[file].place(line)} has {text!r}."
        return ""

    def _other_languages(self) -> Iterator[str]:
        if spared := self._total("spared"):
            yield (
                f"{spared:,} documents in other languages are kept, although they fail rules that were made for "
                "English. To drop other languages, set keep: {language: [en]}."
            )
        counts: dict[str, Any] = {}
        for language, own in (
            pair for result in self.results for pair in result.get("languages", {}).items()
        ):
            counts[language] = np.add(counts.get(language, 0), own)
        english = counts.pop("", np.zeros(len(self.reasons)))
        for number, rule in enumerate(self.rules, 1):
            notable = max(_NOTABLE_SHARE, 2 * english[number] / max(1, english.sum()))
            hit = [
                f"{own[number]:,} of {own.sum():,} in {language}"
                for language, own in sorted(counts.items(), key=lambda pair: -pair[1][number] / pair[1].sum())
                if own[number] >= max(_FEWEST_TO_WARN, notable * own.sum())
            ]
            if rule.published and hit:
                yield f"{rule.name} was made for English, and drops {first_few(hit)}. To turn it off, set it to null."


def _left(by_reason: list[int], number: int) -> int:
    return by_reason[KEPT] + sum(by_reason[number + 1 :])


def _why_lacking(rule: Rule, member: Member) -> str:
    record = next(iter(Batches(member.piece, with_records=True))).documents[0].record
    if (value := field_of(record, rule.name)) not in (None, ""):
        return f"it is a number in no record. The first has {value!r:.60}."
    names = list(_paths(record)) if isinstance(record, dict) else []
    known = [*names, *(OWN_FIELDS + name for name in names if not name.startswith(OWN_FIELDS)), *BUILT_IN]
    has = (
        f"The first has {first_few([f'{name:.40}' for name in names], 20)}."
        if names
        else "They are plain text."
    )
    return f"it is no signal, and no record has such a field. {has}{suggestion(rule.name, known, 0.7)}"


def _paths(record: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in record.items():
        yield from (
            _paths(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [f"{prefix}{key}"]
        )
