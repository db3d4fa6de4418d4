"""Apply the rules, the copies and the sample to a group of pieces, and store what is selected."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rayapp import storage
from rayapp.data.curate import tables
from rayapp.data.curate.contamination import Contamination
from rayapp.data.curate.duplicates import CANDIDATE, COPY, HELD_OUT, VALIDATION_FILE, Shuffle
from rayapp.data.curate.fields import Field
from rayapp.data.curate.groups import KEPT, Group, Member
from rayapp.data.curate.language import OtherLanguage
from rayapp.data.curate.rules import Rule
from rayapp.data.curate.signals import Signals, require_same_documents
from rayapp.data.permutation import mix
from rayapp.data.read.pieces import Piece
from rayapp.data.shards import shard_file
from rayapp.data.shards.corpus import Shard
from rayapp.data.shards.selection import write_selection
from rayapp.errors import UserError

VALIDATION_COPY, DEDUPLICATE, MAX_TOKENS = LAST_REASONS = "validation_copy", "deduplicate", "max_tokens"
SAMPLE_ROUNDS, BITS_IN_A_ROUND = 4, 11
WHOLE_SAMPLE = 1 << SAMPLE_ROUNDS * BITS_IN_A_ROUND


def reason_names(rules: Sequence[Rule]) -> list[str]:
    """By the reason's number."""
    return ["", *(rule.name for rule in rules), *LAST_REASONS]


class _Layout:
    """Matches a piece's documents with the entries of its shard. A record may have made several examples, or none."""

    def __init__(self, piece: Piece, signals: Signals, shard: Shard, tokens_folder: str) -> None:
        self._shard, self._folder, identity = shard, tokens_folder, signals.identity
        table = shard_file.read_documents(storage.join(tokens_folder, shard_file.shard_name(shard.id)))
        self._lengths = np.diff(table["start"].astype(np.int64), append=shard.tokens)
        self._document_of = np.repeat(np.arange(len(signals)), identity["examples"])
        ours, theirs = (
            one["file"].astype(np.int64) << 40 | one["line"].astype(np.int64) for one in (identity, table)
        )
        if piece.reading.examples and shard.skipped:  # Some are records that the chat template refuses.
            self._document_of = self._document_of[np.isin(ours[self._document_of], theirs)]
            if len(self._document_of) > len(table):
                raise UserError(
                    f"The chat template refuses some of the records on one line of {piece.spans[0].file.name}, and "
                    "curation tells records apart by their line. Save the file as JSON Lines."
                )
        require_same_documents(piece, np.array_equal(ours[self._document_of], theirs))
        tokens = (
            table["first"].astype(np.int64) + table["second"] if piece.reading.examples else self._lengths
        )
        self.tokens = np.bincount(self._document_of, tokens, len(signals)).astype(np.int64)

    def select(self, documents: np.ndarray) -> dict[str, Any]:
        return vars(
            write_selection(self._shard.id, self._lengths, documents[self._document_of], self._folder)
        )


class _Judged(NamedTuple):
    member: Member
    signals: Signals
    reasons: np.ndarray
    originals: np.ndarray
    """For a copy, the number of the document that it is a copy of."""
    held_out: np.ndarray
    layout: _Layout | None


@dataclass(frozen=True)
class Judging:
    """A group with all that decides its verdicts, except the sample."""

    group: Group
    shuffle: Shuffle | None
    number: int
    """The group's place in the shuffle."""
    shards: Sequence[Shard]
    """One for each member. Empty if the source is not tokenized."""
    scored_shards: Sequence[Shard | None]
    """For each member that is validated on, its shard without any rewriting."""
    tokens_folder: str

    @property
    def identity(self) -> list[object]:
        shards = [one and one.id for one in (*self.shards, *self.scored_shards)]
        return [self.group.identity, self.shuffle and (self.shuffle.name, self.number), shards]

    def pieces(self) -> Iterator[_Judged]:
        group = self.group
        copies = self.shuffle.copies_in(self.number) if self.shuffle else np.empty(0, COPY)
        for member, signals in group.signals():
            reasons, held_out = group.reasons(signals), group.held_out(signals)
            originals = np.full(len(signals), -1)
            own = copies[
                slice(*np.searchsorted(copies["document"], [member.first, member.first + len(signals)]))
            ]
            held_out[own["document"][own["role"] == HELD_OUT] - member.first] = True
            for role, name in (CANDIDATE, DEDUPLICATE), (VALIDATION_FILE, VALIDATION_COPY):
                chosen = own[own["role"] == role]
                reasons[chosen["document"] - member.first] = len(group.rules) + 1 + LAST_REASONS.index(name)
                originals[chosen["document"] - member.first] = chosen["original"]
            layout = self.layout(member, signals, self.shards)
            yield _Judged(member, signals, reasons, originals, held_out, layout)

    def layout(self, member: Member, signals: Signals, shards: Sequence[Shard | None]) -> _Layout | None:
        shard = shards[member.number - self.group.members[0].number] if shards else None
        return _Layout(member.piece, signals, shard, self.tokens_folder) if shard else None


