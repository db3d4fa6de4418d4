"""`rayapp curate` beside datatrove, and how its time and its recall of copies behave. See docs/performance.md."""

import argparse
import itertools
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import rayapp
from benchmarks.measure import report, run, write_recipe
from rayapp.data.read.columnar import texts_in
from rayapp.data.read.demo import with_junk
from rayapp.data.read.files import find_files
from rayapp.data.read.reader import ReadOptions, Span, SpanReader

PEER = Path(__file__).with_name("peers") / "datatrove_curate.py"
PAGE_CHARS = 2500


def real_documents(paths: list[str]) -> list[str]:
    """Each record's longest text. Plain text is cut into pages at the ends of lines."""
    documents = []
    for file in find_files(paths):
        for _, value in SpanReader(Span(file, file.size), ReadOptions(fields=True)):
            if file.format != "text":
                documents.append(max(texts_in(value), key=len))
                continue
            documents.append("")
            for line in value.splitlines(keepends=True):
                documents += [""] * (len(documents[-1]) >= PAGE_CHARS)
                documents[-1] += line
    return list(dict.fromkeys(one.strip() for one in documents if one.strip()))


def pages(documents: list[str]) -> Iterator[str]:
    """Any number of different pages of real paragraphs. One in 20 is a near copy of a recent one."""
    rng = random.Random(0)
    paragraphs = [line for one in documents for line in one.splitlines() if line.strip()]
    recent: list[str] = []
    while True:
        if recent and rng.random() < 0.05:
            yield rng.choice(recent) + " Read more."
        else:
            recent = [*recent[-99:], "\n".join(rng.sample(paragraphs, rng.randint(6, 30)))]
            yield recent[-1]


