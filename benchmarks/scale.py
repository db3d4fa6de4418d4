"""What each shard costs the driver and the workers, on made-up listings: the unit costs of docs/scale.md."""

import argparse
import pickle
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil

from rayapp.data.order.batches import BatchReader
from rayapp.data.prepare.preparation import Preparation
from rayapp.data.read.files import InputFile
from rayapp.data.read.pieces import PIECE_BYTES, cut_into_pieces
from rayapp.data.read.reader import ReadOptions
from rayapp.data.shards.corpus import Corpus
from rayapp.data.shards.shard_file import Footer
from rayapp.data.tokenize.tokenizer import StoredTokenizer
from rayapp.recipe import load_recipe
from rayapp.runs.folder import RunFolder

Result = TypeVar("Result")
SHARDS_IN_FILE, TOKENS_IN_SHARD = 8, PIECE_BYTES // 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=200_000)
    count = parser.parse_args().shards
    process = psutil.Process()

    def measure(what: str, work: Callable[[], Result]) -> Result:
        began, before = time.monotonic(), process.memory_info().rss
        result = work()
        grown = (process.memory_info().rss - before) / count
        print(
            f"{what}: {1e6 * (time.monotonic() - began) / count:,.1f} µs and {grown:,.0f} bytes a shard",
            flush=True,
        )
        return result

    names = [
        f"s3://bucket/corpus/dump-{number // 1000:04d}/part-{number:07d}.jsonl"
        for number in range(count // SHARDS_IN_FILE)
    ]
    files = [
        InputFile(name, name, name[19:], SHARDS_IN_FILE * PIECE_BYTES, "jsonl", None, name, None)
        for name in names
    ]
    tokenizer = StoredTokenizer("tokenizers/x", "x", 128256, (), 0, 0, True)
    data = {"sequence_length": 8192, "sources": {"web": "unread"}}
    recipe = load_recipe({"model": {"pretrained": "unread"}, "data": data, "train": {"batch_size": 2048}})
    with tempfile.TemporaryDirectory() as folder:
        pieces = measure(
            "cutting", lambda: cut_into_pieces(files, names, ReadOptions("text", "file", False, True))
        )
        by_part = {("web", "train"): pieces, ("web", "validation"): []}
        preparation = measure("planning tasks", lambda: Preparation(by_part, tokenizer, folder, {}))
        sent = measure("tasks as sent to Ray", lambda: [pickle.dumps(task) for task in preparation.pending])
        written = (
            (
                task.shard_id,
                Footer("<u4", TOKENS_IN_SHARD, 8000, 8000, 0, None, "gigatoken", checksum="0" * 16),
            )
            for task in preparation.pending
        )
        corpus = measure("listing the results", lambda: Corpus(tokenizer, preparation.finish(written)))
        run = RunFolder(f"{folder}/run")
        measure("writing run.json", lambda: run.freeze(recipe, corpus))
        measure("reading run.json", run.frozen)
        reader = measure("the workers' reader", lambda: BatchReader(recipe, corpus, folder))
        sizes = {
            "a task": sum(map(len, sent)),
            "run.json": Path(run.path("run.json")).stat().st_size,
            "the cache of footers": sum(file.stat().st_size for file in Path(folder).glob("footers/*")),
            "sent to each worker": len(pickle.dumps(reader)),
        }
    for what, size in sizes.items():
        print(f"{what}: {size / count:,.0f} bytes a shard")
    began = time.monotonic()
    rows = [part for row in reader.order.rows(900) for part in row.stream.slices(row.start, row.end)]
    print(f"finding a row: {1e6 * (time.monotonic() - began) / len(rows):.0f} µs")


if __name__ == "__main__":
    main()