def _sample_keys(signals: Signals) -> np.ndarray:
    """The sample is the documents with the lowest of these. Equal texts differ by their line."""
    identity = signals.identity
    keys = mix(identity["original_key"] + mix(identity["line"].astype(np.uint64) << 20 | identity["file"]))
    return (keys % WHOLE_SAMPLE).astype(np.int64)


@dataclass(frozen=True)
class SampleTask:
    """Counts the kept tokens in equal ranges of sample keys, from `low` on."""

    judging: Judging
    low: int
    range_bits: int

    @property
    def name(self) -> str:
        return storage.digest("sample", self.judging.identity, self.low, self.range_bits)

    def run(self) -> list[int]:
        totals = np.zeros(1 << BITS_IN_A_ROUND, np.int64)
        for one in self.judging.pieces():
            assert one.layout
            ranges = _sample_keys(one.signals) - self.low >> self.range_bits
            chosen = (one.reasons == KEPT) & (ranges >= 0) & (ranges < len(totals))
            np.add.at(totals, ranges[chosen], one.layout.tokens[chosen])
        return totals.tolist()


@dataclass(frozen=True)
class VerdictTask:
    judging: Judging
    sample_below: int

    @property
    def name(self) -> str:
        return storage.digest("verdicts", self.judging.identity, self.sample_below)

    def run(self) -> list[dict[str, Any]]:
        """The counts and files of each piece that has documents."""
        return list(map(self._store, self.judging.pieces()))

    def _store(self, judged: _Judged) -> dict[str, Any]:
        member, signals, reasons, originals, held_out, layout = judged
        group, last = self.judging.group, len(reason_names(self.judging.group.rules)) - 1
        reasons[(reasons == KEPT) & (_sample_keys(signals) >= self.sample_below)] = last
        file = f"{storage.digest(self.name, member.number - group.members[0].number)}.verdicts"
        tables.write(group.folder, file, [{"reason": reasons, "original": originals}])

        def by_reason(weights: np.ndarray | None = None) -> list[int]:
            return np.bincount(reasons, weights, last + 1).astype(np.int64).tolist()

        result: dict[str, Any] = {
            "verdicts": file,
            "documents": by_reason(),
            **_observations(group, signals, reasons),
        }
        result["held_out"] = int(np.count_nonzero(held_out & (reasons == KEPT)))
        if layout:
            result |= {
                "tokens": by_reason(layout.tokens),
                "train": layout.select((reasons == KEPT) & ~held_out),
            }
        if scored := self.judging.layout(member, signals, self.judging.scored_shards):
            result["validation"] = scored.select(group.for_validation(member, signals))
        return result


def _observations(group: Group, signals: Signals, reasons: np.ndarray) -> dict[str, Any]:
    """Counts that the user may need to be told of. Those in lists are by rule."""
    found: dict[str, Any] = {"lacking": [], "spared": 0, "contaminated": {}, "no_number": {}}
    spared = np.zeros(len(signals), bool)
    for number, rule in enumerate(group.rules, 1):
        values = rule.values(signals)
        found["lacking"].append(int(np.count_nonzero(rule.lacking(values))))
        if isinstance(rule.measure, Field):
            texts = signals.of(rule.measure)["text"]
            for index in np.flatnonzero(rule.lacking(values) & (texts != ""))[:1].tolist():
                found["no_number"][rule.name] = [
                    texts[index][:60],
                    *(int(signals.identity[key][index]) for key in ("file", "line")),
                ]
        spared |= rule.fails(signals)[1]
        if isinstance(rule.measure, Contamination):
            files, counts = np.unique(values[reasons == number], return_counts=True)
            found["contaminated"] = dict(zip(map(str, files), counts.tolist(), strict=True))
    found["spared"] = int(np.count_nonzero(spared & (reasons == KEPT)))
    if any(rule.published for rule in group.rules):
        languages, size = signals.of(OtherLanguage())["language"], len(reason_names(group.rules))
        found["languages"] = {
            one: np.bincount(reasons[languages == one], minlength=size).tolist()
            for one in sorted(set(languages))
        }
    return found
