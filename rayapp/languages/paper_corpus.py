"""`languages perturb`: writes a corpus in perturbed languages, as the paper's folders of decimal ids."""

import os
import re
from collections.abc import Sequence
from typing import IO

from rayapp import storage
from rayapp.cluster import connect
from rayapp.data.languages.hops import unmarkable_verbs, warning_of_unmarkable
from rayapp.data.languages.perturbing import Perturber, sentence_batches
from rayapp.data.languages.rules import language
from rayapp.data.prepare.tasks import ShardTask, tasks_for, with_generators
from rayapp.data.read.files import InputFile, find_files
from rayapp.data.read.pieces import cut_into_pieces
from rayapp.data.read.reader import ReadOptions
from rayapp.data.tokenize.encoders import Encode
from rayapp.data.tokenize.tokenizer import with_markers
from rayapp.errors import UserError
from rayapp.models.preflight import preflight_tokenizer
from rayapp.pipeline.command import command
from rayapp.pipeline.evaluating import PathLike, Paths, listed
from rayapp.pipeline.locating import resolve_tokenizer
from rayapp.pipeline.parts import write_parts
from rayapp.recipe.languages import LANGUAGES, PAPER_TOKENIZER, TRAIN_SETS, require_language

_SPLITS = (*TRAIN_SETS, "dev", "test")
_KINDS = "unaffected", "affected", "unaffected_sents"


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
    """Returns the number of sentences kept in each language. `languages` may be "all"."""
    if isinstance(languages, str):
        languages = list(LANGUAGES) if languages == "all" else languages.split(",")
    if split not in _SPLITS:
        raise UserError(f"The split is one of {', '.join(_SPLITS)}, not {split!r:.40}.")
    markers = {name: list(language(require_language(name)).markers) for name in languages}
    root, kept = storage.lasting(os.fspath(output)), {}
    with command() as progress, storage.scratch_folder(root) as scratch:
        genres = _by_genre(find_files(listed(paths)))
        plain = preflight_tokenizer(resolve_tokenizer(tokenizer), False, scratch)
        with connect(scratch, local, progress.note) as cluster:
            for name, own in markers.items():
                reading = ReadOptions(column, perturbation=name, may_skip=False)
                pieces = [one for file in genres.values() for one in cut_into_pieces([file], [""], reading)]
                tasks = tasks_for(pieces, with_markers(plain, own, scratch), scratch)
                tasks = with_generators(tasks, cluster.map)
                parts = write_parts(_write_piece, len(_KINDS), tasks, cluster, progress)
                kept[name], unmarkable = map(sum, zip(*(part.result for part in parts), strict=True))
                if not kept[name]:
                    raise UserError(f"The input has no sentence that {name} keeps.")
                folder = storage.join(root, f"babylm_{label(name)}")
                for genre, file in genres.items():
                    _join([part.uris for part in parts if part.input == file], folder, split, genre)
                progress.note(f"Wrote {kept[name]:,} sentences to {folder}")
                if unmarkable:
                    progress.note(f"Warning: {name}: {warning_of_unmarkable(unmarkable, 'the input')}")
    return kept


def label(name: str) -> str:
    """A language's name as it appears in file names."""
    return name.replace(":", ".")


def _by_genre(files: list[InputFile]) -> dict[str, InputFile]:
    """Names each file's genre, and sorts the files by name."""
    genres: dict[str, InputFile] = {}
    for file in sorted(files, key=lambda file: os.path.basename(file.uri)):
        if file.format == "megatron":
            raise UserError(f"{file.name} holds Megatron's tokens, and not sentences.")
        if not file.size:
            raise UserError(f"{file.name} is empty.")
        name = os.path.basename(file.uri)
        stem = os.path.splitext(name)[0] if file.compression else name
        genre = re.sub(r"(_parsed)?(\.\w+)?$", "", stem, count=1)
        if (other := genres.setdefault(genre, file)) is not file:
            raise UserError(f"{other.name} and {file.name} would both be written as {genre}. Rename one.")
    return genres


def _write_piece(task: ShardTask, encode: Encode, files: Sequence[IO[bytes]]) -> tuple[int, int]:
    """Returns the numbers of sentences kept, and of verbs whose tags do not say which marker they take."""
    (unaffected, affected, texts), count, unmarkable = files, 0, list[int]()
    perturber = Perturber(task.piece, task.tokenizer, encode, task.generator)
    for batch in sentence_batches(task.piece, lambda one: unmarkable.append(unmarkable_verbs(one.words))):
        for one in perturber(*batch):
            (affected if one.affected else unaffected).write(f"{' '.join(map(str, one.ids))}\n".encode())
            if not one.affected:
                texts.write(f"{' '.join(one.text.splitlines())}\n".encode())
            count += 1
    return count, sum(unmarkable)


def _join(parts: list[list[str]], folder: str, split: str, genre: str) -> None:
    """Joins a genre's parts, each of which has a file for every kind, into the paper's files."""
    unaffected, affected, _ = by_kind = list(zip(*parts, strict=True))
    if split == "test":
        for kind, uris in zip(_KINDS, by_kind, strict=True):
            storage.concatenate(uris, storage.join(folder, f"babylm_test_{kind}/{genre}_{kind}.test"))
    else:
        name = f"babylm_{split}/{genre}.{'dev' if split == 'dev' else 'train'}"
        storage.concatenate(unaffected + affected, storage.join(folder, name))
