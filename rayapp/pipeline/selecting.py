"""The second half of curation: from stored signals to each source's verdicts and selections. It reads no text."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.cluster import Cluster
from rayapp.data.curate import duplicates
from rayapp.data.curate.duplicates import Shuffle
from rayapp.data.curate.groups import DocumentSplit, Group, Member, in_groups, partitions_for, scored_numbers
from rayapp.data.curate.histograms import HistogramTask
from rayapp.data.curate.outcome import Outcome
from rayapp.data.curate.rules import Rule
from rayapp.data.curate.signals import CountTask, PieceCounts
from rayapp.data.curate.verdicts import (
    BITS_IN_A_ROUND,
    SAMPLE_ROUNDS,
    WHOLE_SAMPLE,
    Judging,
    SampleTask,
    VerdictTask,
)
from rayapp.data.read.pieces import Piece
from rayapp.data.shards.corpus import SourceShards
from rayapp.data.shards.curation import Curation, Histogram
from rayapp.data.shards.selection import Selection
from rayapp.errors import UserError
from rayapp.pipeline.measuring import Measuring
from rayapp.pipeline.stored_tasks import TaskRunner, intact_files
from rayapp.reporting.progress import Progress

_PIECES_IN_A_COUNT = 256


class Selecting:
    """Making one finds the copies. Its `measuring` must have been measured."""

    def __init__(self, measuring: Measuring, cluster: Cluster, progress: Progress) -> None:
        self._measuring, self._data = measuring, measuring.recipe.data
        self._runner = TaskRunner(measuring.folder, cluster, progress)
        self._keys_each = duplicates.keys_each(measuring.minhash)
        self.skipped: dict[str, int] = {}
        """Each source's bad records."""
        self.groups: list[Group] = []
        self._documents = 0
        for name, pieces in measuring.pieces.items():
            counts, own_files = self._count(pieces), self._data.sources[name].validation
            self.skipped[name] = sum(one.skipped for one in counts)
            if not any(one.documents for one in counts):
                skipped = (
                    f" All {self.skipped[name]:,} records are bad: set data.on_bad_record=error to see why."
                    * bool(self.skipped[name])
                )
                raise UserError(f"data.sources.{name}.path is empty: its files hold no text.{skipped}")
            split = DocumentSplit() if own_files else DocumentSplit.of(self._data.split_shares, counts)
            self._add_groups(name, pieces, counts, measuring.rules[name], split)
        self._add_groups("", measuring.validation, self._count(measuring.validation), [], DocumentSplit())
        self._runner.in_process = len(self.groups) <= len(measuring.pieces) + bool(measuring.validation)
        self._shuffle = self._find_copies() if self._data.deduplicate and self.groups else None

    def _count(self, pieces: Sequence[Piece]) -> list[PieceCounts]:
        starts = range(0, len(pieces), _PIECES_IN_A_COUNT)
        tasks = [
            CountTask(pieces[start : start + _PIECES_IN_A_COUNT], self._measuring.folder) for start in starts
        ]
        self._runner.in_process = len(tasks) <= 1
        return [PieceCounts(**one) for some in self._runner.results(tasks, "count") for one in some]

    def _add_groups(
        self,
        source: str,
        pieces: Sequence[Piece],
        counts: list[PieceCounts],
        rules: list[Rule],
        split: DocumentSplit,
    ) -> None:
        """Validation files have no `source`."""
        scored, members = scored_numbers(len(pieces)) if split.validation_below else (), []
        for number, (piece, count) in enumerate(zip(pieces, counts, strict=True)):
            members.append(Member(piece, number, self._documents, count.documents, number in scored))
            self._documents += count.documents
        for own in in_groups(members, self._keys_each):
            self.groups.append(
                Group(source, own, rules, split, self._measuring.folder, validation_files=not source)
            )

    def _find_copies(self) -> Shuffle:
        minhash, folder, stored = self._measuring.minhash, self._measuring.folder, self._runner.stored
        partitions = partitions_for(self._documents * self._keys_each)
        name = storage.digest(
            [group.identity for group in self.groups], minhash and minhash.identity, partitions
        )
        shuffle = Shuffle(
            name, minhash, np.array([group.members[0].first for group in self.groups]), partitions, folder
        )
        open_partitions = [(shuffle, n) for n in range(partitions) if shuffle.copies_file(n) not in stored]
        open_groups = [
            (shuffle, number, group)
            for number, group in enumerate(self.groups)
            if shuffle.own_copies_file(number) not in stored
            or (open_partitions and shuffle.keys_file(number) not in stored)
        ]
        self._runner.run(duplicates.partition_keys, open_groups, "hashed group")
        self._runner.run(duplicates.compare_partition, open_partitions, "compared partition")
        if open_groups or open_partitions:  # The keys are large, and no longer needed.
            with ThreadPoolExecutor(32) as pool:
                list(
                    pool.map(
                        storage.remove,
                        (storage.join(folder, shuffle.keys_file(n)) for n in range(len(self.groups))),
                    )
                )
        return shuffle

    def outcomes(self, shards: Mapping[str, SourceShards]) -> Iterator[tuple[Outcome, Curation]]:
        """A source that is in `shards` also gets its tokens counted, and its selections stored."""
        measuring, selections = self._measuring, intact_files(self._measuring.tokens_folder)

        def files_are_there(results: list[dict[str, Any]]) -> bool:
            chosen = (
                Selection(**one[part]) for one in results for part in ("train", "validation") if part in one
            )
            return all(one["verdicts"] in self._runner.stored for one in results) and all(
                one.is_in(selections) for one in chosen
            )

        for name, rules in measuring.rules.items():
            source, judgings = self._data.sources[name], list(self._judgings(name, shards.get(name)))
            below = self._sample_bound(judgings, source.max_tokens) if source.max_tokens else WHOLE_SAMPLE
            results = self._runner.results(
                [VerdictTask(one, below) for one in judgings], "selected group", files_are_there
            )
            members = [member for one in judgings for member in one.group.members if member.documents]
            split, own_files = judgings[0].group.split, bool(source.validation)
            outcome = Outcome(name, rules, split, own_files, members, list(itertools.chain(*results)))
            outcome.require_fields()
            sample = HistogramTask(
                [members[n].piece for n in scored_numbers(len(members))], rules, measuring.folder
            )
            histograms = [Histogram(**one) for one in self._runner.results([sample], "histogram")[0]]
            yield outcome, outcome.summary(self._data, measuring.benchmarks, histograms, measuring.warnings)

    def _judgings(self, name: str, shards: SourceShards | None) -> Iterator[Judging]:
        pieces = len(self._measuring.pieces[name])
        scored = dict(zip(scored_numbers(pieces), shards.validation if shards else (), strict=False))
        for number, group in enumerate(self.groups):
            if group.source == name:
                own = [shards.train[one.number] for one in group.members] if shards else []
                own_scored = (
                    [scored[one.number] if one.scored else None for one in group.members] if shards else []
                )
                yield Judging(group, self._shuffle, number, own, own_scored, self._measuring.tokens_folder)

    def _sample_bound(self, judgings: list[Judging], max_tokens: int) -> int:
        """The highest sample key below which the kept documents have up to `max_tokens`, a few bits at a time."""
        low, left = 0, max_tokens
        for bits in range((SAMPLE_ROUNDS - 1) * BITS_IN_A_ROUND, -1, -BITS_IN_A_ROUND):
            counted = self._runner.results([SampleTask(one, low, bits) for one in judgings], "sampled group")
            totals = np.r_[0, np.sum(counted, axis=0).cumsum()]
            fitting = int(np.searchsorted(totals, left, "right")) - 1
            low, left = low + (fitting << bits), left - int(totals[fitting])
            if fitting == len(totals) - 1:
                break
        return low
