"""`peek --dropped`: examples of the documents that each rule drops."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rayapp.data.curate import tables
from rayapp.data.curate.documents import Batches
from rayapp.data.curate.fields import BETWEEN_ITEMS, Field, FilterFunction
from rayapp.data.curate.groups import KEPT, Member
from rayapp.data.curate.outcome import Outcome
from rayapp.data.curate.rules import DECONTAMINATE, EMPTY
from rayapp.data.curate.signals import Signals
from rayapp.errors import UserError
from rayapp.pipeline.curate import Verdicts
from rayapp.pipeline.inputs import connect_for_data, is_little_work
from rayapp.pipeline.measuring import Measuring
from rayapp.pipeline.repairs import repairing
from rayapp.recipe import Recipe
from rayapp.recipe.section import suggestion
from rayapp.reporting.progress import Progress


@dataclass(frozen=True)
class DroppedDocument:
    source: str
    rule: str
    origin: str
    """`file:line`."""
    cause: str
    """The signal's value, the benchmark's file, or the document that it is a copy of."""
    text: str


@repairing
def read_dropped(
    recipe: Recipe, rule: str | None, count: int, progress: Progress, local: bool
) -> list[DroppedDocument]:
    if count < 1:
        raise UserError(f"The number of documents to show is 1 or more, not {count}.")
    if not recipe.data.curated:
        raise UserError("This recipe has no rule that drops documents, such as filters, keep or deduplicate.")
    verdicts = Verdicts(recipe, progress)
    local = local or is_little_work(0, verdicts.measuring.pending_bytes)
    with connect_for_data(recipe, verdicts.run, local, progress) as cluster:
        selecting, outcomes = verdicts.find(cluster)
    known = list(dict.fromkeys(name for outcome, _ in outcomes for name in outcome.reasons[1:]))
    wanted = {name for name in known if not rule or f"{name}.".startswith(f"{rule.removeprefix('keep.')}.")}
    if not wanted:
        families = ", ".join(dict.fromkeys(one.rule for _, curation in outcomes for one in curation.rules))
        raise UserError(
            f"There is no rule {rule!r:.60}.{suggestion(str(rule), known) or f' There are {families}.'}"
        )
    members = [member for group in selecting.groups for member in group.members]
    examples = _Examples(verdicts.measuring, members)
    return [one for outcome, _ in outcomes for one in examples.of(outcome, wanted, count)]


class _Examples:
    def __init__(self, measuring: Measuring, members: list[Member]) -> None:
        """`members` are the pieces of all sources, in the order in which their documents are numbered."""
        self._measuring, self._members, self._folder = measuring, members, measuring.folder

    def of(self, outcome: Outcome, wanted: set[str], count: int) -> list[DroppedDocument]:
        """The first `count` of each wanted rule."""
        left = {
            number: count for number, name in enumerate(outcome.reasons) if number != KEPT and name in wanted
        }
        found: list[DroppedDocument] = []
        for member, result in zip(outcome.members, outcome.results, strict=True):
            if any(result["documents"][number] and more for number, more in left.items()):
                found += self._in_piece(outcome, member, result["verdicts"], left)
        return sorted(found, key=lambda one: outcome.reasons.index(one.rule))

    def _in_piece(
        self, outcome: Outcome, member: Member, file: str, left: dict[int, int]
    ) -> Iterator[DroppedDocument]:
        verdicts, signals = tables.read(self._folder, file), Signals(member.piece, self._folder)
        chosen: list[int] = []
        for number, count in left.items():
            chosen += (own := np.flatnonzero(verdicts["reason"] == number)[:count].tolist())
            left[number] -= len(own)
        piece, first = member.piece, 0
        for batch in Batches(piece, with_records=False):
            for index in sorted(one for one in chosen if first <= one < first + len(batch.texts)):
                number, document = int(verdicts["reason"][index]), batch.documents[index - first]
                text = (
                    document.text if piece.reading.examples else piece.rewriting.redacted(document.original)
                )
                cause = self._cause(outcome, number, signals, index, int(verdicts["original"][index]))
                yield DroppedDocument(
                    outcome.name, outcome.reasons[number], signals.place(index), cause, text
                )
            if (first := first + len(batch.texts)) > max(chosen):
                return

    def _cause(self, outcome: Outcome, number: int, signals: Signals, index: int, original: int) -> str:
        if original >= 0:
            member = self._members[
                bisect.bisect_right(self._members, original, key=lambda one: one.first) - 1
            ]
            return f"a copy of {Signals(member.piece, self._folder).place(original - member.first)}"
        if number > len(outcome.rules):
            return "not in the sample"
        rule = outcome.rules[number - 1]
        value = rule.values(signals)[index]
        if rule.name == DECONTAMINATE:
            return f"it shares words with {self._measuring.benchmarks[value]}"
        if rule.name == EMPTY or isinstance(rule.measure, FilterFunction):
            return "it has no text to train on" if rule.name == EMPTY else "the function returned False"
        if isinstance(rule.measure, Field):  # As the record has it.
            text = signals.of(rule.measure)["text"][index].replace(BETWEEN_ITEMS, ", ")
            return f"{rule.signal} is {text:.100}" if text else f"it has no {rule.signal}"
        if rule.lacking(np.array([value]))[0]:
            return f"it has no {rule.signal}"
        return f"{rule.signal} is {value:.100}" if rule.on_text else f"{rule.signal} is {value:,.6g}"
