"""Beside megatron-core: agreement on random configurations, the time to build indices, and preprocessing."""

import argparse
import itertools
import json
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks import prepare
from benchmarks.measure import report, run
from rayapp import UserError
from rayapp.compat.megatron import build_datasets
from rayapp.data.shards.megatron_files import write_index

EOD = 999
SWITCHES = (
    *("reset_position_ids", "reset_attention_mask", "eod_mask_loss"),
    *("add_extra_token_to_sequence", "drop_last_partial_validation_sequence"),
)


def their_datasets(sizes: list[int | None], blend: list[Any], tokenizer: Any, **options: Any) -> list[Any]:
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    config = GPTDatasetConfig(
        blend=get_blend_from_list(list(map(str, blend))), tokenizer=tokenizer, **options
    )
    # Its cache would cost it time, and serve stale indices.
    with patch.object(np, "save"):
        return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()


def tokenizer_with(pad: int | None) -> Any:
    ids = {"eod": EOD, "eos": EOD, "vocab_size": EOD + 1, "unique_identifiers": {"class": "numbers"}}
    return SimpleNamespace(**ids, **({} if pad is None else {"pad": pad, "pad_token_id": pad}))


def write_corpus(prefix: Path, lengths: np.ndarray, seed: int | None) -> str:
    """Without a seed the tokens are a hole in the file."""
    with open(f"{prefix}.idx", "wb") as file:
        write_index(file, np.dtype("<u2"), lengths, np.ones(len(lengths), np.int64))
    with open(f"{prefix}.bin", "wb") as file:
        if seed is None:
            file.truncate(2 * int(lengths.sum()))
        else:
            tokens = np.random.default_rng(seed).integers(40, size=lengths.sum()).astype("<u2")
            tokens[np.cumsum(lengths) - 1] = EOD
            file.write(tokens.tobytes())
    return str(prefix)


def agreement(options: argparse.Namespace, folder: Path) -> None:
    agreed = refused = items = 0
    for seed in range(options.configurations):
        rng = random.Random(seed)
        lengths = (
            np.array(rng.choices(range(1, 60), k=rng.randint(60, 300)))
            for _ in range(rng.choice([1, 2, 3, 9]))
        )
        blend: list[Any] = [
            write_corpus(folder / f"{seed}-{n}", one, seed + n) for n, one in enumerate(lengths)
        ]
        sizes: list[int | None] = [rng.choice([None, rng.randint(1, 3000)]) for _ in range(3)]
        if rng.random() < 0.6:
            blend = [
                word
                for prefix in blend
                for word in (rng.choice([1, 2, round(rng.uniform(0.01, 5), 3)]), prefix)
            ]
            sizes = [size or 50 for size in sizes]
        settings = {key: rng.random() < 0.5 for key in SWITCHES} | {
            "split": rng.choice(["80,10,10", "7/3", "1", "0.5,0,0.25"]),
            "sequence_length": rng.randint(2, 40),
            "random_seed": rng.randrange(1 << 31),
            "tokenizer": tokenizer_with(rng.choice([None, 7])),
        }
        try:
            ours = build_datasets(sizes, blend=blend, **settings)
        except UserError:
            try:
                their_datasets(sizes, blend, **settings)
            except (IndexError, AssertionError):
                refused += 1
                continue
            raise
        for own, other in zip(ours, their_datasets(sizes, blend, **settings), strict=True):
            items += compare(own, other, rng)
        agreed += 1
    print(
        f"{agreed} configurations agree in all indices and {items:,} items. Both sides refuse {refused} more."
    )


def compare(own: Any, other: Any, rng: random.Random) -> int:
    if own is None or other is None:
        assert own is other
        return 0
    assert len(own) == len(other)
    names = ("dataset_index", "dataset_sample_index") if hasattr(other, "datasets") else ()
    assert all(np.array_equal(getattr(own, name), getattr(other, name)) for name in names)
    for first, second in zip(*(getattr(one, "datasets", [one]) for one in (own, other)), strict=True):
        second.masks_and_position_ids_are_cacheable = (
            False  # Its defect: one item's mask would serve for all.
        )
        for name in ("document_index", "sample_index", "shuffle_index"):
            assert np.array_equal(getattr(first, name), getattr(second, name)), name
    chosen = rng.sample(range(len(own)), min(len(own), 40))
    for index in chosen:
        mine, theirs = own[index], other[index]
        assert mine.keys() == theirs.keys() and all(np.array_equal(mine[key], theirs[key]) for key in mine)
    return len(chosen)


