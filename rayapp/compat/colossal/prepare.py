"""`colossal prepare`: tokenizes into shards in the cache folder, then divides the records among the parts."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from rayapp import storage
from rayapp.cluster import connect
from rayapp.compat.colossal.outputs import FORMATS, Part, answer_types, write_part
from rayapp.data.permutation import key_of, permute
from rayapp.data.prepare.preparation import Preparation
from rayapp.data.prepare.sources import cut_sources
from rayapp.data.prepare.tasks import write_shard
from rayapp.data.read.files import find_sources
from rayapp.data.read.reader import ExampleOptions
from rayapp.data.shards.corpus import Shard
from rayapp.data.shards.example_notes import describe_losses, drop_counts, left_out_counts
from rayapp.data.shards.example_rows import entries_of, read_tables
from rayapp.data.shards.shard_file import shard_name
from rayapp.data.tokenize.chat_setup import read_settings, with_chat
from rayapp.errors import UserError
from rayapp.models.preflight import preflight_tokenizer
from rayapp.pipeline.locating import resolve_tokenizer
from rayapp.recipe import load_recipe
from rayapp.recipe.objectives import BUILT_IN
from rayapp.reporting.progress import Progress

_MAX_PARTS = 99_999
_SOURCE = "input"
_SETTINGS = "chat_template", "system_message", "end_of_assistant"
# The reader's messages give advice for recipes, which is replaced by advice for this command.
_ADVICE = {
    ". To skip and count bad records, set data.on_bad_record=skip": "",
    ". If they go by other names, map them with the source's 'columns', or reshape the record with its 'transform'": "",
    "in data.chat_template, such as chatml": "as chat_template in --conversation_template_config",
    "data.chat_template: chatml, a model's name, or a file": "chat_template in --conversation_template_config",
    f"data.sources.{_SOURCE}.path": "The input",
    f"data.sources.{_SOURCE}": "The input",
}


def prepare(options: argparse.Namespace, progress: Progress) -> None:
    if options.max_length < 1 or not 0 < options.num_spliced_dataset_bins <= _MAX_PARTS:
        raise UserError(f"--max_length is 1 or more, and --num_spliced_dataset_bins is 1 to {_MAX_PARTS:,}.")
    settings, objective = _read_config(options.conversation_template_config), FORMATS[options.type].objective
    data = {"sources": {_SOURCE: _input_files(options.data_input_dirs)}}
    outputs = options.data_cache_dir, options.data_jsonl_output_dir, options.data_arrow_output_dir
    cache, jsonl, arrow = folders = list(map(storage.lasting, outputs))
    with _removed_on_error(folders):
        tokenizer = with_chat(
            preflight_tokenizer(resolve_tokenizer(options.tokenizer_dir), options.trust_remote_code, cache),
            cache,
            progress.note,
            settings.get("chat_template"),
            settings.get("end_of_assistant"),
            unedited=True,
            opening=bool(options.conversation_template_config),
        )
        recipe = load_recipe({"model": {"pretrained": options.tokenizer_dir}, "data": data})
        records, system = BUILT_IN[objective].records, settings.get("system_message")
        example_options = ExampleOptions(records, system=system, carried=("category",), objective=objective)
        pieces = cut_sources(recipe, find_sources(recipe.data, [_SOURCE], cache), cache, example_options)
        preparation = Preparation(pieces, tokenizer, cache, {})
        with connect(storage.join(cache, "logs"), options.local, progress.note, recipe.cluster) as cluster:
            written = cluster.map(write_shard, preparation.pending, preparation.sample_files)
            shards = preparation.finish(written)[_SOURCE].train
            names = [shard_name(shard.id) for shard in shards]
            chosen, dropped, left_out = _divide_into_parts(shards, cache, options)
            parts = [
                Part(number, options.type, options.max_length, entries, names, tokenizer, cache, jsonl, arrow)
                for number, entries in enumerate(chosen)
            ]
            if options.type == "prompt":  # All parts must give the column one type.
                types = set().union(*cluster.map(answer_types, parts))
                parts = [part._replace(answer_types=frozenset(types)) for part in parts]
            cut = sum(cluster.map(write_part, parts))
    kept, cuts = sum(map(len, chosen)), [f"{cut:,} cut to --max_length"] * bool(cut)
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
        names = [name for name in storage.file_sizes(folder) if name.endswith(".jsonl") and name[0] != "."]
        if not names:
            raise UserError(f"--data_input_dirs: there is no *.jsonl file directly inside {folder}.")
        paths += [storage.join(folder, name) for name in sorted(names)]
    if not paths:
        raise UserError("--data_input_dirs names no folder.")
    return paths


@contextmanager
def _removed_on_error(folders: list[str]) -> Iterator[None]:
    """On an error, removes the folders and the parents that were made for them, and rewords the advice."""
    if existing := next(filter(storage.exists, folders), None):
        raise UserError(f"{existing} exists already. Remove it, or name another folder.")
    parents = (one for folder in filter(storage.is_local, folders) for one in Path(folder).parents)
    new_parents = {one for one in parents if not one.exists()}
    try:
        yield
    except BaseException as error:
        for folder in folders:
            storage.remove_folder(folder)
        for parent in sorted(new_parents, reverse=True):
            with suppress(OSError):  # It was not made, or holds something else by now.
                parent.rmdir()
        if type(error) is not UserError:
            raise
        message = str(error)
        for advice, ours in _ADVICE.items():
            message = message.replace(advice, ours)
        raise UserError(message) from None


def _divide_into_parts(
    shards: list[Shard], cache: str, options: argparse.Namespace
) -> tuple[list[np.ndarray], dict[str, int], dict[str, int]]:
    """Returns the entries of each part that has any, and counts of dropped records and of left-out fields."""
    table, shard_of, notes = read_tables(shards, cache)
    usable = (table["dropped"] == 0) & (FORMATS[options.type].tokens_needed(table) <= options.max_length)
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
    entries = [entries_of(table, shard_of, one) for one in groups if len(one)]
    return entries, dropped, left_out_counts(table[kept], notes)


def _sample(records: np.ndarray, size: int, part: int) -> np.ndarray:
    key = key_of("colossal", part)
    return records[sorted(permute(draw, len(records), key) for draw in range(min(size, len(records))))]
