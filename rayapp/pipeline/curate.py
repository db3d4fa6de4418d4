"""`curate`: write the records that the rules keep and those that they drop, for other tools."""

import fnmatch
import os
import urllib.parse
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from rayapp import storage
from rayapp.cluster import Cluster
from rayapp.data.curate.groups import KEPT
from rayapp.data.curate.outcome import Outcome
from rayapp.data.curate.output import OutputTask, column_types, united, write_records
from rayapp.data.prepare.source_warnings import file_warnings
from rayapp.data.prepare.sources import curatable, cut_sources
from rayapp.data.read.files import find_sources, identity
from rayapp.data.shards.curation import Curation
from rayapp.errors import Damaged, UserError
from rayapp.pipeline.inputs import Inputs, connect_for_data
from rayapp.pipeline.measuring import Measuring, measure
from rayapp.pipeline.repairs import repairing
from rayapp.pipeline.selecting import Selecting
from rayapp.pipeline.stored_tasks import with_progress
from rayapp.recipe import Draft, Recipe
from rayapp.reporting.curation import curation_notes
from rayapp.reporting.progress import Progress
from rayapp.runs.folder import RunFolder
from rayapp.runs.start import Start

FORMAT = 2
FORMATS = ("jsonl", "parquet")
_MARKER = "curation.json"
_FOLDERS = {True: "kept", False: "dropped"}
# A recipe that only curates needs no model. This one is never built.
_NO_MODEL = {"architecture": {"model_type": "llama"}}


@dataclass(frozen=True)
class CuratedSource:
    kept: int
    dropped: dict[str, int]
    """The documents that each rule dropped."""
    contaminated: dict[str, int]
    """Those of `decontaminate`, by its files."""
    skipped_records: int


def without_model(draft: Draft) -> Recipe:
    recipe = replace(draft, content={"model": _NO_MODEL} | draft.content).check()
    if not draft.content.keys() & {"model", "tokenizer"} and _counts_tokens(recipe):
        raise UserError(f"{draft.origin}: max_tokens counts tokens, so give a 'tokenizer'.")
    return recipe


def _counts_tokens(recipe: Recipe) -> bool:
    return any(source.max_tokens for source in recipe.data.sources.values())


class Verdicts:
    """The curation of all of a recipe's sources as their input is now. It tokenizes only for `max_tokens`."""

    def __init__(self, recipe: Recipe, progress: Progress) -> None:
        self.run, self._progress, data = RunFolder.of(recipe), progress, recipe.data
        files = find_sources(data, list(data.sources), self.run.storage_root)
        for warning in file_warnings(data, files):
            progress.note(f"Warning: {warning}")
        names = curatable(data, list(data.sources), files, progress.note)
        pieces = cut_sources(recipe, {name: files[name] for name in names}, self.run.tokens_folder)
        self.measuring = Measuring(recipe, names, pieces, self.run.tokens_folder)
        self._inputs = None
        if _counts_tokens(recipe):
            self._inputs = Inputs(recipe, Start(self.run), progress, needs_weights=False, listed=files)

    def find(self, cluster: Cluster) -> tuple[Selecting, list[tuple[Outcome, Curation]]]:
        measure([self.measuring], cluster, self._progress)
        shards = self._inputs.shards(cluster) if self._inputs else {}
        counted = {
            name: one for name, one in shards.items() if self.measuring.recipe.data.sources[name].max_tokens
        }
        selecting = Selecting(self.measuring, cluster, self._progress)
        return selecting, list(selecting.outcomes(counted))


@repairing
def curate(
    recipe: Recipe, output: str, format: str, overwrite: bool, local: bool, progress: Progress
) -> dict[str, CuratedSource]:
    if format not in FORMATS:
        raise UserError(f"The format is jsonl or parquet, not {format!r:.60}.")
    output = storage.lasting(output)
    _require_own_folder(output, recipe)
    verdicts = Verdicts(recipe, progress)
    with connect_for_data(recipe, verdicts.run, local, progress) as cluster:
        selecting, outcomes = verdicts.find(cluster)
        tasks = [list(_tasks(outcome, verdicts.measuring.folder, output, format)) for outcome, _ in outcomes]
        marker = _claim(output, tasks, overwrite)
        for own in tasks:
            _write(own, output, format, cluster, progress)
    sources = {}
    for outcome, curation in outcomes:
        dropped = {one.rule: one.dropped for one in curation.rules}
        sources[outcome.name] = CuratedSource(
            curation.kept, dropped, curation.contaminated, selecting.skipped[outcome.name]
        )
        for note in curation_notes(curation):
            progress.note(f"{outcome.name}: {note}")
    counts = {name: vars(one) for name, one in sources.items()}
    storage.write_checked_json(storage.join(output, _MARKER), marker | {"sources": counts}, indent=2)
    return sources