def indices(options: argparse.Namespace, folder: Path) -> None:
    """Sequences average a thousand tokens, and together the sources hold about one epoch."""
    for count in (1, 10, 100):
        rng = np.random.default_rng(count)
        lengths = (rng.integers(1, 2048, options.samples // count) for _ in range(count))
        prefixes = [write_corpus(folder / f"{count}-{n}", one, None) for n, one in enumerate(lengths)]
        weighted = itertools.chain(*zip(rng.uniform(0.5, 1.5, count).tolist(), prefixes, strict=True))
        settings = dict.fromkeys(SWITCHES, True) | {
            "split": "1",
            "sequence_length": 1024,
            "random_seed": 1234,
        }
        settings |= {"blend": prefixes if count == 1 else list(weighted), "tokenizer": tokenizer_with(None)}
        seconds: dict[str, list[float]] = {"rayapp": [], "with sample_index": [], "megatron-core": []}
        for _ in range(options.repeats):
            began = time.monotonic()
            ours = build_datasets([options.samples, None, None], **settings)[0]
            seconds["rayapp"].append(time.monotonic() - began)
            assert all(len(one.sample_index) for one in getattr(ours, "datasets", [ours]))
            seconds["with sample_index"].append(time.monotonic() - began)
            began = time.monotonic()
            theirs = their_datasets([options.samples, 0, 0], **settings)[0]
            seconds["megatron-core"].append(time.monotonic() - began)
        compare(ours, theirs, random.Random(0))
        needed, whole, peer = (
            report(f"{count} sources, {name}, seconds", one) for name, one in seconds.items()
        )
        print(f"{count} sources: {needed / peer:.2f} of its time, {whole / peer:.2f} with sample_index")


def _start_encoder(name: str) -> None:
    from transformers import AutoTokenizer

    global _tokenizer
    _tokenizer = AutoTokenizer.from_pretrained(name)


def _encode(line: str) -> list[int]:
    ids = _tokenizer(json.loads(line)["text"], add_special_tokens=False, verbose=False).input_ids
    return [*ids, _tokenizer.eos_token_id] if ids else []


def their_preprocessing(path: Path, prefix: str, tokenizer: str) -> None:
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.uint16)
    with (
        multiprocessing.Pool(os.cpu_count(), _start_encoder, [tokenizer]) as pool,
        path.open(encoding="utf-8") as file,
    ):
        for ids in pool.imap(_encode, file, 32):
            builder.add_document(ids, [len(ids)] * bool(ids))
    builder.finalize(f"{prefix}.idx")


def preprocessing(options: argparse.Namespace, folder: Path) -> None:
    """Ours from command to exit, with Ray. The peer's imports are not timed."""
    import megatron.core.datasets.indexed_dataset  # noqa: F401

    _start_encoder(options.tokenizer)
    small, large = folder / "small.jsonl", folder / "large.jsonl"
    prepare.write_corpus(
        options.folders, {large: options.megabytes * 10**6, small: options.megabytes * 10**5}
    )

    def ours(path: Path) -> float:
        flags = "--input", path, "--output-prefix", folder / "ours", "--tokenizer-model", options.tokenizer
        return run("rayapp", "megatron", "preprocess", *flags, "--append-eod").seconds

    speeds: dict[str, list[float]] = {"rayapp": [], "megatron-core": []}
    for _ in range(options.repeats):
        speeds["rayapp"].append(large.stat().st_size / 1e6 / ours(large))
        began = time.monotonic()
        their_preprocessing(small, f"{folder}/theirs", options.tokenizer)
        speeds["megatron-core"].append(small.stat().st_size / 1e6 / (time.monotonic() - began))
    own, peer = (report(f"{name}, MB/s", one) for name, one in speeds.items())
    ours(small)
    for end in ("bin", "idx"):
        assert (folder / f"ours_text_document.{end}").read_bytes() == (folder / f"theirs.{end}").read_bytes()
    print(f"{own / peer:.1f} times as fast. The files of the smaller input are the same, byte for byte.")


def main() -> None:
    benchmarks = {one.__name__: one for one in (agreement, indices, preprocessing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path(sys.prefix), Path(sys.base_prefix)])
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--configurations", type=int, default=200)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        benchmarks[options.benchmark](options, Path(folder))


if __name__ == "__main__":
    main()
