"""The requests and bytes that reach SeaweedFS with and without the cache of tokens, by the server's own count."""

import argparse
import io
import json
import multiprocessing
import os
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measure
from rayapp import storage
from rayapp.data.order.batches import BatchReader
from rayapp.data.order.example_batches import reader_of
from rayapp.data.shards.megatron_files import write_index
from rayapp.pipeline.inputs import preview_corpus
from rayapp.recipe import load_recipe
from rayapp.reporting.progress import Progress
from rayapp.runs.start import Start
from tests.seaweed import Seaweed

LENGTH, ROWS_A_WORKER, STEPS_PER_READ = 1024, 4, 128
CASES = "text", "megatron", "examples", "short", "larger", "train"
TINY = measure.llama(16) | {"num_hidden_layers": 1, "num_attention_heads": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--megabytes", type=int, default=256, help="of tokens")
    parser.add_argument("--workers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=512)
    parser.add_argument("--train-steps", type=int, default=12_800)
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, Seaweed(folder := Path(name)) as server:
        server.start()
        os.environ.update(server.variables, XDG_CACHE_HOME=str(folder / "cache"))
        bucket = server.new_bucket()
        with ProcessPoolExecutor(options.workers, context) as pool:
            list(pool.map(_connect, [bucket] * options.workers))
            for case in options.cases:
                recipe = _recipe(case, folder, bucket, options)
                run = partial(_train, folder) if case == "train" else partial(_read, pool, options.workers)
                bound = options.megabytes / 10_000 if case == "larger" else "auto"
                shutil.rmtree(folder / "cache/rayapp/chunks", ignore_errors=True)
                batches = set()
                for label, gigabytes in (("off", 0), ("empty", bound), ("kept", bound)):
                    work = run(recipe | {"name": label, "cluster": {"cache_gb": gigabytes}})
                    before, began = server.traffic(bucket), time.monotonic()
                    batches.add(work())
                    seconds, used = time.monotonic() - began, server.traffic(bucket) - before
                    figures = f"{used['requests']:,} requests, {used['bytes'] / 1e6:,.0f} MB, {seconds:.1f} s"
                    print(f"{case}, cache {label}: {figures}", flush=True)
                if len(batches) != 1:
                    raise SystemExit("The batches differ.")


def _recipe(case: str, folder: Path, bucket: str, options: argparse.Namespace) -> dict[str, Any]:
    data: dict[str, Any] = {"sequence_length": LENGTH, "split": "999,1,0"}
    train = {"steps": 4 if case == "short" else options.steps, "batch_size": ROWS_A_WORKER * options.workers}
    recipe = {"storage": f"{bucket}/runs", "model": {"architecture": TINY}, "data": data, "train": train}
    if case == "megatron":
        data |= {"order": "megatron", "sources": _token_files(f"{bucket}/web", options.megabytes)}
        return recipe | {"tokenizer": "null:299"}
    data["sources"] = {"web": _records(folder, options.megabytes, chats=case == "examples")}
    if case == "examples":
        data["chat_template"], train["objective"] = "chatml", "sft"
    if case == "train":  # So small a step that a CPU gets through many rows.
        data["sequence_length"] = 32
        train |= {"steps": options.train_steps, "batch_size": ROWS_A_WORKER, "optimizer": "adamw"}
        train |= {"checkpoint_every": options.train_steps, "eval_every": options.train_steps}
    return recipe | {"tokenizer": {"train": {"vocab_size": 300}}}


def _token_files(prefix: str, megabytes: int) -> str:
    documents = megabytes * 250
    storage.write_bytes(
        f"{prefix}.bin", np.random.default_rng(0).integers(0, 299, documents * 2000, "<u2").tobytes()
    )
    with storage.atomic_writer(f"{prefix}.idx") as file:
        write_index(file, np.dtype("<u2"), np.full(documents, 2000), np.ones(documents, int))
    return prefix


def _records(folder: Path, megabytes: int, chats: bool) -> str:
    """Documents of about 1,000 tokens, which take two bytes each in text and four in examples."""
    if not (path := folder / ("chats.jsonl" if chats else "text.jsonl")).exists():
        rng = random.Random(0)
        words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 8))) for _ in range(2000)]
        with path.open("w") as file:
            for _ in range(megabytes * (250 if chats else 500)):
                text = " ".join(rng.choices(words, k=190))
                turns = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": text}]
                print(json.dumps({"messages": turns} if chats else {"text": text}), file=file)
    return str(path)


def _connect(bucket: str) -> None:
    storage.exists(bucket)
    time.sleep(5)  # So that each process of the pool gets one call.


def _reader(content: dict[str, Any]) -> BatchReader:
    start = Start.of(recipe := load_recipe(content))
    return reader_of(
        recipe, preview_corpus(recipe, start, Progress(io.StringIO()), True), start.run.tokens_folder
    )


def _read(pool: ProcessPoolExecutor, workers: int, recipe: dict[str, Any]) -> Callable[[], object]:
    """A process for each worker reads all its rows, with no model to wait for."""
    work = partial(_read_as_worker, _reader(recipe), workers)
    return lambda: sum(pool.map(work, range(workers)))


def _read_as_worker(reader: BatchReader, workers: int, rank: int) -> int:
    reader.use_cache(0, workers)
    steps = range(1, reader.order.steps + 1)
    total = sum(batch.row_hash_sum() for batch in reader.read_validation(rank, workers).values())
    for first in range(0, len(steps), STEPS_PER_READ):
        batches = reader.read_steps(steps[first : first + STEPS_PER_READ], rank, workers)
        total += sum(batch.row_hash_sum() for batch in batches)
    return total


def _train(folder: Path, recipe: dict[str, Any]) -> Callable[[], object]:
    """The whole command on shards that exist, with its lease, checkpoint and export."""
    _reader(recipe)

    def work() -> object:
        measure.run("rayapp", "train", measure.write_recipe(folder, **recipe), "--local")
        lines = storage.read_bytes(f"{recipe['storage']}/{recipe['name']}/metrics.jsonl").splitlines()
        return tuple(json.loads(line)["batch_hash"] for line in lines)

    return work


if __name__ == "__main__":
    main()
