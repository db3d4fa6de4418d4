"""`rayapp prepare` on 1 GB of JSONL beside datasets.map on 100 MB of it, start-up included."""

import argparse
import itertools
import json
import random
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from benchmarks.measure import Measured, llama, report, run, write_recipe

TOKENIZER = "openai-community/gpt2"
SUFFIXES = {".py", ".pyi", ".h", ".hpp", ".c", ".rs", ".js", ".txt", ".md", ".rst", ".jsonl"}
DOCUMENT_CHARS = 8000


def distinct_documents(folders: list[Path], kinds: Counter[str]) -> Iterator[str]:
    """The text and source files below the folders, cut into documents, without duplicates."""
    seen = set()
    for file in (file for folder in folders for file in sorted(folder.rglob("*")) if file.suffix in SUFFIXES):
        with suppress(UnicodeDecodeError, OSError):
            text = file.read_text("utf-8")
            for start in range(0, len(text), DOCUMENT_CHARS):
                line = json.dumps({"text": text[start : start + DOCUMENT_CHARS]}, ensure_ascii=False) + "\n"
                if line not in seen:
                    seen.add(line)
                    kinds[file.suffix] += len(line)
                    yield line


def write_corpus(folders: list[Path], sizes: dict[Path, int]) -> None:
    kinds: Counter[str] = Counter()
    lines = [line.encode() for line in distinct_documents(folders, kinds)]
    random.Random(0).shuffle(lines)
    repeats = max(0.0, 1 - sum(map(len, lines)) / max(sizes.values()))
    shares = ", ".join(f"{suffix} {size / kinds.total():.0%}" for suffix, size in kinds.most_common(6))
    print(f"corpus: {shares}; {repeats:.0%} of the large file repeats earlier documents", flush=True)
    for path, size in sizes.items():
        with path.open("wb") as file:
            for line in itertools.cycle(lines):
                if file.write(line) and file.tell() >= size:
                    break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path(sys.prefix), Path(sys.base_prefix)])
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        large, small, output = folder / "large.jsonl", folder / "small.jsonl", folder / "runs"
        write_corpus(options.folders, {large: options.megabytes * 10**6, small: options.megabytes * 10**5})

        def prepare(corpus: Path, watch_memory: bool = False) -> Measured:
            shutil.rmtree(output, ignore_errors=True)
            data = {"sources": {"corpus": str(corpus)}}
            recipe = write_recipe(folder, tokenizer=TOKENIZER, model={"architecture": llama(128)}, data=data)
            return run("rayapp", "prepare", recipe, watch_memory=watch_memory)

        ours, peers = [], []
        for _ in range(options.repeats):
            shutil.rmtree(output, ignore_errors=True)
            peers.append(
                options.megabytes
                / 10
                / run("benchmarks.peers.datasets_map", small, TOKENIZER, output).seconds
            )
            ours.append(options.megabytes / prepare(large).seconds)
        speed = report("rayapp, MB/s", ours, 1) / report("datasets.map, MB/s", peers, 1)
        # In runs of their own: reading the memory of a dozen processes takes CPU time.
        peaks = [prepare(corpus, watch_memory=True).peak_bytes / 1e6 for corpus in (large, small)]
    print(f"peak MB of all processes: {peaks[0]:,.0f} for the large file, {peaks[1]:,.0f} for the small one")
    print(f"speed {speed:.1f}x, memory {peaks[0] / peaks[1]:.2f}x")


if __name__ == "__main__":
    main()