def _require_own_folder(output: str, recipe: Recipe) -> None:
    data = recipe.data
    inputs = {f"data.sources.{name}": [*one.path, *one.validation] for name, one in data.sources.items()}
    inputs["data.decontaminate"] = data.decontaminate.files if data.decontaminate else []
    for key, patterns in inputs.items():
        if any(_overlaps(identity(storage.absolute(pattern)), identity(output)) for pattern in patterns):
            raise UserError(f"{output} overlaps the input of {key}. Choose another folder.")
    if storage.is_local(output) and os.path.isfile(output):
        raise UserError(f"{output} is a file, and the output is a folder.")
    if not _contents_of(output) and (
        taken := {_MARKER, *_FOLDERS.values()}.intersection(storage.list_names(output))
    ):
        raise UserError(
            f"{storage.join(output, min(taken))} exists, and rayapp did not write it. Choose another folder."
        )


def _contents_of(output: str) -> str | None:
    """What the folder's marker says, if it is rayapp's own and intact."""
    with suppress(FileNotFoundError, Damaged):
        return storage.read_checked_json(storage.join(output, _MARKER), FORMAT).get("contents")
    return None


def _overlaps(pattern: str, output: str) -> bool:
    """Whether a source's path or glob lies in what is written, or would match it the next time."""
    wanted = pattern.partition("**")[0].rstrip("/").split("/")
    written = (storage.join(output, name).split("/") for name in (_MARKER, *_FOLDERS.values()))
    return any(
        all(a == b or fnmatch.fnmatchcase(a, b) for a, b in zip(parts, wanted, strict=False))
        for parts in written
    )


def _tasks(outcome: Outcome, folder: str, output: str, format: str) -> Iterator[OutputTask]:
    name = "".join(urllib.parse.quote(one, safe=" ") if one.isascii() else one for one in outcome.name)
    name = name.replace(".", "%2E") if name in (".", "..") else name
    for member, result in zip(outcome.members, outcome.results, strict=True):
        counts = {True: result["documents"][KEPT], False: member.documents - result["documents"][KEPT]}
        file = f"part-{member.number:07d}.{format}"
        uris = {
            kept: storage.join(output, _FOLDERS[kept], name, file) for kept, count in counts.items() if count
        }
        yield OutputTask(member.piece, folder, result["verdicts"], outcome.reasons, uris)


def _claim(output: str, tasks: list[list[OutputTask]], overwrite: bool) -> dict[str, object]:
    """The marker says what the folder's files are made of, so that a killed job goes on and no other mixes in."""
    files = [
        (task.verdicts, [one.removeprefix(output) for one in task.uris.values()])
        for own in tasks
        for task in own
    ]
    uri, marker = storage.join(output, _MARKER), {"format": FORMAT, "contents": storage.digest(files)}
    if storage.exists(uri) and not overwrite:
        if _contents_of(output) != marker["contents"]:
            raise UserError(
                f"{output} was written from other input or by other rules. Choose another folder, or give --overwrite."
            )
    else:
        for folder in _FOLDERS.values():
            storage.remove_folder(storage.join(output, folder))
    storage.write_checked_json(uri, marker, indent=2)
    return marker


def _write(tasks: list[OutputTask], output: str, format: str, cluster: Cluster, progress: Progress) -> None:
    """Write one source's missing files."""
    folders = {uri.rpartition("/")[0] for task in tasks for uri in task.uris.values()}
    written = {storage.join(folder, name) for folder in folders for name in storage.list_names(folder)}
    missing = [task for task in tasks if not written.issuperset(task.uris.values())]
    if not missing:
        return
    inputs = [storage.join(output, _MARKER), missing[0].piece.spans[0].file.uri]
    if format == "parquet":
        found = dict(
            with_progress(
                cluster.map(column_types, list(enumerate(tasks)), inputs), "schema", len(tasks), progress
            )
        )
        columns = {kept: united(found[number][kept] for number in sorted(found)) for kept in _FOLDERS}
        missing = [replace(task, columns=columns) for task in missing]
    with_progress(cluster.map(write_records, missing, inputs), "written piece", len(missing), progress)
