"""Tokenize into shards in the cache folder, then deal the records out to parts."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.cluster import Cluster, connect
from rayapp.compat.colossal.parts import Part, answer_types, write_part
from rayapp.data.chat.setup import read_settings, with_chat
from rayapp.data.chat.shapes import Shaping
from rayapp.data.examples.remarks import describe_losses, drop_counts, left_out_counts
from rayapp.data.examples.rows import entries_of, read_notes, read_tables
from rayapp.data.order.permutation import key_of, permute
from rayapp.data.read.files import find_sources
from rayapp.data.read.sources import cut_sources
from rayapp.data.shards.corpus import Shard
from rayapp.data.shards.shard_file import shard_name
from rayapp.data.tokenize.preparation import Preparation
from rayapp.data.tokenize.tasks import write_shard
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.errors import UserError
from rayapp.models.preflight import preflight_tokenizer
from rayapp.recipe import Recipe, load_recipe
from rayapp.recipe.objectives import BUILT_IN
from rayapp.reporting.progress import Progress
from rayapp.runs.folder import locate_model

OBJECTIVES = {"sft": "sft", "prompt": "grpo", "preference": "dpo", "kto": "kto"}
_MAX_PARTS = 99_999
_SOURCE = "input"
_SETTINGS = "chat_template", "system_message", "end_of_assistant"
# The advice that ends the reader's messages is for recipes.
_ADVICE = {
    ". To skip and count bad records, set data.on_bad_record=skip": "",
    ". If they go by other names, map them with the source's 'columns'": "",
    "in data.chat_template, such as chatml": "as chat_template in --conversation_template_config",
    "data.chat_template: chatml, a model's name, or a file": "chat_template in --conversation_template_config",
    f"data.sources.{_SOURCE}.path": "The input",
    f"data.sources.{_SOURCE}": "The input",
}


def prepare(options: argparse.Namespace, progress: Progress) -> None:
    if options.max_length < 1 or not 0 < options.num_spliced_dataset_bins <= _MAX_PARTS:
        raise UserError(
            f"--max_length is 1 or more, and --num_spliced_dataset_bins from 1 to {_MAX_PARTS:,}."
        )
    settings, paths = (
        _read_config(options.conversation_template_config),
        _input_files(options.data_input_dirs),
    )
    outputs = options.data_cache_dir, options.data_jsonl_output_dir, options.data_arrow_output_dir
    cache, jsonl, arrow = folders = list(map(storage.lasting, outputs))
    with _all_or_nothing(folders):
        tokenizer = with_chat(
            preflight_tokenizer(locate_model(options.tokenizer_dir), options.trust_remote_code, cache),
            cache,
            progress.note,
            settings.get("chat_template"),
            settings.get("end_of_assistant"),
            unedited=True,
            opening=bool(options.conversation_template_config),
        )
        recipe = load_recipe(
            {"model": {"pretrained": options.tokenizer_dir}, "data": {"sources": {_SOURCE: paths}}}
        )
        objective = OBJECTIVES[options.type]
        shaping = Shaping(
            BUILT_IN[objective].records,
            system=settings.get("system_message"),
            carried=("category",),
            objective=objective,
        )
        with connect(recipe, storage.join(cache, "logs"), options.local, progress.note) as cluster:
            shards = _tokenize(recipe, shaping, tokenizer, cache, cluster)
            names = [shard_name(shard.id) for shard in shards]
            chosen, dropped, left_out = _choose(
                *read_tables(shards, cache), read_notes(shards, cache), options
            )
            parts = [
                Part(number, options.type, options.max_length, entries, names, tokenizer, cache, jsonl, arrow)
                for number, entries in enumerate(chosen)
            ]
            if options.type == "prompt":  # All parts must give the column one type.
                types = set().union(*cluster.map(answer_types, parts))
                parts = [part._replace(answer_types=frozenset(types)) for part in parts]
            cut = sum(cluster.map(write_part, parts))
    kept = sum(map(len, chosen))
    cuts = [f"{cut:,} cut to --max_length"] * bool(cut)
    for line in describe_losses(kept, cuts, dropped, left_out, remedies=False):
        progress.note(line)
    progress.note(
        f"Wrote {kept:,} rows in {len(parts):,} part{'s' * (len(parts) > 1)} to {jsonl} and {arrow}"
    )


def _read_config(path: str | None) -> dict[str, Any]:
    settings = read_settings(path) if path else {}
    for key in _SETTINGS:
        if not isinstance(settings.get(key), str | None):
            raise UserError(f"{path}: {key!r} should be text or null, not {settings[key]!r:.60}.")
    return settings


def _input_files(folders: str) -> list[str]:
    paths = []
    for folder in filter(None, map(str.strip, folders.split(","))):
        names = [
            name for name in sorted(storage.file_sizes(folder)) if name.endswith(".jsonl") and name[0] != "."
        ]
        if not names:
            raise UserError(f"--data_input_dirs: there is no *.jsonl file directly inside {folder}.")
        paths += [storage.join(folder, name) for name in names]
    if not paths:
        raise UserError("--data_input_dirs names no folder.")
    return paths


@contextmanager
def _all_or_nothing(folders: list[str]) -> Iterator[None]:
    if existing := next(filter(storage.exists, folders), None):
        raise UserError(f"{existing} exists already. Remove it, or name another folder.")
    made = [_outermost_missing(folder) for folder in folders]
    try:
        yield
    except BaseException as error:
        for folder, outermost in zip(folders, made, strict=True):
            storage.remove_folder(folder)
            while (
                folder != outermost
                and storage.exists(folder := os.path.dirname(folder))
                and not os.listdir(folder)
            ):
                os.rmdir(folder)
        if type(error) is not UserError:
            raise
        message = str(error)
        for advice, ours in _ADVICE.items():
            message = message.replace(advice, ours)
        raise UserError(message) from None


def _outermost_missing(folder: str) -> str:
    while storage.is_local(folder) and not os.path.exists(os.path.dirname(folder)):
        folder = os.path.dirname(folder)
    return folder


def _tokenize(
    recipe: Recipe, shaping: Shaping, tokenizer: StoredTokenizer, cache: str, cluster: Cluster
) -> list[Shard]:
    pieces = cut_sources(recipe, find_sources(recipe.data, [_SOURCE], cache), cache, shaping)
    preparation = Preparation(pieces, tokenizer, cache, {})
    return preparation.finish(cluster.map(write_shard, preparation.pending, preparation.sample_files))[
        _SOURCE
    ].train


def _choose(
    table: np.ndarray, shard_of: np.ndarray, notes: list[dict[str, int]], options: argparse.Namespace
) -> tuple[list[np.ndarray], dict[str, int], dict[str, int]]:
    """The records of each part that has any, how many were dropped, and what was left out."""
    needs = {
        "sft": table["needs"],
        "prompt": table["first"],
        "preference": np.maximum(table["first"], table["second"]),
        "kto": table["first"] + 1,
    }[options.type]
    usable = (table["dropped"] == 0) & (needs <= options.max_length)
    count, sample = options.num_spliced_dataset_bins, options.num_samples_per_datafile
    drawn = np.arange(len(table))
    if sample > 0:
        slices = [one for one in np.array_split(drawn, count) if len(one)]
        slices = [_sample(one, sample, number) for number, one in enumerate(slices)]
        drawn = np.concatenate(slices)
    kept = drawn[usable[drawn]]
    dropped = drop_counts(table[drawn], usable[drawn])
    if not len(kept):
        raise UserError(f"No row is left: {', '.join(f'{n:,} {why}' for why, n in dropped.items())}.")
    groups = [one[usable[one]] for one in slices] if sample > 0 else np.array_split(kept, count)
    return (
        [entries_of(table, shard_of, one) for one in groups if len(one)],
        dropped,
        left_out_counts(table[kept], notes),
    )


def _sample(records: np.ndarray, size: int, part: int) -> np.ndarray:
    key = key_of("colossal", part)
    return records[sorted(permute(draw, len(records), key) for draw in range(min(size, len(records))))]
