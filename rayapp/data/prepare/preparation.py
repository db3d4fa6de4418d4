"""Finds which shards of some sources are stored already, and makes a task for each of the others."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rayapp import storage
from rayapp.data.prepare.sources import Pieces
from rayapp.data.prepare.tasks import Map, ShardTask, cannot_rebuild, tasks_for, with_generators
from rayapp.data.read.reader import SpanReader
from rayapp.data.shards import shard_file
from rayapp.data.shards.corpus import Shard, SourceShards
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import Damaged, UserError

_CACHE_FORMAT = 2


class Preparation:
    """Holds the pending tokenizing tasks. Once they have run, `finish` lists each source's shards."""

    def __init__(
        self,
        pieces: Pieces,
        tokenizer: StoredTokenizer,
        tokens_folder: str,
        stored: dict[str, int],
        begun: Mapping[str, SourceShards] | None = None,
    ) -> None:
        """`stored` has the size of each file in the folder, and `begun` the shards that a run is bound to."""
        self._tasks = {key: tasks_for(listed, tokenizer, tokens_folder) for key, listed in pieces.items()}
        for (name, part), tasks in self._tasks.items():
            if begun and name in begun:
                tasks[:] = _rebuilding(name, getattr(begun[name], part), tasks, tokens_folder, stored)
        unique = {task.shard_id: task for listed in self._tasks.values() for task in listed}
        self._cache = FooterCache(tokens_folder, [tokenizer.fingerprint, sorted(pieces)], stored)
        finished = [task for shard_id, task in unique.items() if shard_file.shard_name(shard_id) in stored]
        footers = self._cache.read([task.shard_id for task in finished])
        # A shard that skipped bad records is not reused by a recipe for which they are errors.
        self._footers = {
            task.shard_id: footer
            for task, footer in zip(finished, footers, strict=True)
            if footer and (task.piece.reading.skip_bad_records or not footer.skipped)
        }
        self.pending = [task for shard_id, task in unique.items() if shard_id not in self._footers]
        for task in self.pending:
            _require_same_rules(task)
        for task in (listed[0] for listed in self._tasks.values() if listed):
            # Find a template that cannot render a source now, before a cluster is started for it.
            if task.piece.reading.examples and task.shard_id not in self._footers:
                next(iter(SpanReader(task.piece.spans[0], task.piece.reading, task.examples.mark)), None)
        self.of_examples = {name for (name, _), some in pieces.items() if some and some[0].reading.examples}
        self.skip_notes: list[str] = []
        ends = (task for listed in self._tasks.values() for task in listed[:1] + listed[-1:])
        self.sample_files = list(dict.fromkeys(task.piece.spans[0].file.uri for task in ends))
        """Some input files, for checking that another node sees them."""

    def leave_out(self, written: Mapping[str, shard_file.Footer]) -> None:
        """Take the shards that another recipe has written since this was made."""
        for task in (task for task in self.pending if task.shard_id in written):
            if task.piece.reading.skip_bad_records or not written[task.shard_id].skipped:
                self._footers[task.shard_id] = written[task.shard_id]
        self.pending = [task for task in self.pending if task.shard_id not in self._footers]

    def ready(self, map: Map) -> list[ShardTask]:
        """The pending tasks, each with the generator state that it needs from the tasks before it."""
        ready = {task.shard_id: task for task in self.pending}
        for listed in self._tasks.values():
            last = max((number for number, task in enumerate(listed) if task.shard_id in ready), default=-1)
            started = with_generators(listed[: last + 1], map)
            ready |= {one.shard_id: one for one in started if one.shard_id in ready}
        return list(ready.values())

    def finish(self, written: Iterable[tuple[str, shard_file.Footer]]) -> dict[str, SourceShards]:
        self._footers.update(written)
        self._cache.keep(self._footers)
        names = dict.fromkeys(name for name, _ in self._tasks)
        return {one: SourceShards(self._list(one, "train"), self._list(one, "validation")) for one in names}

    def _list(self, name: str, part: str) -> list[Shard]:
        listed, lines_before, first_skipped = [], 0, None
        for task in self._tasks[name, part]:
            footer, spans = self._footers[task.shard_id], task.piece.spans
            lines_before = lines_before if spans[0].start else 0
            names = [span.file.name for span in spans]
            as_written = not (task.reads_ids or task.piece.reading.transform)
            plain_text = [span.file.format == "text" and as_written for span in spans]
            counts = task.shard_id, footer.tokens, footer.documents, footer.skipped
            listed.append(Shard(*counts, names, plain_text, lines_before, checksum=footer.checksum))
            if footer.first_skipped and not first_skipped:
                file, line, cause = footer.first_skipped
                first_skipped = f"{names[file]}:{lines_before + line}: {cause}."
            lines_before += footer.lines
        train = self._tasks[name, "train"]
        if (
            part == "validation"
            and listed
            and train
            and train[0].piece.spans == self._tasks[name, part][0].piece.spans
        ):
            return listed  # A curated source's own pieces, which have had their notes.
        if first_skipped:
            count = sum(shard.skipped for shard in listed)
            self.skip_notes.append(f"{name}: skipped {count:,} bad records. The first: {first_skipped}")
        if filtered := sum(self._footers[shard.id].notes.get("filtered", 0) for shard in listed):
            self.skip_notes.append(f"{name}: the transform left out {filtered:,} records.")
        if listed and not any(shard.documents for shard in listed):
            key = "validation" if part == "validation" else "path"
            message = f"data.sources.{name}.{key} is empty: its files hold no text. {first_skipped or ''}"
            raise UserError(message.strip())
        return listed


