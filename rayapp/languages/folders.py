"""`languages perturb`: a corpus in some languages, as the paper's folders of decimal ids."""

import functools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from rayapp import storage
from rayapp.cluster import Cluster, connect_to_map
from rayapp.data.languages.hops import unmarkable_verbs, warning_of_unmarkable
from rayapp.data.languages.perturbing import Perturber, sentence_batches
from rayapp.data.languages.rules import language
from rayapp.data.read.files import InputFile, find_files
from rayapp.data.read.pieces import cut_into_pieces
from rayapp.data.read.records import Reading
from rayapp.data.tokenize.encoders import Encode, with_fastest
from rayapp.data.tokenize.tasks import ShardTask, tasks_for, with_generators
from rayapp.data.tokenize.tokenizer import StoredTokenizer, with_markers
from rayapp.errors import UserError
from rayapp.models.preflight import preflight_tokenizer
from rayapp.pipeline.evaluating import PathLike, Paths, listed
from rayapp.pipeline.inputs import storage_faults_explained
from rayapp.recipe.languages import LANGUAGES, PAPER_TOKENIZER, TRAIN_SETS, require_language
from rayapp.reporting.progress import Progress
from rayapp.runs.folder import locate_model

_SPLITS = (*TRAIN_SETS, "dev", "test")
_KINDS = _UNAFFECTED, _AFFECTED, _TEXT = "unaffected", "affected", "unaffected_sents"


class _Job(NamedTuple):
    folder: str
    task: ShardTask


def perturb(
    languages: str | list[str],
    split: str,
    paths: Paths,
    output: PathLike,
    *,
    tokenizer: str = PAPER_TOKENIZER,
    column: str = "text",
    local: bool = False,
) -> dict[str, int]:
    """How many sentences each language has kept. `languages` may be "all"."""
    names = (
        LANGUAGES if languages == "all" else languages.split(",") if isinstance(languages, str) else languages
    )
    if split not in _SPLITS:
        raise UserError(f"The split is one of {', '.join(_SPLITS)}, not {split!r:.40}.")
    markers = {name: list(language(require_language(name)).markers) for name in names}
    root, kept = storage.lasting(os.fspath(output)), {}
    with (
        storage_faults_explained(),
        Progress(sys.stdout) as progress,
        storage.scratch_folder(root) as scratch,
    ):
        genres = _by_genre(find_files(listed(paths)))
        plain = preflight_tokenizer(locate_model(tokenizer), False, scratch)
        with connect_to_map(scratch, local, progress.note) as cluster:
            for name, own in markers.items():
                reading = Reading(column, perturbation=name, may_skip=False)
                jobs = _jobs(genres, reading, with_markers(plain, own, scratch), scratch, cluster)
                progress.begin("part", len(jobs))
                counts, unmarkable = [], 0
                for count, verbs in cluster.map(
                    _write_parts, jobs, [file.uri for file in genres.values()][:1]
                ):
                    counts.append(count)
                    unmarkable += verbs
                    progress.advance(len(counts))
                progress.end()
                folder, kept[name] = storage.join(root, f"babylm_{label(name)}"), sum(counts)
                if not kept[name]:
                    raise UserError(f"The input has no sentence that {name} keeps.")
                for genre, file in genres.items():
                    parts = [job.folder for job in jobs if job.task.piece.spans[0].file == file]
                    for path, kinds in _outputs(split, genre):
                        sources = [storage.join(part, kind) for kind in kinds for part in parts]
                        storage.concatenate(sources, storage.join(folder, path))
                progress.note(f"Wrote {kept[name]:,} sentences to {folder}")
                if unmarkable:
                    progress.note(f"Warning: {name}: {warning_of_unmarkable(unmarkable, 'the input')}")
    return kept


def label(name: str) -> str:
    """Of a language, in a file's name."""
    return name.replace(":", ".")


def _by_genre(files: list[InputFile]) -> dict[str, InputFile]:
    """In the order of their names."""
    genres: dict[str, InputFile] = {}
    for file in sorted(files, key=lambda file: os.path.basename(file.uri)):
        if file.format == "megatron":
            raise UserError(f"{file.name} holds Megatron's tokens, and not sentences.")
        if not file.size:
            raise UserError(f"{file.name} is empty.")
        name = os.path.basename(file.uri)
        stem = os.path.splitext(name)[0] if file.compression else name
        genre = re.sub(r"(_parsed)?(\.\w+)?$", "", stem, count=1)
        if genres.setdefault(genre, file) is not file:
            raise UserError(
                f"{genres[genre].name} and {file.name} would both be written as {genre}. Rename one."
            )
    return genres


def _jobs(
    genres: dict[str, InputFile], reading: Reading, tokenizer: StoredTokenizer, scratch: str, cluster: Cluster
) -> list[_Job]:
    pieces = [piece for file in genres.values() for piece in cut_into_pieces([file], [""], reading)]
    tasks = with_generators(tasks_for(pieces, tokenizer, scratch), cluster.map)
    return [_Job(storage.join(scratch, f"part-{number}"), task) for number, task in enumerate(tasks)]


def _outputs(split: str, genre: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    if split == "test":
        yield from ((f"babylm_test_{kind}/{genre}_{kind}.test", (kind,)) for kind in _KINDS)
    else:
        yield f"babylm_{split}/{genre}.{'dev' if split == 'dev' else 'train'}", (_UNAFFECTED, _AFFECTED)


@storage.patient
def _write_parts(job: _Job) -> tuple[int, int]:
    """The numbers of sentences kept, and of verbs whose tags do not say which marker they take."""
    return with_fastest(job.task.tokenizer, job.task.tokens_folder, functools.partial(_write_with, job))


def _write_with(job: _Job, backend: str, encode: Encode) -> tuple[int, int]:
    task, count = job.task, 0
    unmarkable: list[int] = []
    perturber = Perturber(task.piece, task.tokenizer, encode, task.generator)
    with ExitStack() as stack:
        files = {
            kind: stack.enter_context(storage.atomic_writer(storage.join(job.folder, kind)))
            for kind in _KINDS
        }
        for batch in sentence_batches(task.piece, lambda one: unmarkable.append(unmarkable_verbs(one.words))):
            for one in perturber(*batch):
                files[_AFFECTED if one.affected else _UNAFFECTED].write(
                    f"{' '.join(map(str, one.ids))}\n".encode()
                )
                if not one.affected:
                    files[_TEXT].write(f"{' '.join(one.text.splitlines())}\n".encode())
                count += 1
    return count, sum(unmarkable)
