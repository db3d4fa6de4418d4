"""Find copies among all documents, by a shuffle through the storage. No task holds more than its share of keys.

A document is a copy if it shares a key with an earlier one that passed the rules. One task for each group
sorts its keys into partitions, one for each partition compares them, and each group then reads its verdicts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayapp import storage
from rayapp.data.curate import tables
from rayapp.data.curate.groups import KEPT, Group
from rayapp.data.curate.minhash import MinHash

# What a document is to the others that share a key with it.
VALIDATION_FILE, HELD_OUT, CANDIDATE = range(3)
_ROLE_SHIFT = 62
_NUMBER_MASK = (1 << _ROLE_SHIFT) - 1
_ENTRY = np.dtype([("key", "<u8"), ("document", "<u8")])
"""The document's role is in the top bits of its number."""
COPY = np.dtype([("document", "<i8"), ("original", "<i8"), ("role", "u1")])
"""`role` is that of the original."""


@dataclass(frozen=True)
class Shuffle:
    name: str
    """A hash of all groups and of the settings."""
    minhash: MinHash | None
    firsts: np.ndarray
    """The number of each group's first document."""
    partitions: int
    folder: str

    def keys_file(self, group: int) -> str:
        return f"{self.name}-{group}.keys"

    def own_copies_file(self, group: int) -> str:
        return f"{self.name}-group-{group}.copies"

    def copies_file(self, partition: int) -> str:
        return f"{self.name}-{partition}.copies"

    def copies_in(self, group: int) -> np.ndarray:
        """Sorted by document, and then by role and original."""
        files = list(map(self.copies_file, range(self.partitions)))
        own = tables.read_part(self.folder, [self.own_copies_file(group)], 0, COPY)
        return _sorted(np.concatenate([own, tables.read_part(self.folder, files, group, COPY)]))


def keys_each(minhash: MinHash | None) -> int:
    return 2 + (minhash.bands if minhash else 0)


@storage.retrying
def partition_keys(task: tuple[Shuffle, int, Group]) -> None:
    shuffle, number, group = task
    parts = [np.empty(0, _ENTRY)]
    for member, signals in group.signals():
        numbers, identity = np.arange(len(signals), dtype=np.uint64) + member.first, signals.identity
        has_text = identity["characters"] > 0
        if group.validation_files:
            roles = {VALIDATION_FILE: np.ones(len(signals), bool)}
        else:
            roles = {
                HELD_OUT: group.for_validation(member, signals),
                CANDIDATE: group.reasons(signals) == KEPT,
            }
        bands = signals.of(shuffle.minhash) if shuffle.minhash else {}
        columns = [
            (identity["original_key"], True),
            (identity["key"], has_text & (identity["key"] != identity["original_key"])),
        ]
        for keys, wanted in columns + [(bands[name], has_text) for name in bands if name != "line"]:
            for role, chosen in roles.items():
                parts.append(entries := np.empty(np.count_nonzero(chosen & wanted), _ENTRY))
                entries["key"], entries["document"] = (
                    keys[chosen & wanted],
                    numbers[chosen & wanted] | role << _ROLE_SHIFT,
                )
    # Only the earliest of a key goes on, so a page that occurs a billion times overfills no partition.
    earliest, copies = _compare(np.concatenate(parts))
    partition_of = (earliest["key"] >> 32) * shuffle.partitions >> 32
    tables.write_parts(shuffle.folder, shuffle.own_copies_file(number), copies, np.zeros(len(copies)), 1)
    tables.write_parts(
        shuffle.folder, shuffle.keys_file(number), earliest, partition_of.astype(np.int64), shuffle.partitions
    )


@storage.retrying
def compare_partition(task: tuple[Shuffle, int]) -> None:
    shuffle, partition = task
    files = list(map(shuffle.keys_file, range(len(shuffle.firsts))))
    _, copies = _compare(tables.read_part(shuffle.folder, files, partition, _ENTRY))
    group_of = np.searchsorted(shuffle.firsts, copies["document"], "right") - 1
    tables.write_parts(shuffle.folder, shuffle.copies_file(partition), copies, group_of, len(shuffle.firsts))


def _compare(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The earliest entry of each key and role, sorted by key, and what the others are copies of."""
    entries = entries[np.argsort(entries["key"])]
    same = entries["key"][1:] == entries["key"][:-1]
    places = np.flatnonzero(np.r_[same, False] | np.r_[False, same])[: len(entries)]
    shared = entries[places]
    entries[places] = shared = shared[np.lexsort([shared["document"], shared["key"]])]

    roles, numbers = shared["document"] >> _ROLE_SHIFT, (shared["document"] & _NUMBER_MASK).astype(np.int64)
    first_of_key, first_of_role = _firsts([shared["key"]]), _firsts([shared["key"], roles])
    found = []
    for originals in first_of_key, first_of_role:
        chosen = np.flatnonzero((roles == CANDIDATE) & (numbers[originals] != numbers))
        found.append(copies := np.empty(len(chosen), COPY))
        copies["document"], copies["original"] = numbers[chosen], numbers[originals[chosen]]
        copies["role"] = roles[originals[chosen]]
    return np.delete(entries, places[first_of_role != np.arange(len(shared))]), _sorted(np.concatenate(found))


def _firsts(columns: Sequence[np.ndarray]) -> np.ndarray:
    """For each row, the first of the neighbouring rows that equal it."""
    firsts = np.arange(len(columns[0]))
    firsts[1:][np.logical_and.reduce([one[1:] == one[:-1] for one in columns])] = 0
    return np.maximum.accumulate(firsts)


def _sorted(copies: np.ndarray) -> np.ndarray:
    """Keeps the earliest original of each document and role."""
    copies = copies[np.lexsort([copies["original"], copies["role"], copies["document"]])]
    return copies[_firsts([copies["document"], copies["role"]]) == np.arange(len(copies))]