def _rebuilding(
    name: str, begun: list[Shard], tasks: list[ShardTask], tokens_folder: str, stored: dict[str, int]
) -> list[ShardTask]:
    if len(tasks) == len(begun):
        return [replace(task, rebuilds=shard, source=name) for task, shard in zip(tasks, begun, strict=True)]
    for file in (shard_file.shard_name(shard.id) for shard in begun):
        if file not in stored:
            raise cannot_rebuild(f"shards of {name}", tokens_folder, storage.join(tokens_folder, file))
    return []


def _require_same_rules(task: ShardTask) -> None:
    """Refuses to rebuild a shard that has no checksum, unless its unchanged id shows that it will be the same."""
    if task.rebuilds and not task.rebuilds.checksum:
        lost = f"shards of {task.source}", task.tokens_folder, task.uri
        if task.piece.reading.examples:
            cause = "an earlier release made it, by other rules for turning records into tokens"
            raise cannot_rebuild(*lost, cause)
        if task.unchecked_id != task.shard_id:
            raise cannot_rebuild(*lost)


class FooterCache:
    """Keeps footers together, so that a new run on a million shards does not make a million requests."""

    def __init__(self, tokens_folder: str, key: object, stored: dict[str, int]) -> None:
        """Recipes with the same `key` replace each other's cache, which costs only time."""
        self._folder, self._stored = tokens_folder, stored
        self._uri = storage.join(tokens_folder, "footers", f"{storage.digest(_CACHE_FORMAT, key)}.json")
        self._known: dict[str, shard_file.Footer] = {}

    def read(self, shard_ids: list[str]) -> list[shard_file.Footer | None]:
        """Each shard's footer, or None if it is damaged. A cached one serves if the file's size fits it."""
        cached: dict[str, Any] = {}
        with suppress(FileNotFoundError, UserError, KeyError):
            cached = storage.read_checked_json(self._uri, _CACHE_FORMAT)["footers"] if shard_ids else {}
        for shard_id in cached.keys() & shard_ids:
            if self._fits(shard_id, footer := shard_file.Footer(*cached[shard_id])):
                self._known[shard_id] = footer
        unknown = [shard_id for shard_id in shard_ids if shard_id not in self._known]
        with ThreadPoolExecutor(64) as pool:
            footers = self._known | dict(zip(unknown, pool.map(self._from_shard, unknown), strict=True))
        return [footers[shard_id] for shard_id in shard_ids]

    def keep(self, footers: dict[str, shard_file.Footer]) -> None:
        if footers.keys() - self._known.keys():
            listed = {key: list(vars(one).values()) for key, one in footers.items()}
            with suppress(OSError):  # Looking at shards needs no right to write.
                storage.write_checked_json(self._uri, {"format": _CACHE_FORMAT, "footers": listed})

    def _from_shard(self, shard_id: str) -> shard_file.Footer | None:
        try:
            footer = shard_file.read_footer(storage.join(self._folder, shard_file.shard_name(shard_id)))
        except Damaged:
            return None
        return footer if self._fits(shard_id, footer) else None

    def _fits(self, shard_id: str, footer: shard_file.Footer) -> bool:
        name = shard_file.shard_name(shard_id)
        return shard_file.file_bytes(footer, name) == self._stored[name]
