"""A curated source, and its pieces in groups that one task can hold in memory."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from rayapp import storage
from rayapp.data.curate.rules import Rule
from rayapp.data.curate.signals import PieceCounts, Signals, piece_key
from rayapp.data.read.pieces import Piece

KEPT = 0
"""A document's reason is this, or the number of the rule that drops it, counted from 1."""
SCORED_PIECES = 64
FEWEST_DOCUMENTS_TO_SPLIT = 20
_KEYS_IN_A_GROUP = 1 << 23
_PIECES_IN_A_GROUP = 64


def scored_numbers(pieces: int) -> range:
    """The pieces whose held-out documents are validated on. More would only be more than is ever scored."""
    return range(0, pieces, -(-pieces // SCORED_PIECES) or 1)


class DocumentSplit(NamedTuple):
    """Documents whose hash is below the first bound are for validation, and from there to the second for test."""

    validation_below: int = 0
    test_below: int = 0

    @classmethod
    def of(cls, shares: Sequence[Fraction], counts: Sequence[PieceCounts]) -> "DocumentSplit":
        """It holds out at least one document. It holds out none of a source that has too few."""
        scored = [counts[number] for number in scored_numbers(len(counts))]
        below = max(int(shares[1] * (1 << 64)), min(one.lowest_key for one in scored) + 1)
        end, highest = below + int(shares[2] * (1 << 64)), max(one.highest_key for one in counts)
        enough = sum(one.documents for one in counts) >= FEWEST_DOCUMENTS_TO_SPLIT
        return cls(below, end) if shares[1] and enough and end <= highest else cls()


class Member(NamedTuple):
    piece: Piece
    number: int
    """Its place among the pieces of its source."""
    first: int
    """The number of its first document among those of all sources."""
    documents: int
    scored: bool


@dataclass(frozen=True)
class Group:
    source: str
    members: Sequence[Member]
    rules: Sequence[Rule]
    split: DocumentSplit
    folder: str
    validation_files: bool = False
    """Whether its documents only take part in deduplication, as those that no copy may be kept of."""

    @functools.cached_property
    def identity(self) -> str:
        pieces = [(piece_key(one.piece), one.scored) for one in self.members]
        return storage.digest(
            pieces, [rule.identity for rule in self.rules], self.split, self.validation_files
        )

    def signals(self) -> Iterator[tuple[Member, Signals]]:
        return ((one, Signals(one.piece, self.folder)) for one in self.members if one.documents)

    def reasons(self, signals: Signals) -> np.ndarray:
        """For each document, the first rule that it fails."""
        reasons = np.full(len(signals), KEPT, np.uint16)
        for number, rule in reversed(list(enumerate(self.rules, 1))):
            reasons[rule.fails(signals)[0]] = number
        return reasons

    def for_validation(self, member: Member, signals: Signals) -> np.ndarray:
        return (signals.identity["split_key"] < self.split.validation_below) & member.scored

    def held_out(self, signals: Signals) -> np.ndarray:
        return signals.identity["split_key"] < self.split.test_below


def in_groups(members: Sequence[Member], keys_each: int) -> Iterator[list[Member]]:
    group: list[Member] = []
    keys = 0
    for member in members:
        if group and (
            keys + member.documents * keys_each > _KEYS_IN_A_GROUP or len(group) == _PIECES_IN_A_GROUP
        ):
            yield group
            group, keys = [], 0
        group.append(member)
        keys += member.documents * keys_each
    if group:
        yield group


def partitions_for(keys: int) -> int:
    return max(1, -(-keys // _KEYS_IN_A_GROUP))
