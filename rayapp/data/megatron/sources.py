"""Treats a source as sequences: those of Megatron's token files, read in place, or our shards' documents."""

from dataclasses import replace

import numpy as np

from rayapp import storage
from rayapp.data.megatron.samples import split_ranges
from rayapp.data.read import mock
from rayapp.data.read.files import InputFile, SourceFiles
from rayapp.data.shards import shard_file
from rayapp.data.shards.corpus import Shard, SourceShards, Splits
from rayapp.data.shards.megatron_files import TokenFiles
from rayapp.data.shards.selection import read_kept
from rayapp.errors import UserError
from rayapp.recipe import Recipe, TrainedTokenizer


def open_in_place(name: str, found: SourceFiles, recipe: Recipe) -> SourceShards:
    key = f"data.sources.{name}"
    if not all(file.format == "megatron" for file in (*found.train, *found.validation)):
        raise UserError(f"{key} has both Megatron's token files and others. Give each kind a source.")
    if not recipe.train.spec.predicts_tokens or recipe.data.sources[name].perturbation:
        raise UserError(f"{key} holds tokens, which serve only as they are, and only to predict the next.")
    if isinstance(recipe.tokenizer, TrainedTokenizer):
        raise UserError(
            f"{key} holds tokens. Set 'tokenizer' to the one that made them, or to null:N if their "
            "end-of-document id is N and all others are lower."
        )
    source = SourceShards(list(map(_opened, found.train)), list(map(_opened, found.validation)))
    if empty := next((one for one in (*source.train, *source.validation) if not one.tokens), None):
        raise UserError(f"{key} is empty: {empty.files[0]} holds no token.")
    return source


def found_again(source: SourceShards) -> SourceShards:
    """Reopens and checks a begun run's token files. They may have moved, as each job has its own folder."""

    def reopened(shard: Shard) -> Shard:
        if shard.prefix in (None, mock.PATH):
            return shard
        moved = storage.absolute(shard.files[0])
        files = TokenFiles.open(moved if storage.exists(f"{moved}.idx") else str(shard.prefix))
        if files.fingerprint() != shard.id:
            raise UserError(
                f"{files.prefix}.bin no longer holds the tokens that this run began with. "
                "Restore it, or choose another name to start afresh."
            )
        return replace(shard, prefix=files.prefix)

    train, validation = list(map(reopened, source.train)), list(map(reopened, source.validation))
    return replace(source, train=train, validation=validation)


def with_splits(source: SourceShards, split: str, tokens_folder: str) -> SourceShards:
    """Counts the tokens of both splits, so that a run's length is known without the files."""
    if source.validation:
        totals = (sum(one.used.tokens for one in shards) for shards in (source.train, source.validation))
        return replace(source, splits=Splits("1", *totals))
    split = source.held_out.split if source.held_out else split
    split = mock.SPLIT if source.train[0].prefix == mock.PATH else split
    if source.splits and source.splits.split == split:
        return source
    lengths = sequence_lengths(source.train, tokens_folder)
    ranges = (one or range(0) for one in split_ranges(split, len(lengths))[:2])
    totals = (int(lengths[one.start : one.stop].sum()) for one in ranges)
    return replace(source, splits=Splits(split, *totals))


def sequence_lengths(listed: list[Shard], tokens_folder: str) -> np.ndarray:
    def of(shard: Shard) -> np.ndarray:
        if shard.prefix:
            return mock.lengths() if shard.prefix == mock.PATH else shard.token_files.lengths()
        table = shard_file.read_documents(storage.join(tokens_folder, shard_file.shard_name(shard.id)))
        lengths = np.diff(table["start"].astype(np.int64), append=shard.tokens).astype(np.int32)
        return (
            lengths[read_kept(shard.selection, shard.documents, tokens_folder)]
            if shard.selection
            else lengths
        )

    return np.concatenate(list(map(of, listed)))


def _opened(file: InputFile) -> Shard:
    if file.uri == mock.PATH:
        tokens = int(mock.lengths().sum())
        return Shard(storage.digest(mock.PATH), tokens, mock.SEQUENCES, 0, [file.name], [False], 0, mock.PATH)
    files = TokenFiles.open(file.uri)
    return Shard(
        files.fingerprint(), files.tokens, files.sequences, 0, [file.name], [False], 0, file.uri, files.dtype
    )
