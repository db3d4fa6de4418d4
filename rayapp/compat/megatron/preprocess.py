"""JSON Lines to token files: tokenize the parts anywhere, then join them."""

import argparse
import glob
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from rayapp import storage
from rayapp.cluster import connect_to_map
from rayapp.compat.megatron.parts import Part, Punkt, Settings, Written, write_part
from rayapp.data.megatron.files import dtype_for, write_index
from rayapp.data.megatron.samples import runs_from
from rayapp.data.read.file_types import COLUMNAR
from rayapp.data.read.files import InputFile, find_files
from rayapp.data.read.pieces import cut_into_pieces
from rayapp.data.read.records import Reading
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError
from rayapp.models.preflight import preflight_tokenizer
from rayapp.recipe.schema import NULL_TOKENIZER
from rayapp.reporting.progress import Progress
from rayapp.runs.folder import locate_model

TOKENIZER_TYPES = _HUGGING_FACE, _GPT2, _NULL = "HuggingFaceTokenizer", "GPT2BPETokenizer", "NullTokenizer"


def preprocess(options: argparse.Namespace, progress: Progress) -> None:
    if options.partitions < 1:
        raise UserError("--partitions is 1 or more.")
    files, prefix = _input_files(options.input), storage.lasting(options.output_prefix)
    pieces = cut_into_pieces(files, [""] * len(files), Reading(fields=True, may_skip=False))
    punkt = Punkt(options.lang, options.keep_newlines) if options.split_sentences else None
    if punkt:
        punkt.split("")  # Its data may be missing.
    keys, legacy = tuple(dict.fromkeys(options.json_keys)), options.legacy_tokenizer
    with storage.scratch_folder(prefix.rpartition("/")[0]) as scratch:
        settings = Settings(
            _tokenizer(options, scratch),
            scratch,
            keys,
            options.append_eod,
            wrapped=options.tokenizer_type == _HUGGING_FACE and (options.include_special_tokens or legacy),
            spelled=not (legacy and options.tokenizer_type == _GPT2),
            punkt=punkt,
        )
        parts = [Part(number, piece, settings) for number, piece in enumerate(pieces)]
        written: dict[int, list[Written]] = {}
        with connect_to_map(scratch, options.local or len(parts) == 1, progress.note) as cluster:
            progress.begin("part", len(parts))
            for number, of_keys in cluster.map(write_part, parts, [files[0].uri, files[-1].uri]):
                written[number] = of_keys
                progress.advance(len(written))
            progress.end()
        partitions = 1 if options.keep_sequential_samples else options.partitions
        for place, key in enumerate(keys):
            output = f"{prefix}_{key}_{'sentence' if punkt else 'document'}"
            own = [written[number][place] for number in range(len(parts))]
            _join(own, output, dtype_for(settings.tokenizer.vocab_size), partitions)
            tokens, documents = (
                sum(int(one.lengths.sum()) for one in own),
                sum(len(one.sequences) for one in own),
            )
            progress.note(f"Wrote {tokens:,} tokens in {documents:,} documents to {output}.bin and .idx")


def _input_files(pattern: str) -> list[InputFile]:
    """Megatron takes a glob's files as the folder lists them."""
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
        return preflight_tokenizer(
            locate_model(needed("tokenizer-model")), options.trust_remote_code, scratch
        )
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


def _join(parts: list[Written], output: str, dtype: np.dtype, partitions: int) -> None:
    lengths = np.concatenate([part.lengths for part in parts])
    sequences = np.concatenate([part.sequences for part in parts])
    if partitions == 1:
        storage.concatenate([part.uri for part in parts], f"{output}.bin")
    else:
        _deal(parts, f"{output}.bin", dtype.itemsize, partitions)
        order = np.argsort(np.arange(len(sequences)) % partitions, kind="stable")
        lengths = lengths[runs_from((np.cumsum(sequences) - sequences)[order], sequences[order])]
        sequences = sequences[order]
    with storage.atomic_writer(f"{output}.idx") as file:
        write_index(file, dtype, lengths, sequences)


def _deal(parts: list[Written], output: str, itemsize: int, partitions: int) -> None:
    """Document i goes to partition i mod P, and the partitions follow one another."""
    ends = (np.cumsum(np.append(0, part.lengths)) * itemsize for part in parts)
    edges = [own[np.cumsum(np.append(0, part.sequences))] for own, part in zip(ends, parts, strict=True)]
    with storage.atomic_writer(output) as file:
        for partition in range(min(partitions, sum(len(part.sequences) for part in parts))):
            first = partition
            for part, own in zip(parts, edges, strict=True):
                folder, _, name = part.uri.rpartition("/")
                spans = zip(
                    own[first:-1:partitions].tolist(), own[first + 1 :: partitions].tolist(), strict=True
                )
                file.writelines(storage.read_ranges(folder, [(name, *span) for span in spans]))
                first = (first - len(part.sequences)) % partitions