def write(folder: Path, texts: Iterable[str], megabytes: float = float("inf")) -> tuple[float, int]:
    """One file for each core, as datatrove divides its work by files. Returns their megabytes and documents."""
    folder.mkdir()
    lines, size = [], 0
    for number, text in enumerate(texts):
        lines.append(json.dumps({"id": str(number), "text": text}, ensure_ascii=False).encode() + b"\n")
        if (size := size + len(lines[-1])) >= megabytes * 1e6:
            break
    share = -(-len(lines) // (os.cpu_count() or 1))
    for start in range(0, len(lines), share):
        (folder / f"{start:09d}.jsonl").write_bytes(b"".join(lines[start : start + share]))
    return size / 1e6, len(lines)


def ours(folder: Path, source: Path, *options: str, filters: tuple[str, ...] = ("gopher",)) -> float:
    for name in "runs", "ours":
        shutil.rmtree(folder / name, ignore_errors=True)
    data = {"sources": {"web": {"path": str(source), "filters": list(filters)}}, "deduplicate": "near"}
    return run(
        "rayapp", "curate", write_recipe(folder, data=data), "--output", folder / "ours", *options
    ).seconds


def peer(python: str, folder: Path, source: Path) -> float:
    shutil.rmtree(folder / "peer", ignore_errors=True)
    began = time.monotonic()
    # Isolated, or this folder's scripts would hide modules of the same name.
    subprocess.run([python, "-I", PEER, source, folder / "peer"], check=True, capture_output=True)
    return time.monotonic() - began


def records(folder: Path) -> Iterator[dict[str, Any]]:
    return (json.loads(line) for file in folder.rglob("*.jsonl") for line in file.read_bytes().splitlines())


def compare_verdicts(folder: Path, count: int) -> None:
    own = {one["id"]: one["reason"] for one in records(folder / "ours/dropped")}
    theirs = {
        one["id"]: one.get("metadata", {}).get("filter_reason", "duplicate")
        for one in records(folder / "peer/dropped")
    }
    print(
        f"equal verdicts: {1 - len(own.keys() ^ theirs.keys()) / count:.1%} of {count:,}; we drop {len(own):,}, it {len(theirs):,}"
    )
    for name, first, second in ("rayapp", own, theirs), ("datatrove", theirs, own):
        print(
            f"  only {name} drops:", Counter(first[key] for key in first.keys() - second.keys()).most_common()
        )


def speed(folder: Path, documents: list[str], options: argparse.Namespace) -> None:
    sizes = {"large": options.megabytes, "tenth": options.megabytes / 10, "sample": options.peer_megabytes}
    written = {name: write(folder / name, pages(documents), size) for name, size in sizes.items()}
    seconds: dict[str, list[float]] = {name: [] for name in sizes}
    for _ in range(options.repeats):
        seconds["sample"].append(peer(options.datatrove, folder, folder / "sample"))
        for name in "large", "tenth":
            seconds[name].append(ours(folder, folder / name))
    rates = {
        name: report(
            f"{name}, {written[name][1]:,} documents, MB/s", [written[name][0] / one for one in own], 3
        )
        for name, own in seconds.items()
    }
    print(
        f"speed {rates['large'] / rates['sample']:.0f}x; ten times the documents take {10 * rates['tenth'] / rates['large']:.1f}x the time"
    )
    ours(folder, folder / "sample", "--local")
    compare_verdicts(folder, written["sample"][1])


def growth(folder: Path, documents: list[str], options: argparse.Namespace) -> None:
    """Short documents and no Ray, so that comparing keys is most of the time, and starting up is little of it."""
    rng, words = random.Random(0), " ".join(documents).split()
    seconds = []
    for count in 300_000, 3_000_000:
        write(folder / str(count), (" ".join(rng.choices(words, k=12)) for _ in range(count)))
        seconds.append(
            report(
                f"{count:,} documents, seconds", [ours(folder, folder / str(count), "--local", filters=())]
            )
        )
    print(f"ten times the documents take {seconds[1] / seconds[0]:.1f}x the time")


def verdicts(folder: Path, documents: list[str], options: argparse.Namespace) -> None:
    _, count = write(folder / "real", random.Random(0).sample(documents, len(documents)))
    peer(options.datatrove, folder, folder / "real")
    ours(folder, folder / "real", "--local")
    compare_verdicts(folder, count)


def recall(folder: Path, documents: list[str], options: argparse.Namespace) -> None:
    """Plant copies with some words replaced. Theory goes by each copy's own Jaccard similarity."""
    rng = random.Random(0)

    def runs(words: list[str]) -> set[tuple[str, ...]]:
        return {tuple(words[start : start + 5]) for start in range(len(words) - 4)}

    plain = (["".join(filter(str.isalnum, word.lower())) for word in one.split()] for one in documents)
    originals = [words for one in plain if len(words := list(filter(None, one))) >= 100]
    for share in 0.01, 0.02, 0.03, 0.05, 0.08:
        copies = [
            [f"new{rng.getrandbits(40)}" if rng.random() < share else word for word in one]
            for one in originals
        ]
        alike = [
            len(runs(a) & runs(b)) / len(runs(a) | runs(b)) for a, b in zip(originals, copies, strict=True)
        ]
        write(source := folder / str(share), map(" ".join, originals + copies))
        ours(folder, source, "--local", filters=())
        found = sum(int(one["id"]) >= len(originals) for one in records(folder / "ours/dropped")) / len(
            copies
        )
        theory = sum(1 - (1 - one**8) ** 14 for one in alike) / len(alike)
        print(
            f"{len(copies):,} copies of similarity {sum(alike) / len(alike):.2f}: found {found:.3f}, theory {theory:.3f}"
        )


def loss(folder: Path, documents: list[str], options: argparse.Namespace) -> None:
    """configs/curate.yaml on these documents."""
    held_out = documents[::10]
    write(folder / "clean", held_out)
    write(
        folder / "crawl",
        (one["text"] for one in with_junk([one for n, one in enumerate(documents) if n % 10])),
    )
    common = {
        "storage": str(folder / "runs"),
        "data.sources.web.path": str(folder / "crawl"),
        "data.sources.clean.validation": str(folder / "clean"),
    }
    raw = {"data.sources.web.filters": [], "data.deduplicate": None}
    for seed, (name, own) in itertools.product(range(options.repeats), {"raw": raw, "curated": {}}.items()):
        result = rayapp.train(
            "configs/curate.yaml", common | own | {"name": f"{name}-{seed}", "seed": seed}, local=True
        )
        print(f"{name}, seed {seed}: held-out loss {result.validation_loss:.3f}")


def main() -> None:
    parts = {one.__name__: one for one in (speed, growth, verdicts, recall, loss)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("files", nargs="+", help="English text, in any format that rayapp reads")
    parser.add_argument("--datatrove", help="the python of an environment with datatrove")
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--peer-megabytes", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.part in ("speed", "verdicts") and not options.datatrove:
        parser.error(f"{options.part} needs --datatrove")
    with tempfile.TemporaryDirectory() as name:
        parts[options.part](Path(name), real_documents(options.files), options)


if __name__ == "__main__":
    main()
