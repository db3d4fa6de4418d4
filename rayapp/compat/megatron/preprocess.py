"""`megatron preprocess`: tokenizes JSON Lines in parts, then joins the parts into .bin and .idx files."""

import argparse
import functools
import glob
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from rayapp import storage
from rayapp.cluster import connect
from rayapp.compat.megatron.encoding import Counts, Punkt, Settings, write_piece
from rayapp.data.megatron.samples import concatenated_ranges
from rayapp.data.prepare.tasks import tasks_for
from rayapp.data.read.file_types import COLUMNAR
from rayapp.data.read.files import InputFile, find_files
from rayapp.data.read.pieces import cut_into_pieces
from rayapp.data.read.reader import ReadOptions
from rayapp.data.shards.megatron_files import dtype_for, write_index
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError
from rayapp.models.preflight import preflight_tokenizer
from rayapp.pipeline.locating import resolve_tokenizer
from rayapp.pipeline.parts import write_parts
from rayapp.recipe.model import NULL_TOKENIZER
from rayapp.reporting.progress import Progress

TOKENIZER_TYPES = _HUGGING_FACE, _GPT2, _NULL = "HuggingFaceTokenizer", "GPT2BPETokenizer", "NullTokenizer"


def preprocess(options: argparse.Namespace, progress: Progress) -> None:
    if options.partitions < 1:
        raise UserError("--partitions is 1 or more.")
    files, prefix = _input_files(options.input), storage.lasting(options.output_prefix)
    pieces = cut_into_pieces(files, [""] * len(files), ReadOptions(fields=True, may_skip=False))
    punkt = Punkt(options.lang, options.keep_newlines) if options.split_sentences else None
    if punkt:
        punkt.split("")  # Its data may be missing.
    kind, legacy = options.tokenizer_type, options.legacy_tokenizer
    settings = Settings(
        tuple(dict.fromkeys(options.json_keys)),
        options.append_eod,
        add_special_tokens=kind == _HUGGING_FACE and (options.include_special_tokens or legacy),
        parse_special_tokens=not (legacy and kind == _GPT2),
        punkt=punkt,
    )
    partitions = 1 if options.keep_sequential_samples else options.partitions
    with storage.scratch_folder(prefix.rpartition("/")[0]) as scratch:
        tokenizer = _tokenizer(options, scratch)
        write, tasks = functools.partial(write_piece, settings), tasks_for(pieces, tokenizer, scratch)
        with connect(scratch, options.local or len(tasks) == 1, progress.note) as cluster:
            parts = write_parts(write, len(settings.keys), tasks, cluster, progress)
        for number, key in enumerate(settings.keys):
            output = f"{prefix}_{key}_{'sentence' if punkt else 'document'}"
            of_key = {part.uris[number]: part.result[number] for part in parts}
            lengths, sequences = _join(of_key, output, dtype_for(tokenizer.vocab_size), partitions)
            progress.note(
                f"Wrote {lengths.sum():,} tokens in {len(sequences):,} documents to {output}.bin and .idx"
            )


def _input_files(pattern: str) -> list[InputFile]:
    """A glob's files come unsorted, as they do in Megatron."""
    listed = glob.glob(pattern) if storage.is_local(pattern) else []
    files = find_files(listed or [pattern])
    if any(file.format == "megatron" for file in files):
        raise UserError(f"{pattern} names token files. The input is JSON Lines.")
    if not any(file.size for file in files):
        raise UserError(f"{pattern} is empty.")
    return [one if one.format in (*COLUMNAR, "wet") else replace(one, format="jsonl") for one in files]


def _tokenizer(options: argparse.Namespace, scratch: str) -> StoredTokenizer:
    def needed(flag: str) -> str:
        if (value := getattr(options, flag.replace("-", "_"))) is None:
            raise UserError(f"--tokenizer-type {options.tokenizer_type} needs --{flag}.")
        return str(value)

    if options.tokenizer_type == _HUGGING_FACE:
        location = resolve_tokenizer(needed("tokenizer-model"))
        return preflight_tokenizer(location, options.trust_remote_code, scratch)
    if options.tokenizer_type == _NULL:
        return preflight_tokenizer(NULL_TOKENIZER + needed("vocab-size"), False, scratch)
    if options.tokenizer_type != _GPT2:
        raise UserError(
            f"--tokenizer-type {options.tokenizer_type} is not supported, only {', '.join(TOKENIZER_TYPES)}. "
            f"Most tokenizers have a form for {_HUGGING_FACE}."
        )
    with tempfile.TemporaryDirectory() as folder:
        for flag, name in ("vocab-file", "vocab.json"), ("merge-file", "merges.txt"):
            if not storage.exists(needed(flag)):
                raise UserError(f"--{flag}: there is no file {needed(flag)}.")
            Path(folder, name).write_bytes(storage.read_bytes(needed(flag)))
        Path(folder, "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
        return preflight_tokenizer(folder, False, scratch)


def _join(parts: dict[str, Counts], output: str, dtype: np.dtype, partitions: int) -> Counts:
    """Writes the .bin and .idx files from the parts, which are listed by URI."""
    lengths, sequences = Counts.joined(list(parts.values()))
    if partitions == 1:
        storage.concatenate(list(parts), f"{output}.bin")
    else:
        _write_partitioned(parts, f"{output}.bin", dtype.itemsize, min(partitions, len(sequences)))
        order = np.argsort(np.arange(len(sequences)) % partitions, kind="stable")
        lengths = lengths[concatenated_ranges((np.cumsum(sequences) - sequences)[order], sequences[order])]
        sequences = sequences[order]
    with storage.atomic_writer(f"{output}.idx") as file:
        write_index(file, dtype, lengths, sequences)
    return Counts(lengths, sequences)


def _write_partitioned(parts: dict[str, Counts], output: str, itemsize: int, partitions: int) -> None:
    """Document i goes to partition i mod P, and the partitions follow one another."""
    document_edges = {
        uri: (np.cumsum(np.append(0, lengths)) * itemsize)[np.cumsum(np.append(0, sequences))]
        for uri, (lengths, sequences) in parts.items()
    }
    with storage.atomic_writer(output) as file:
        for partition in range(partitions):
            first = partition
            for uri, edges in document_edges.items():
                folder, _, name = uri.rpartition("/")
                spans = np.stack([edges[:-1], edges[1:]], 1)[first::partitions].tolist()
                file.writelines(storage.read_ranges(folder, [(name, start, end) for start, end in spans]))
                first = (first - len(parts[uri].sequences)) % partitions
